"""One local product that is emulated without being asked. It has a guard of its own, and no other rank takes part.

The bound of each such product is below the native one, and their sums add up as native ones do. So neither the
schedule nor the traffic changes, and host operands are uploaded once.
"""

from functools import partial
from math import prod

import numpy as np

from distgemm.backends.blas import transposed
from distgemm.backends.cuda.entries.base import Setup
from distgemm.backends.cuda.entries.cublaslt import CublasEntry
from distgemm.backends.kernel_list import GpuRules
from distgemm.backends.protocols import KERNEL_BUFFER, SMS_FOR_TRANSFERS, Frame, KernelConfig, Launch, Outcome
from distgemm.compiler.legalize.folding import merge_batch
from distgemm.compiler.legalize.triangles import gram_blocks
from distgemm.emulation.error_bound import Field, RangeStats, bounds_each_part, usual_width
from distgemm.emulation.gram import GramTiling
from distgemm.emulation.guard import choose_exactness
from distgemm.emulation.guard_programs import WORD, real_parts
from distgemm.emulation.kernels.binder import bind_emulating
from distgemm.emulation.moduli import Exactness, widest_single_pass
from distgemm.emulation.operations import ExactMultiply, RowScales, RowStats
from distgemm.emulation.problem import residue_precision
from distgemm.emulation.tiling import Tiling
from distgemm.ir.buffers import PACKED
from distgemm.ir.operations import ApplyEpilog, Copy, Local, Multiply, MultiplyGram, Operation, Queue
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT64
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div, round_up

_OUTER = "outer "  # before the names of the product's own buffers, beside those of the programs here
_LEAST_BYTES = 16 << 20
# The memory is allocated for each call, and that takes longer the more it is. So D is made in strips of columns.
_STRIPS, _LEAST_STRIP_ELEMENTS = 2, 1 << 23
_GRAM_HEADROOM = 1.5  # for the channels of data with a wider range
_RANGES = Ref(_OUTER + KERNEL_BUFFER, FLOAT64, View.dense((2, len(RangeStats._fields))))


