"""Large and batched matrix products on many GPUs.

The names in `__all__` and the module `distgemm.quda` are public. Everything else is private.
"""

from distgemm.api import capabilities, gemm, matmul, plan, plan_gemm, redistribute, synchronize
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, MemoryLimitError, UnsupportedError
from distgemm.model.capabilities import TensorCoreCapabilities
from distgemm.model.descriptor import GemmDesc
from distgemm.model.layouts import BlockCyclic, Box, Partial, Replicated, Root, Sharded
from distgemm.model.options import ComputeType, Epilog, GemmAlgo, MatmulOptions
from distgemm.runtime.context import Context

__version__ = "0.2.0"
__all__ = [
    "ArgumentError",
    "BlockCyclic",
    "Box",
    "CommunicationError",
    "ComputeType",
    "Context",
    "DistGemmError",
    "Epilog",
    "GemmAlgo",
    "GemmDesc",
    "MatmulOptions",
    "MemoryLimitError",
    "Partial",
    "Replicated",
    "Root",
    "Sharded",
    "TensorCoreCapabilities",
    "UnsupportedError",
    "capabilities",
    "gemm",
    "matmul",
    "plan",
    "plan_gemm",
    "redistribute",
    "synchronize",
]
