"""The kernels that multiply on a machine: one list, read by the planner and the engine. Nothing here needs a GPU."""

from math import prod

import numpy as np

from distgemm.backends.cuda.entries.base import Entry, Setup
from distgemm.backends.cuda.entries.cublaslt import CublasEntry
from distgemm.backends.cuda.entries.deep import DeepEntry
from distgemm.backends.cuda.entries.emulated import EmulatedEntry
from distgemm.backends.cuda.entries.mid import MidEntry
from distgemm.backends.cuda.entries.shallow import ShallowEntry
from distgemm.backends.cuda.entries.skinny import SkinnyEntry
from distgemm.backends.cuda.entries.small import SmallEntry
from distgemm.backends.cuda.entries.tall import TallEntry
from distgemm.backends.cuda.entries.wgmma import WgmmaEntry
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import Figure, NumpyRules, Packing, Rules
from distgemm.backends.workload import Workload, workload
from distgemm.cluster.machine import Machine, machine_of
from distgemm.ir.operations import Multiply, MultiplyGram
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import GemmAlgo

# Each competes with cuBLASLt, which takes any product once it is packed.
OWN_KERNELS: tuple[type[Entry], ...] = (
    SmallEntry,
    DeepEntry,
    ShallowEntry,
    MidEntry,
    SkinnyEntry,
    TallEntry,
    WgmmaEntry,
    EmulatedEntry,
)
_FREE_CHOICES = (GemmAlgo.DEFAULT, GemmAlgo.DEFAULT_TENSOR_OP, GemmAlgo.AUTOTUNE)  # the others name one of cuBLASLt's


def rules_for(machine: Machine, config: KernelConfig) -> Rules:
    """The rules of a machine's kernels. A live engine's may refuse more than these, but never less."""
    assert config.multiplied
    if machine.card is None:
        return NumpyRules(config.multiplied)
    return GpuRules(Setup(machine.card, config.multiplied, config), notes=[])


def default_workspace(machine: Machine) -> int:
    """The bytes that kernels are offered for themselves, unless the options say otherwise."""
    if machine.card is None:
        return 2 << 20
    return (32 if machine.card.version >= (9, 0) else 4) << 20


