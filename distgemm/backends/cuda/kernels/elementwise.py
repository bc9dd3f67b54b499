"""Copies and epilogs on the device, as launches of elementwise.cu."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.driver import KernelCall, PinnedMemory, compiled
from distgemm.backends.cuda.jit.sources import ELEMENTWISE_THREADS, OPERAND_TYPES, Elementwise, Walk, elementwise_source
from distgemm.backends.host import Array
from distgemm.backends.protocols import Frame, Launch
from distgemm.ir.operations import EPILOG_OPERANDS, ApplyEpilog, Copy, Queue, Ref
from distgemm.layout.indices import Region, lengths, whole
from distgemm.layout.strided_copies import strided_pieces
from distgemm.layout.view import View, merge_axes
from distgemm.problem.elements import ElementType, opaque_type
from distgemm.problem.precision import Precision, epilog_arithmetic, is_strict, wraps_sums
from distgemm.quantities import ceil_div

_AXES, _THREADS, _OPERANDS = 6, ELEMENTWISE_THREADS, len(OPERAND_TYPES)
_SMALLEST_TILED_EXTENT = 16
_ARGUMENTS = np.dtype(
    [
        ("address", np.int64, _OPERANDS),
        ("stride", np.int64, (_OPERANDS, _AXES)),
        ("extent", np.int64, _AXES),
        *((name, np.int64) for name in ("axes", "conjugated", "per_row", "items", "parts", "part_stride")),
        ("scalar", np.complex128, 3),
    ]
)
Refs = Sequence[Ref | None]  # as in OPERAND_TYPES


def in_turn(launches: Sequence[Launch]) -> Launch:
    def launch(frame: Frame) -> None:
        for each in launches:
            each(frame)

    return launches[0] if len(launches) == 1 else launch


def _bits(size: int) -> ElementType:
    return opaque_type(np.dtype(f"u{size}" if size < 16 else "c16"))


class Gather:
    """Copies a few elements from listed offsets on the device into pinned host memory."""

    _MOST_ELEMENTS = 4096

    def __init__(self, card: Card) -> None:
        most = self._MOST_ELEMENTS
        self._device, self._memory = card.device, PinnedMemory((8 + 8 + 16) * most)
        self._tables = (
            self._memory.array()[: 16 * most].view(np.int64).reshape(2, most)
        )  # of the destination and source
        self._tables[0] = np.arange(most)
        self._values = self._memory.array()[16 * most :]
        self._arguments: Any = np.zeros((), _ARGUMENTS)
        self._arguments["stride"][:2, 0] = [table.ctypes.data for table in self._tables]
        self._arguments["address"][0], self._arguments["axes"] = self._values.ctypes.data, 1
        self._calls: dict[int, KernelCall] = {}  # by the element's size

    def launch(self, type_: ElementType, address: int, offsets: Array, stream: int) -> Array:
        """The array that holds the elements once the stream is done, until the next launch."""
        if type_.size not in self._calls:
            types = (_bits(type_.size),) * 2 + (None,) * (_OPERANDS - 2)
            source, blocks = elementwise_source(Elementwise(Walk.TABLES, types)), self._MOST_ELEMENTS // _THREADS
            self._calls[type_.size] = KernelCall(compiled(source, self._device), self._arguments, blocks, source)
        self._tables[1, : len(offsets)] = offsets
        self._arguments["address"][1], self._arguments["items"] = address, len(offsets)
        self._calls[type_.size].launch(stream)
        return self._values[: len(offsets) * type_.size].view(type_.dtype)


def bind_copy(copy: Copy, queue: Queue, card: Card) -> Launch:
    source, dest = copy.source, copy.dest
    if source.type is dest.type and (source.conjugated == dest.conjugated or not source.type.is_complex):
        # One kernel serves all types of a size.
        bits = _bits(source.type.size)
        source, dest = source._replace(type=bits), dest._replace(type=bits)
    kernel = Elementwise(Walk.ROWS, (dest.type, source.type, *[None] * (_OPERANDS - 2)))
    pieces = strided_pieces(source.view, copy.source_indices, dest.view, copy.dest_indices)
    if pieces is None:
        gather_indices = copy.dest_indices or whole(dest.view.shape), copy.source_indices or whole(source.view.shape)
        return _bind_tables(kernel._replace(walk=Walk.TABLES), (dest, source), gather_indices, queue, card)
    return in_turn([_bind(kernel, (dest.seen_as(t), source.seen_as(s)), queue, card) for s, t in pieces])


def bind_epilog(finish: ApplyEpilog, precision: Precision | None, queue: Queue, card: Card) -> Launch:
    sums, epilog, math = finish.sums, finish.epilog, epilog_arithmetic(finish, precision)
    if math is None and sums:
        return bind_copy(Copy(sums, finish.dest), queue, card)
    refs = [finish.dest, sums, *(getattr(epilog, name) for name in EPILOG_OPERANDS)]
    flags = wraps_sums(finish, precision), finish.accumulate, epilog.scaled, epilog.gained, epilog.activation
    kernel = Elementwise(Walk.ROWS, tuple(ref and ref.type for ref in refs), math, *flags, finish.parts > 1)
    kernel = kernel._replace(is_strict=is_strict(finish, precision))
    return _bind(kernel, refs, queue, card, (finish.parts, finish.part_stride))


def _bind(kernel: Elementwise, refs: Refs, queue: Queue, card: Card, parts: tuple[int, int] = (1, 0)) -> Launch:
    used = {slot: ref for slot, ref in enumerate(refs) if ref}
    views = merge_axes([ref.view for ref in used.values()])
    axes = list(reversed(range(len(views[0].shape))))
    if kernel.math is None and len(views) == 2:
        source_fastest = min(axes, key=lambda axis: abs(views[1].strides[axis]) or 2**63)
        if (
            source_fastest != axes[0]
            and min(views[0].shape[i] for i in (axes[0], source_fastest)) >= _SMALLEST_TILED_EXTENT
        ):
            axes.insert(1, axes.pop(axes.index(source_fastest)))
            kernel = kernel._replace(walk=Walk.TILES)

    arguments = np.zeros((), _ARGUMENTS)
    shape = views[0].permute(axes[:_AXES]).shape
    for slot, view in zip(used, views):
        arguments["stride"][slot, : len(shape)] = view.permute(axes[:_AXES]).strides
    if kernel.walk is Walk.TILES:
        tile = 32 if used[0].type.size > 4 else 64
        per_row = ceil_div(shape[0], tile)
        blocks = items = per_row * ceil_div(shape[1], tile) * prod(shape[2:])
    else:
        lanes = 16 // max(type_.size for type_ in kernel.types[:2] if type_)
        per_row = (shape[0] + 2 * lanes - 2) // lanes  # a misaligned row starts with a partial vector
        items = per_row * prod(shape[1:])
        blocks = ceil_div(items, _THREADS)
    arguments["per_row"], (arguments["parts"], arguments["part_stride"]) = per_row, parts
    starts = list(zip(*(view.permute(axes[_AXES:]).offsets() for view in views)))
    return _launcher(kernel, arguments, shape, items, blocks, used, starts, queue, card)


def _bind_tables(
    kernel: Elementwise, refs: tuple[Ref, Ref], gather_indices: tuple[Region, Region], queue: Queue, card: Card
) -> Launch:
    """The tables lie in pinned host memory, so that they take nothing from the device's memory limit."""
    extents = lengths(gather_indices[0])
    fastest_first = refs[0].view.order[::-1]
    axes = sorted(fastest_first, key=lambda axis: extents[axis] == 1)
    tables = PinnedMemory(2 * 8 * sum(extents))
    words, arguments, filled = tables.array().view(np.int64), np.zeros((), _ARGUMENTS), 0
    starts = []
    for slot, (ref, region) in enumerate(zip(refs, gather_indices)):
        offsets = [region[axis].members() * ref.view.strides[axis] for axis in axes]
        for number, table in enumerate(offsets[:_AXES]):
            arguments["stride"][slot, number] = tables.address + 8 * filled
            words[filled : filled + len(table)] = table
            filled += len(table)
        starts.append(sum(np.ix_(*offsets[_AXES:]), np.array(ref.view.offset)).ravel().tolist())
    shape = View(0, extents, extents).permute(axes[:_AXES]).shape
    items = prod(shape)
    run = _launcher(
        kernel,
        arguments,
        shape,
        items,
        ceil_div(items, _THREADS),
        dict(enumerate(refs)),
        list(zip(*starts)),
        queue,
        card,
    )
    return lambda frame, keep=tables: run(frame)  # type: ignore[misc]


def _launcher(
    kernel: Elementwise,
    arguments: Any,
    shape: tuple[int, ...],
    items: int,
    blocks: int,
    used: dict[int, Ref],
    starts: list[tuple[int, ...]],
    queue: Queue,
    card: Card,
) -> Launch:
    """`starts` has the operands' offsets for each index of the axes beyond those that the kernel walks."""
    arguments["extent"][: len(shape)] = shape
    arguments["axes"], arguments["items"] = len(shape), items
    arguments["conjugated"] = sum(ref.conjugated << slot for slot, ref in used.items())
    source = elementwise_source(kernel)
    call = KernelCall(compiled(source, card.device), arguments, min(blocks, 2**30), source)
    addresses, scalars, has_math = arguments["address"], arguments["scalar"], kernel.math is not None
    places = [
        [(slot, ref.buffer, offset * ref.type.size) for (slot, ref), offset in zip(used.items(), offsets)]
        for offsets in starts
    ]

    def launch(frame: Frame) -> None:
        if has_math:
            scalars[:] = frame.alpha, frame.beta, frame.gain
        for place in places:
            for slot, buffer, offset in place:
                addresses[slot] = frame.addresses[buffer] + offset
            call.launch(frame.streams[queue])

    return launch