def usual_bytes(product: Multiply, setup: Setup, room: int) -> int:
    """What the residues of normal data take within `room`. Wider ones take smaller tiles.

    A Gram product's cannot, so it gets some more. That is 0 if it cannot be halved.
    """
    exactness, config = Exactness(usual_width(setup.precision.sums, product.extents[-1])), _config(setup)
    rules = GpuRules(Setup(setup.card, residue_precision(True), config), [])
    exact, (*_, m, n, _) = _exact(product, setup, exactness), product.extents
    if type(product) is MultiplyGram:
        usual = GramTiling(exact, rules, room)
        return min(room, int(_GRAM_HEADROOM * usual.need)) if usual.reduces and usual.need <= room else 0
    strip = round_up(max(n // _STRIPS, ceil_div(_LEAST_STRIP_ELEMENTS, m)), 256)
    return max(Tiling(exact, rules, room, strip).need, min(room, _LEAST_BYTES))


def native_blocks(product: Multiply, setup: Setup) -> tuple[list[Multiply], list[Copy]]:
    """What cuBLASLt multiplies where the guard turns the data away, and the copies that follow."""
    if type(product) is MultiplyGram:
        native = setup._replace(config=setup.config._replace(may_emulate=False))
        halved = gram_blocks(product, GpuRules(native, []))
        if halved and all(map(CublasEntry(native).applies, blocks := [*map(merge_batch, halved.products)])):
            return blocks, halved.copies
    return [product], []


class GuardedProduct:
    """A launch that waits for its guard, and then queues the emulated product or the native one."""

    def __init__(self, product: Multiply, native: Launch, setup: Setup, room: int, overlaps_comm: bool) -> None:
        assert setup.engine
        self._product, self._native, self._setup, self._room = product, native, setup, room
        self._engine, self._spare_sms = setup.engine, SMS_FOR_TRANSFERS * overlaps_comm
        self._kernels = self._engine.kernels(_config(setup))
        self._guard = self._bound(_guard_operations(product, setup))
        self._variants: dict[Exactness, tuple[list[Launch], int]] = {}
        self._variant(Exactness(usual_width(setup.precision.sums, product.extents[-1])))

    def __call__(self, outer: Frame) -> None:
        frame, ranges = Frame(), np.empty(_RANGES.view.shape)
        frame.streams, frame.alpha, frame.beta, frame.gain = outer.streams, outer.alpha, outer.beta, outer.gain
        frame.addresses = {_OUTER + name: address for name, address in outer.addresses.items()}
        for launch in self._guard:
            launch(frame)
        self._engine.download(ranges, outer.addresses[KERNEL_BUFFER], frame)
        a, b = map(RangeStats._make, ranges[[0, 0 if type(self._product) is MultiplyGram else 1]].tolist())
        if exactness := choose_exactness(self._setup.precision, self._product.extents[-1], a, b):
            for stream in frame.streams.values() if exactness not in self._variants else ():
                self._engine.wait_for_stream(stream)  # loading a kernel would wait where no timeout ends it
            launches, nbytes = self._variant(exactness)
            if address := nbytes <= self._room and self._engine.borrow(nbytes):
                frame.addresses[PACKED.name] = address
                for launch in launches:
                    launch(frame)
                outer.outcomes.append(Outcome("emulated", f"it is priced faster; integers of {exactness.width} bits"))
                return
        self._native(outer)
        found = "NaN or infinity" if a.has_nonfinite or b.has_nonfinite else "sparse lines, or a wide range"
        reason = "too little memory is free to emulate" if exactness else f"the guard found {found}"
        outer.outcomes.append(Outcome("cublaslt", reason))

    def _variant(self, exactness: Exactness) -> tuple[list[Launch], int]:
        """The launches for one width, and the bytes that they need."""
        if exactness not in self._variants:
            exact = _exact(self._product, self._setup, exactness)
            is_one_pass = exactness.width <= widest_single_pass(exact.sums.is_complex)
            is_halved = is_one_pass and type(self._product) is MultiplyGram
            tiling = (GramTiling if is_halved else Tiling)(exact, self._kernels.rules, self._room)
            self._variants[exactness] = self._bound(tiling.operations()), tiling.need
        return self._variants[exactness]

    def _bound(self, operations: list[Operation]) -> list[Launch]:
        kernels, queue = self._kernels, Queue.COMPUTE
        custom = partial(bind_emulating, self._engine.device, self._spare_sms, kernels, _config(self._setup))
        return [kernels.bind(each, queue) if isinstance(each, Local) else custom(each, queue) for each in operations]


def _config(setup: Setup) -> KernelConfig:
    """The int8 products get no workspace of their own."""
    return KernelConfig(setup.precision, setup.config.options, {}, residues=residue_precision(True))


def _outer(ref: Ref) -> Ref:
    return ref._replace(buffer=_OUTER + ref.buffer)


def _lines(product: Multiply) -> list[tuple[Ref, Ref]]:
    """A's rows and B's columns, each with their norms. Those follow the ranges in the kernels' workspace.

    A Gram product's columns are its rows, so only those are given.
    """
    found, offset = [], _RANGES.view.size
    for ref in (product.a, product.b.seen_as(transposed(product.b.view)))[: 1 if type(product) is MultiplyGram else 2]:
        shape = (*ref.view.distinct().shape[:-2], *ref.view.shape[-2:])
        lines = _outer(ref)._replace(view=ref.view._replace(shape=shape), conjugated=False)
        found.append((lines, _RANGES.seen_as(View.dense((*shape[:-1], 1), offset=offset))))
        offset += prod(shape[:-1])
    return found


def _guard_operations(product: Multiply, setup: Setup) -> list[Operation]:
    sides, by_parts = _lines(product), bounds_each_part(setup.precision)
    end = sides[-1][1].view.span[1]
    operations: list[Operation] = []
    for side, (lines, norms) in enumerate(sides):
        table = _RANGES._replace(type=WORD, view=View.dense((len(Field), *lines.view.shape[:-1]), offset=end))
        parts, count = real_parts(lines) if by_parts else [lines], norms.view.size
        operations += (RowStats(each, table, is_second) for is_second in (False, True) for each in parts)
        flat = (
            table.seen_as(View.dense((len(Field), count), offset=end)),
            norms.seen_as(View.dense((count,), offset=norms.view.offset)),
        )
        ranges = _RANGES.seen_as(View.dense(_RANGES.view.shape[1:], offset=side * _RANGES.view.shape[1]))
        operations.append(RowScales(*flat, ranges, product.extents[-1] * (1 + by_parts)))
        end += table.view.size
    return [ApplyEpilog(None, _RANGES.seen_as(View.dense((end,)))), *operations]


def _exact(product: Multiply, setup: Setup, exactness: Exactness) -> ExactMultiply:
    sides, shape = _lines(product), product.dest.view.shape
    rows, columns = sides[0][1], sides[-1][1]
    norms = rows.seen_as(rows.view.broadcast(shape)), columns.seen_as(transposed(columns.view).broadcast(shape))
    epilog = product.epilog.with_refs({name: _outer(ref) for name, ref in product.epilog.refs.items()})
    factors = _outer(product.a), _outer(product.b)
    return ExactMultiply(
        *factors, *norms, exactness, setup.precision.sums, _outer(product.dest), epilog, (), product.accumulate
    )
