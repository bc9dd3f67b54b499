"""The modelled time of local products."""

import numpy as np
from numpy.typing import NDArray

from distgemm.cluster.machine import Machine
from distgemm.layout.distribution import Counts
from distgemm.problem.problem import Problem

# At about this many rows, columns or terms a kernel runs at half its rate.
HALF_RATE_EXTENT = {"cuda": 48, "cpu": 12}


def product_seconds(problem: Problem, machine: Machine, lengths: Counts) -> NDArray[np.float64]:
    """The times of some native local products. `lengths` is indexed by axis, then product."""
    extents = lengths.astype(float)
    batch, (m, n, k) = extents[:-3].prod(axis=0), extents[-3:]
    slack = HALF_RATE_EXTENT[machine.backend]
    precision, terms = problem.precision, batch * (m + slack) * (n + slack) * (k + slack)
    a, b = (extents[[axis for axis in x.axes if axis is not None]].prod(axis=0) for x in (problem.a, problem.b))
    nbytes = a * problem.a.type.size + b * problem.b.type.size + batch * m * n * precision.d.size
    work = terms * (8 if precision.sums.is_complex else 2)
    seconds = np.maximum(work / machine.gemm_rates[precision.rate_key], nbytes / machine.memory_bandwidth)
    return np.where(extents.prod(axis=0) > 0, seconds, 0)
