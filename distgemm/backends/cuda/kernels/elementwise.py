"""Copies and epilogs on the device, as launches of elementwise.cu."""

import struct
from array import array
from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.driver import KernelCall, PinnedMemory, compiled
from distgemm.backends.cuda.kernels import elementwise_design as design
from distgemm.backends.cuda.kernels.elementwise_design import AXES, THREADS, Elementwise, Traversal, Walk
from distgemm.backends.epilog import epilog_arithmetic, is_strict, wraps_sums
from distgemm.backends.host import Array
from distgemm.backends.protocols import Frame, Launch
from distgemm.ir.operations import ApplyEpilog, Copy, Queue
from distgemm.layout.indices import Region, lengths, whole
from distgemm.layout.strided_copies import strided_pieces
from distgemm.problem.elements import ElementType, opaque_type
from distgemm.problem.precision import Precision
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

_MOST_BLOCKS = 2**30  # the kernel loops over any further items
_NO_ARGUMENTS = bytes(8 * design.WORDS)
_set_scalars = struct.Struct("6d").pack_into
Slots = list[tuple[int, Ref]]  # the operands that are present, numbered as in OPERAND_TYPES


def in_turn(launches: Sequence[Launch]) -> Launch:
    def launch(frame: Frame) -> None:
        for each in launches:
            each(frame)

    return launches[0] if len(launches) == 1 else launch


@cache
def _plain_copy(size: int) -> Elementwise:
    """The one kernel that copies all types of a size."""
    bits = opaque_type(np.dtype(f"u{size}" if size < 16 else "c16"))
    return Elementwise((bits, bits))