class GpuRules(Rules):
    """Gives each product of one plan to the cheapest kernel that applies.

    Kernels are compared at the card's nominal rates, so neither a machine file nor an earlier call changes a result.
    """

    staging_cap = 4 << 30

    def __init__(self, setup: Setup, notes: list[str]) -> None:
        self._setup, self._cublas, self._notes = setup, CublasEntry(setup), notes
        self.nominal = machine_of(setup.card)
        is_free = setup.config.options.algo in _FREE_CHOICES and not setup.config.residues
        self._own = [entry(setup) for entry in OWN_KERNELS] if is_free else []
        self.has_wgmma = setup.card.is_hopper and setup.config.options.algo is GemmAlgo.DEFAULT
        self.has_block_scaling = setup.card.is_hopper
        self._last: tuple[Multiply | None, Entry | None] = None, None
        self._last_ranked: tuple[Multiply | None, list[Entry]] = None, []
        self._last_suited: tuple[Multiply | None, list[Entry]] = None, []

    def leave_spare(self, nbytes: int) -> None:
        if self._setup.config.may_emulate:
            for entry in self._own:
                entry.spare_bytes = nbytes
            self._last, self._last_ranked = (None, None), (None, [])

    def borrowed_bytes(self, product: Multiply) -> int:
        entry = self.pick(product)
        return entry.borrowed_bytes(product) if entry else 0

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        packing = self._cublas.rules.packing(a, b)
        for given, used in ((a, packing.a), (b, packing.b)):
            if given is not used and given.size < el.FLOAT32.size:
                note = f"{given} is widened exactly to {used}: the card has no trusted kernel for it in this product"
                if note not in self._notes:
                    self._notes.append(note)
        return packing

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        least = self._cublas.seconds(work, machine)
        for entry in self._own:
            suits = not entry.needs_strides and entry.suits(work.a, work.b, work.batch, work.m, work.n, work.k)
            if suits is not False and np.any(suits):
                least = np.where(suits, np.minimum(least, entry.seconds(work, machine)), least)
        return least

    def pick(self, product: Multiply) -> Entry | None:
        """The cheapest kernel that takes the product as it lies, if any does."""
        if product is not self._last[0]:
            takers = (each for each in self._ranked(product) if each is not self._cublas or each.applies(product))
            self._last = product, next(takers, None)
        return self._last[1]

    def _suited(self, product: Multiply) -> list[Entry]:
        """The own kernels that are made for the product's types and extents."""
        if product is not self._last_suited[0]:
            *batch, m, n, k = product.extents
            a, b, count = product.a.type, product.b.type, prod(batch)
            self._last_suited = product, [entry for entry in self._own if entry.suits(a, b, count, m, n, k)]
        return self._last_suited[1]

    def _applying(self, product: Multiply) -> list[Entry]:
        return [each for each in self._suited(product) if each.applies(product)]

    def _ranked(self, product: Multiply) -> list[Entry]:
        """The own kernels that apply and cuBLASLt, cheapest first. It competes even if it needs packing."""
        if product is not self._last_ranked[0]:
            rivals = self._applying(product)
            self._last_ranked = product, _by_cost(self._unsplit_costs(product, rivals)) if rivals else [self._cublas]
        return self._last_ranked[1]

    def _unsplit_costs(self, product: Multiply, rivals: list[Entry]) -> dict[Entry, float]:
        return {entry: seconds * entry.slowdown(product) for entry, seconds in self._costs(product, rivals).items()}

    def _costs(self, product: Multiply, rivals: list[Entry]) -> dict[Entry, float]:
        """The nominal times of cuBLASLt and of the rivals, each with k split as it wants."""
        machine, alignments = self.nominal, self._setup.config.alignments
        work = workload(product.extents, product.a, product.b, product.dest, alignments)
        if type(product) is MultiplyGram:
            work = work._replace(is_gram=True)
        costs = {entry: entry.seconds(work, machine) for entry in (self._cublas, *rivals)}
        if self._cublas.rules.call(product, alignments) is None:
            costs[self._cublas] += 2 * work.nbytes / machine.memory_bandwidth  # for packed copies
        # The library walks the longest batch axis, and the host any others.
        batch = product.dest.view.shape[:-2]
        costs[self._cublas] += (prod(batch) // max(batch) - 1) * machine.operation_latency
        return costs

    def product_seconds(self, product: Multiply) -> float:
        return min(self._unsplit_costs(product, self._applying(product)).values()) + self.nominal.operation_latency

    def accepts(self, product: Multiply) -> bool:
        return self.pick(product) is self._ranked(product)[0]

    def can_run(self, product: Multiply) -> bool:
        return self.pick(product) is not None

    def kernel_name(self, product: Multiply) -> str:
        entry = self.pick(product)
        assert entry is not None
        return entry.name

    def keeps_batch(self, product: Multiply) -> bool:
        if prod(product.dest.view.shape[:-2]) == 1:
            return False
        return self._ranked(product)[0].keeps_batch(product)

    def halves_itself(self, gram: Multiply) -> bool:
        return type(gram) is MultiplyGram and self._ranked(gram)[0].halves_grams

    def k_parts(self, product: Multiply) -> int:
        if not self._own:
            return 1
        # The parts stand in for a kernel's own workspace, so its cap holds for them.
        part_bytes = product.dest.view.size * self._cublas.rules.packing(product.a.type, product.b.type).sums.size
        most = self._setup.config.workspace // part_bytes - 1
        if most < 2:
            return 1
        # They are plain products, so a kernel that cannot do the epilog may still take them.
        rivals = self._suited(product)
        return (_by_cost(self._costs(product, rivals))[0] if rivals else self._cublas).k_parts(product, most)


def _by_cost(costs: dict[Entry, float]) -> list[Entry]:
    return sorted(costs, key=costs.__getitem__)
