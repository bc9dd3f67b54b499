"""The modelled time of local products, from the same list of kernels that the engine picks from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.kernel_list import rules_for
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import Figure, NumpyRules, Rules
from distgemm.backends.workload import continues, either, workload
from distgemm.cluster.machine import Machine
from distgemm.compiler.legalize.packing import folding_pays, matrix_order, packed_array, packing_seconds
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
    return np.where(lengths.all(axis=0), _with_copies(extents, a, b, d, rules, machine), 0.0)


def _with_copies(extents: Sequence[Figure], a: Ref, b: Ref, d: Ref, rules: Rules, machine: Machine) -> Figure:
    """The kernel's time, and that of the copy with which the legalizer folds a batch that shares a factor."""
    work = workload(extents, a, b, d, {})
    seconds = rules.seconds(work, machine)
    shares_a, shares_b = (not any(ref.view.strides[:-2]) for ref in (a, b))
    if shares_a == shares_b:
        return seconds
    own, side, k_axis, extent = (a, -2, -1, work.m) if shares_b else (b, -1, -2, work.n)
    folds, result_continues = work.folds_into_m or work.folds_into_n, continues(d.view, side)
    if folds and not result_continues:  # the result is copied into place
        as_batch = rules.seconds(work._replace(folds_into_m=False, folds_into_n=False), machine)
        return seconds + (seconds < as_batch) * packing_seconds(work.batch * work.m * work.n * d.type.size, machine)
    if result_continues and not folds:  # the factor that is not shared is packed
        line = rules.packing(a.type, b.type).line
        packed, _ = packed_array(own.type, own.view.shape, matrix_order(own.view, k_axis), 0, line)
        factors = (packed, b) if shares_b else (a, packed)
        folded = rules.seconds(workload(extents, *factors, d, {}).folded(), machine)
        copying = packing_seconds(work.batch * extent * work.k * own.type.size, machine)
        pays = folding_pays(copying, folded + machine.operation_latency, seconds + machine.operation_latency)
        return either(pays, copying + folded, seconds)
    return seconds


def _typical_tile(operand: Operand) -> Ref:
    """A ref that lies as the operand's tiles are taken to: as its largest piece. Only broadcast axes have no stride."""
    piece = operand.refs[int(operand.distribution.sizes.argmax())]
    view = piece.view if piece else View.dense(operand.distribution.shape)
    strides = tuple(0 if axis is None else stride or 1 for axis, stride in zip(operand.axes, view.strides))
    return Ref(operand.name, operand.type, View(view.offset, view.shape, strides))