class Gather:
    """Copies a few elements from listed offsets on the device into pinned host memory."""

    _MOST_ELEMENTS = 4096

    def __init__(self, card: Card) -> None:
        most = self._MOST_ELEMENTS
        self._card, self._memory = card, PinnedMemory((8 + 8 + 16) * most)
        self._dest_table, self._source_table = self._memory.array()[: 16 * most].view(np.int64).reshape(2, most)
        self._dest_table[:] = np.arange(most)
        self._values = self._memory.array()[16 * most :]
        tables: list[Sequence[int]] = [[table.ctypes.data] for table in (self._dest_table, self._source_table)]
        self._traversal = Traversal(Walk.TABLES, [most], tables, 0, most, most // THREADS)
        self._calls: dict[int, KernelCall] = {}  # by the element's size

    def launch(self, type_: ElementType, address: int, offsets: Array, stream: int) -> Array:
        """The array that holds the elements once the stream is done, until the next launch."""
        if type_.size not in self._calls:
            self._calls[type_.size] = _call(_plain_copy(type_.size), self._traversal, (0, 1), self._card)
        call = self._calls[type_.size]
        self._source_table[: len(offsets)] = offsets
        call.words[0], call.words[1], call.words[design.ITEMS] = self._values.ctypes.data, address, len(offsets)
        call.launch(stream)
        return self._values[: len(offsets) * type_.size].view(type_.dtype)


def bind_copy(copy: Copy, queue: Queue, card: Card) -> Launch:
    source, dest = copy.source, copy.dest
    if source.type is dest.type and (source.conjugated == dest.conjugated or not source.type.is_complex):
        kernel = _plain_copy(source.type.size)
    else:
        kernel = Elementwise((dest.type, source.type))
    pieces = strided_pieces(source.view, copy.source_indices, dest.view, copy.dest_indices)
    if pieces is None:
        return _bind_tables(kernel, copy, queue, card)
    slots = [(0, dest), (1, source)]
    return in_turn([_launcher(kernel, *design.traverse(kernel, [d, s]), slots, queue, card) for s, d in pieces])


def bind_epilog(finish: ApplyEpilog, precision: Precision | None, queue: Queue, card: Card) -> Launch:
    sums, epilog, math = finish.sums, finish.epilog, epilog_arithmetic(finish, precision)
    if math is None and sums:
        return bind_copy(Copy(sums, finish.dest), queue, card)
    refs = finish.dest, sums, epilog.c, epilog.bias, epilog.a_scale, epilog.b_scale, epilog.d_scale
    flags = wraps_sums(finish, precision), finish.accumulate, epilog.scaled, epilog.gained, epilog.activation
    types = tuple([ref.type if ref else None for ref in refs])
    kernel = Elementwise(types, math, *flags, is_strict(finish, precision))
    slots = [(slot, ref) for slot, ref in enumerate(refs) if ref]
    traversal, starts = design.traverse(kernel, [ref.view for _, ref in slots])
    return _launcher(kernel, traversal, starts, slots, queue, card, (finish.parts, finish.part_stride))


def _bind_tables(kernel: Elementwise, copy: Copy, queue: Queue, card: Card) -> Launch:
    """An irregular copy. Its tables lie in pinned host memory, so they take nothing from the device's limit."""
    refs = copy.dest, copy.source
    regions: list[Region] = [
        indices or whole(ref.view.shape) for ref, indices in zip(refs, (copy.dest_indices, copy.source_indices))
    ]
    extents = lengths(regions[0])
    fastest_first = copy.dest.view.order[::-1]
    axes = sorted(fastest_first, key=lambda axis: extents[axis] == 1)
    memory = PinnedMemory(2 * 8 * sum(extents))
    words, filled = memory.array().view(np.int64), 0
    tables: list[Sequence[int]] = []
    starts = []
    for ref, region in zip(refs, regions):
        offsets = [region[axis].members() * ref.view.strides[axis] for axis in axes]
        addresses = []
        for table in offsets[:AXES]:
            addresses.append(memory.address + 8 * filled)
            words[filled : filled + len(table)] = table
            filled += len(table)
        tables.append(addresses)
        starts.append(sum(np.ix_(*offsets[AXES:]), np.array(ref.view.offset)).ravel().tolist())
    shape = [extents[axis] for axis in axes[:AXES]]
    traversal = Traversal(Walk.TABLES, shape, tables, 0, prod(shape), ceil_div(prod(shape), THREADS))
    run = _launcher(kernel, traversal, list(zip(*starts)), list(enumerate(refs)), queue, card)
    return lambda frame, keep=memory: run(frame)  # type: ignore[misc]


def _call(kernel: Elementwise, traversal: Traversal, numbers: Sequence[int], card: Card) -> KernelCall:
    """A call that lacks only what its operands say of themselves. `numbers` are their slots."""
    walk, shape, strides, per_row, items, blocks = traversal
    words, axes = array("q", _NO_ARGUMENTS), len(shape)
    for slot, each in zip(numbers, strides):
        start = design.STRIDES + slot * AXES
        words[start : start + axes] = array("q", each)
    words[design.EXTENTS : design.EXTENTS + axes] = array("q", shape)
    words[design.AXIS_COUNT], words[design.PER_ROW], words[design.ITEMS] = axes, per_row, items
    source = design.elementwise_source(kernel)
    return KernelCall(compiled(source, card.device, walk.value), words, min(blocks, _MOST_BLOCKS), source)


def _launcher(
    kernel: Elementwise,
    traversal: Traversal,
    starts: Sequence[Sequence[int]],
    slots: Slots,
    queue: Queue,
    card: Card,
    parts: tuple[int, int] = (1, 0),
) -> Launch:
    """One launch for each of `starts`, which are the operands' offsets. `parts` is their count and stride."""
    call = _call(kernel, traversal, [slot for slot, _ in slots], card)
    words, has_math = call.words, kernel.math is not None
    words[design.PARTS], words[design.PART_STRIDE] = parts
    for slot, ref in slots:
        words[design.CONJUGATED] |= ref.conjugated << slot
    places = [
        [(slot, ref.buffer, offset * ref.type.size) for (slot, ref), offset in zip(slots, offsets)]
        for offsets in starts
    ]

    def launch(frame: Frame) -> None:
        if has_math:
            alpha, beta, gain = frame.alpha, frame.beta, frame.gain
            _set_scalars(words, 8 * design.SCALARS, alpha.real, alpha.imag, beta.real, beta.imag, gain.real, gain.imag)
        for place in places:
            for slot, buffer, offset in place:
                words[slot] = frame.addresses[buffer] + offset
            call.launch(frame.streams[queue])

    return launch
