"""Large and batched matrix products on many GPUs.

The names in `__all__` and the modules `distgemm.quda` and `distgemm.torch` are public. Everything else is private.
"""

from distgemm.api import capabilities, gemm, matmul, plan, plan_gemm, redistribute, synchronize
from distgemm.api.arrays import Array
from distgemm.api.constructors import distribute, empty, zeros
from distgemm.api.contractions import einsum, plan_einsum, tensordot
from distgemm.api.contractions import transpose as transpose  # for opt_einsum alone
from distgemm.api.grouped import grouped_matmul
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, MemoryLimitError, UnsupportedError
from distgemm.grouped.descriptor import GroupedDesc
from distgemm.layout.block_cyclic import BlockCyclic
from distgemm.layout.layouts import Box, Partial, Replicated, Root, Sharded
from distgemm.problem.descriptor import GemmDesc
from distgemm.problem.options import ComputeType, Epilog, GemmAlgo, MatmulOptions
from distgemm.runtime.context import Context

__version__ = "0.2.0"
__all__ = [
    "ArgumentError",
    "Array",
    "BlockCyclic",
    "Box",
    "CommunicationError",
    "ComputeType",
    "Context",
    "DistGemmError",
    "Epilog",
    "GemmAlgo",
    "GemmDesc",
    "GroupedDesc",
    "MatmulOptions",
    "MemoryLimitError",
    "Partial",
    "Replicated",
    "Root",
    "Sharded",
    "TensorCoreCapabilities",
    "UnsupportedError",
    "capabilities",
    "distribute",
    "einsum",
    "empty",
    "gemm",
    "grouped_matmul",
    "matmul",
    "plan",
    "plan_einsum",
    "plan_gemm",
    "redistribute",
    "synchronize",
    "tensordot",
    "zeros",
]
