"""The entry of emulation, by which a large local product gets the int8 tensor cores without being asked."""

from functools import cached_property
from typing import TYPE_CHECKING

from distgemm.backends.cuda.entries.base import Entry
from distgemm.backends.cuda.entries.cublaslt import CublasEntry
from distgemm.backends.protocols import Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, either, overlapped, smaller
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply, MultiplyGram, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

SHORTEST_SIDE, SHORTEST_K = 2048, 512
LEAST_GAIN = 1.2
MOST_GUARD_SHARE = 0.05  # of the time of a product whose data the guard turns away
GUARD_BYTES_PER_LINE = 64
_MOST_BYTES = 4 << 30  # more would gain nothing
_SHORTEST_TILE = 1024
_GRAM_SHARE = 0.55  # of the native time, and about that of the tiles
# The int8 products for normal data and a k of a few thousand.
_CHANNELS = {el.FLOAT32: 8, el.FLOAT64: 15, el.COMPLEX64: 16, el.COMPLEX128: 32}

# Fitted on Hopper.
_RATE_SHARE, _K_OVERHEAD = 1.05, 150
_GUARD_LAUNCHES = 25  # with the host's wait
_GUARD_PASSES = {el.FLOAT32: 2.7, el.FLOAT64: 2.2, el.COMPLEX64: 3.3, el.COMPLEX128: 3.3}  # over A and B
_FLOPS_PER_RESIDUE = 16  # beside the rate of a float64 GEMM
_RELEASE_BANDWIDTH = 2.7e12  # at which memory is allocated and freed


class EmulatedEntry(Entry):
    """Each call's guard reads the operands, and leaves to cuBLASLt what it cannot cover. So the host has to wait."""

    name = "emulated"
    halves_grams = True
    example = el.COMPLEX64, (1, 4608, 4480, 4352)

    @cached_property
    def _native(self) -> CublasEntry:
        return CublasEntry(self.setup)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        is_large = (m >= SHORTEST_SIDE) & (n >= SHORTEST_SIDE) & (k >= SHORTEST_K)
        if is_large is False or not (self.setup.config.may_emulate and a is b is self.setup.precision.sums):
            return False
        return is_large & (a in _CHANNELS and self._native.rules.card.int8_supported)

    def applies(self, product: Multiply) -> bool:
        fits = self.workspace_bytes(product) <= self.setup.config.workspace and self._native.applies(product)
        return fits and (type(product) is not MultiplyGram or self.borrowed_bytes(product) > 0)

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        """More than the native time, where emulating is not worth its risk or has no room."""
        batch, m, n, k, size, channels = work.batch, work.m, work.n, work.k, work.a.size, _CHANNELS[work.a]
        factors, result = batch * (m + n) * k, batch * m * n
        if work.is_gram:
            factors, result = factors / 2, result * max(_GRAM_SHARE, (1 + _SHORTEST_TILE / m) / 2)
        guarding = _GUARD_PASSES[work.a] * factors * size / machine.memory_bandwidth
        guarding += _GUARD_LAUNCHES * machine.operation_latency
        sum_bytes = 1 if self.setup.card.is_hopper else 4

        # Square tiles of all of k, or of 16,384 terms. B is encoded again for each row of them.
        depth, room = smaller(k, 16384), min(self.spare_bytes, _MOST_BYTES)
        side = ((depth**2 + sum_bytes * max(room, 0) / channels) ** 0.5 - depth) / sum_bytes + 1
        whole = min(channels * m * k, room) if work.is_gram else channels * ((m + n) * k + sum_bytes * m * n)
        encoded = factors + either(whole > room, (ceil_div(m, side) - 1) * batch * n * k, 0)
        moving = encoded * (channels + size) + result * (channels * (1.6 + sum_bytes) + size)
        reducing = (encoded + result) * channels * _FLOPS_PER_RESIDUE / 2 / machine.gemm_rates["float64"]
        converting = overlapped(moving / machine.memory_bandwidth, reducing)
        multiplying = 2 * channels * result * (k + _K_OVERHEAD * sum_bytes) / (_RATE_SHARE * machine.gemm_rates["int8"])
        seconds = guarding + converting + multiplying + smaller(whole, room) / _RELEASE_BANDWIDTH

        native = self._native.seconds(work, machine)
        rival = native * _GRAM_SHARE if work.is_gram else native
        pays = (
            (LEAST_GAIN * seconds <= rival)
            & (guarding <= MOST_GUARD_SHARE * (rival + guarding))
            & (side >= _SHORTEST_TILE)
        )
        return either(pays, seconds, 2 * native)

    def keeps_batch(self, product: Multiply) -> bool:
        return True

    def workspace_bytes(self, product: Multiply) -> int:
        lines = sum(product.dest.view.size // side for side in product.dest.view.shape[-2:])
        return max(GUARD_BYTES_PER_LINE * lines + 1024, self._native.workspace_bytes(product))

    def borrowed_bytes(self, product: Multiply) -> int:
        from distgemm.emulation.guarded import usual_bytes

        return usual_bytes(product, self.setup, min(self.spare_bytes, _MOST_BYTES))

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.kernels.elementwise import bind_copy, in_turn
        from distgemm.emulation.guarded import GuardedProduct, native_blocks

        blocks, copies = native_blocks(product, self.setup)
        launches = [self._native.bind(each, card, overlaps_comm) for each in blocks]
        native = in_turn([*launches, *(bind_copy(each, Queue.COMPUTE, card) for each in copies)])
        return GuardedProduct(product, native, self.setup, self.borrowed_bytes(product), overlaps_comm)
