"""The modelled time of local products, from the same list of kernels that the engine picks from."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.kernel_list import rules_for
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import NumpyRules
from distgemm.backends.workload import workload
from distgemm.cluster.machine import Machine
from distgemm.layout.distribution import Counts
from distgemm.layout.view import View
from distgemm.problem.operands import Operand
from distgemm.problem.options import GemmAlgo
from distgemm.problem.problem import Problem
from distgemm.problem.refs import Ref

# A rule of thumb: at about this many rows, columns or terms the library's kernels run at half their rate.
HALF_RATE_EXTENT = {"cuda": 48, "cpu": NumpyRules.half_rate_extent}
# The host takes 20 to 30 us over a planned call, and no call is shorter, however little its kernels have to do.
CALL_SECONDS = 27e-6


def may_emulate(problem: Problem, machine: Machine) -> bool:
    """Whether the list of kernels may offer emulation, though the options do not ask for it."""
    options = problem.options
    is_unset = options.compute_type is None and options.algo is GemmAlgo.DEFAULT and not options.reproducible
    return machine.emulates and options.blocking and is_unset


def product_seconds(problem: Problem, machine: Machine, lengths: Counts) -> NDArray[np.float64]:
    """The times of some native local products. `lengths` is indexed by axis, then product."""
    precision = problem.precision
    if problem.is_scaled_fp8 and machine.card and machine.card.is_hopper:
        precision = replace(precision, a=problem.a.type, b=problem.b.type)
    rules = rules_for(machine, KernelConfig(precision, problem.options, {}, may_emulate=may_emulate(problem, machine)))
    if problem.contraction:
        # A contraction is priced as the batch of GEMMs that its groups of axes make, on dense operands.
        lengths = np.array([lengths[members].prod(axis=0) for members in problem.axes.members.values()])
        dense = View.dense((2, 16, 16))
        a, b, d = (Ref(each.name, each.type, dense) for each in (problem.a, problem.b, problem.d))
    else:
        a, b, d = map(_typical_tile, (problem.a, problem.b, problem.d))
    priced = np.maximum(lengths, 1)  # the formulas divide by extents
    # Python's numbers price a single product several times faster than arrays do.
    extents = priced[:, 0].tolist() if priced.shape[1] == 1 else list(priced.astype(float))
    return np.where(lengths.all(axis=0), rules.seconds(workload(extents, a, b, d, {}), machine), 0.0)


def _typical_tile(operand: Operand) -> Ref:
    """A ref that lies as the operand's tiles are taken to: as its largest piece. Only broadcast axes have no stride."""
    piece = operand.refs[int(operand.distribution.sizes.argmax())]
    view = piece.view if piece else View.dense(operand.distribution.shape)
    strides = tuple(0 if axis is None else stride or 1 for axis, stride in zip(operand.axes, view.strides))
    return Ref(operand.name, operand.type, View(view.offset, view.shape, strides))
