"""Whether host operands are multiplied faster where they lie than after a trip to the GPU."""

from distgemm.cluster.machine import Machine
from distgemm.layout.indices import Shape
from distgemm.problem.elements import BLAS_TYPES
from distgemm.problem.options import GemmAlgo
from distgemm.problem.precision import FAST_MODES
from distgemm.problem.problem import Problem

# An array's copy takes this long to start, and its first bytes go at one core's speed, before more threads join.
_COPY_LATENCY = 100e-6
_ONE_THREAD_BYTES, _ONE_THREAD_BANDWIDTH = 8 << 20, 4.5e9


def is_faster_on_host(problem: Problem, tile: Shape, host: Machine, gpu: Machine) -> bool:
    """For one rank's tile of (batch, m, n, k). The problem's own extents play no part."""
    precision = problem.precision
    if (
        precision.is_emulated
        or precision.compute in FAST_MODES
        or problem.options.algo is not GemmAlgo.DEFAULT
        or not (problem.a.type in BLAS_TYPES and problem.b.type in BLAS_TYPES)
    ):
        return False
    batch, m, n, k = tile
    flops, size = batch * m * n * k * (8 if precision.sums.is_complex else 2), precision.sums.size
    on_host = flops / host.gemm_rates[precision.rate_key]
    on_gpu = flops / gpu.gemm_rates[precision.rate_key]
    for nbytes in (batch * m * k * size, batch * k * n * size, batch * m * n * size):
        on_host += nbytes / host.memory_bandwidth
        on_gpu += _COPY_LATENCY + max(
            min(nbytes, _ONE_THREAD_BYTES) / _ONE_THREAD_BANDWIDTH, nbytes / gpu.host_bandwidth
        )
    return on_host < on_gpu
