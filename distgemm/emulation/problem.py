"""An emulated product as the compiler sees it: a problem with other partial sums, scaled factors and prices."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import Alignments
from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.schedules import tile_seconds
from distgemm.compiler.explain import method_notes
from distgemm.compiler.pipeline import kernel_config
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.target import Target
from distgemm.emulation.moduli import Exactness, Pass, passes
from distgemm.layout.distribution import Counts, Distribution, Holding
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT32, FLOAT64, INT8, INT32, narrowest_holding
from distgemm.problem.operands import Operand
from distgemm.problem.options import ComputeType
from distgemm.problem.precision import Precision
from distgemm.problem.problem import PartialSums, Problem
from distgemm.problem.refs import Ref

# By back end: the extent at which a product of residues runs at half its rate, and the memory traffic that making a
# residue is worth. NumPy takes several passes over it.
_HALF_RATE_EXTENT = {"cuda": 48, "cpu": 12}
_RESIDUE_BYTES = {"cuda": 2, "cpu": 64}
# What the guard's rounds and waits are worth. One rank waits once, and has no sums to exchange.
_GUARD_OPERATIONS_ALONE, _GUARD_OPERATIONS = 25, 80


@dataclass(frozen=True)
class EmulatedProblem(Problem):
    """A's and B's scales are the norms of their lines. The guard gives every rank all of them."""

    exactness: Exactness

    @staticmethod
    def of(native: Problem, exactness: Exactness) -> "EmulatedProblem":
        parts = {field.name: getattr(native, field.name) for field in fields(Problem)}
        for factor in (native.a, native.b):
            parts[factor.name] = replace(factor, scales=(norms_of(native, factor),))
        return EmulatedProblem(**parts, exactness=exactness)

    @cached_property
    def passes(self) -> list[Pass]:
        """A device may cut k shorter than here, and then need a modulus less."""
        return passes(self.exactness, min(self.k, 1 << 16), self.precision.sums.is_complex)

    @cached_property
    def output_operands(self) -> Mapping[str, Operand]:
        """The norms move there under names of their own."""
        norms = (replace(each, name=f"{each.name}.out") for each in (*self.a.scales, *self.b.scales))
        return {**self.extras, **{each.name: each for each in norms}}

    @cached_property
    def partial_sums(self) -> PartialSums:
        """Planes of limbs, which add up exactly in any order."""
        limb = narrowest_holding(self.precision.sums, FLOAT64)
        return PartialSums(limb, limb, self.exactness.planes, are_plain=False)

    @property
    def packing_reserve(self) -> int:
        return 2 << 30

    @property
    def packed_element_bytes(self) -> int:
        sums = self.partial_sums
        return sums.planes * sums.type.size + 4 * max(each.basis.channels for each in self.passes)


def norms_of(problem: Problem, factor: Operand) -> Operand:
    """The norms of A's rows or of B's columns."""
    outer, whole, name = problem.axes.m, factor.distribution.shape, f"{factor.name}.norms"
    if factor.name == "a":
        shape, axes = (*whole[: outer + 1], 1), (*factor.axes[: outer + 1], None)
    else:
        shape, axes = (*whole[:outer], 1, whole[-1]), (*factor.axes[:outer], None, factor.axes[-1])
    refs = (Ref(name, FLOAT64, View.dense(shape)),) * problem.ranks
    return Operand(name, Distribution.everywhere(shape, problem.ranks, Holding.REPLICAS), refs, FLOAT64, FLOAT64, axes)


def residue_precision(has_device: bool) -> Precision:
    """That of the int8 products. NumPy's fastest exact ones have float32 sums."""
    compute, sums = (ComputeType.COMPUTE_32I, INT32) if has_device else (ComputeType.COMPUTE_32F, FLOAT32)
    return Precision(INT8, INT8, sums, compute, sums, sums, sums, sums)


@kernel_config.register
def _config(problem: EmulatedProblem, target: Target, alignments: Alignments) -> KernelConfig:
    native: KernelConfig = kernel_config.dispatch(Problem)(problem, target, alignments)
    return native._replace(residues=residue_precision(target.machine.has_device))


@tile_seconds.register
def _seconds(problem: EmulatedProblem, machine: Machine, lengths: Counts) -> NDArray[np.float64]:
    """Residues and their sums are written and read again, and nothing hides that."""
    extents, slack = lengths.astype(float), _HALF_RATE_EXTENT[machine.backend]
    batch, k = (extents[axes].prod(axis=0) for axes in (problem.axes.outer, problem.axes.summed))
    m, n = extents[problem.axes.m], extents[problem.axes.n]
    a, b = (extents[[axis for axis in x.axes if axis is not None]].prod(axis=0) for x in (problem.a, problem.b))
    channels = sum(each.basis.channels for each in problem.passes)
    operations = channels * 2 * batch * (m + slack) * (n + slack) * (k + slack)
    residue_bytes = channels * _RESIDUE_BYTES[machine.backend] * (a + b + 2 * batch * m * n)
    operand_bytes = a * problem.a.type.size + b * problem.b.type.size + batch * m * n * problem.precision.d.size
    seconds = operations / machine.gemm_rates["int8" if machine.has_device else "float32"]
    seconds += (residue_bytes + len(problem.passes) * operand_bytes) / machine.memory_bandwidth
    return np.where(extents.prod(axis=0) > 0, seconds, 0)


@method_notes.register
def _notes(problem: EmulatedProblem, schedule: Schedule, machine: Machine) -> list[str]:
    notes = [
        f"integers of {problem.exactness.width} bits, {len(problem.passes[0].basis.moduli)} moduli, "
        f"{len(problem.passes)} pass(es); the guard chooses again for each call's data"
    ]
    tiles = schedule.tiles.lengths
    emulating = tile_seconds(problem, machine, tiles).max()
    multiplying = tile_seconds.dispatch(Problem)(problem, machine, tiles).max()
    guarding = (_GUARD_OPERATIONS if problem.ranks > 1 else _GUARD_OPERATIONS_ALONE) * machine.operation_latency
    slowdown = (emulating + guarding) / (multiplying + machine.operation_latency)
    if slowdown > 1:
        notes.append(f"a native product would be faster, about {slowdown:.1f} times by the model")
    return notes
