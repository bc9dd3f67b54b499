"""The source, arguments and grid of the kernel for each operation of an emulated product. Nothing here needs a GPU."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.blas import transposed
from distgemm.backends.cuda.jit.sources import Source, specialised
from distgemm.backends.rules import VECTOR_BYTES
from distgemm.emulation import error_bound as guard
from distgemm.emulation import moduli as exact
from distgemm.emulation.moduli import HALF_BITS, CrtBasis, Part
from distgemm.emulation.operations import CrtReconstruct, Emulating, Encode, Rounding, RowScales, RowStats
from distgemm.layout.view import View, merge_axes
from distgemm.problem.elements import COMPLEX64, FLOAT64, ElementType, narrowest_holding
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

_THREADS, _WARP = 256, 32
_STATS_RUN = 128  # values for each thread's atomic sums
_SCALES_RUN = 4  # lines for each thread's atomic maxima
_ENCODED_RUN = 8  # residues in a word
_ENCODING_LANES = 16  # that many words fill a cache line
_RECONSTRUCTED_RUN = 8  # entries that share a thread's index arithmetic
_HEAD_WORDS, _ARRAY_WORDS = 7, 5
_CONSTANTS = {
    **{name: getattr(exact, name) for name in ("LIMB_BITS", "HALF_BITS", "NONFINITE_MARK")},
    **{name: getattr(guard, name) for name in ("KEPT_BITS", "LOG_SHIFT", "LOWEST_BIT_BIAS", "WIDEST_GAP")},
    **{member.name: member.value for member in (*Part, *guard.Field)},
}


class Design(NamedTuple):
    source: Source
    words: NDArray[np.int64]  # the kernel's parameter, without addresses
    blocks: int
    launches: list[list[tuple[int, str, int]]]  # for each launch and array: its word, buffer and byte offset


class _Array(NamedTuple):
    ref: Ref  # with the batch axes, an outer and an inner one
    channel: int = 0  # a stride


def design(operation: Emulating) -> Design:
    match operation:
        case RowStats():
            return _row_stats(operation)
        case RowScales():
            return _row_scales(operation)
        case Encode():
            return _encode(operation)
        case CrtReconstruct():
            return _reconstruct(operation)


def _stacked(ref: Ref, adds_axis: bool = False) -> _Array:
    """A ref whose first axis is a channel or a field."""
    offset, (_, *shape), (channel, *strides) = ref.view
    return _Array(ref.seen_as(View(offset, (*shape, *[1] * adds_axis), (*strides, *[0] * adds_axis))), channel)


def _runs_along_k(source: Ref) -> bool:
    lines, k = range(len(source.view.shape))[-2:]
    return source.view.shape[lines] == 1 or source.view.order.index(k) > source.view.order.index(lines)


def _row_stats(stats: RowStats) -> Design:
    source, k = stats.source, stats.source.view.shape[-1]
    arrays = [_Array(source), _stacked(stats.table, adds_axis=True)]
    lanes = min(_WARP, k) if _runs_along_k(source) else 1
    constants = {"KERNEL": stats.is_second, "RUN": _STATS_RUN, "IS_NARROW": COMPLEX64.holds(source.type)}
    return _design("guard", arrays, source.type, constants, {}, lanes, ceil_div(k, lanes * _STATS_RUN))


def _row_scales(scales: RowScales) -> Design:
    shape = scales.norms.view.size, scales.k
    norms, ranges = (
        _Array(ref.seen_as(View(ref.view.offset, shape, (step, 0))))
        for ref, step in ((scales.norms, 1), (scales.ranges, 0))
    )
    arrays = norms, _stacked(scales.table, adds_axis=True), ranges
    found = _design("guard", arrays, FLOAT64, {"KERNEL": 2, "IS_NARROW": False}, {}, 1, 1)
    return found._replace(blocks=ceil_div(found.blocks, _SCALES_RUN))


def _encode(encode: Encode) -> Design:
    source, basis, words = encode.source, encode.basis, encode.dest.view.shape[-1] // _ENCODED_RUN
    constants = {
        "KERNEL": 0,
        "RUN": _ENCODED_RUN,
        "LINE": VECTOR_BYTES,
        "CHANNELS": basis.channels,
        "PART": min(encode.part, 0),
        "HAS_HIGH": encode.part >= 0 or (encode.part == Part.WHOLE and encode.width > HALF_BITS),
    }
    tables = {"MODULI": basis.channel_moduli, "FACTORS": basis.factors[source.conjugated]}
    lanes = words if _runs_along_k(source) else min(words, _ENCODING_LANES)
    arrays = [_Array(source), _Array(encode.norms), _stacked(encode.dest)]
    return _design(
        "residues", arrays, source.type, constants, tables, lanes, ceil_div(words, lanes), encode.width, encode.part
    )


def _reconstruct(reconstruction: CrtReconstruct) -> Design:
    exactness, pass_ = reconstruction.exactness, reconstruction.pass_
    arrays = [
        *map(_stacked, filter(None, [reconstruction.channels])),
        *map(_Array, (*reconstruction.addends, *reconstruction.result)),
    ]
    if not _runs_along_k(arrays[0].ref):
        arrays = [each._replace(ref=each.ref.seen_as(transposed(each.ref.view))) for each in arrays]
    shifts = pass_ is not None and pass_.a >= 0
    basis_limbs = pass_.basis.limbs if pass_ else 0
    constants = {
        "KERNEL": 1,
        "RUN": _RECONSTRUCTED_RUN,
        "CHANNELS": pass_.basis.channels if pass_ else 0,
        "ARE_REDUCED": reconstruction.channels is not None and reconstruction.channels.type.size == 1,
        "LIMBS": exactness.limbs,
        "CODE_LIMBS": basis_limbs,
        "ALL_LIMBS": exactness.limbs + basis_limbs if shifts else max(exactness.limbs, basis_limbs),
        "SHIFTS": shifts,
        "HAS_NONFINITE": exactness.has_nonfinite,
        "COUNTS_INFINITIES": pass_ is not None and pass_.counts_infinities,
        "ADDS": bool(reconstruction.addends),
        "ROUNDS": isinstance(reconstruction.result, Rounding),
    }
    tables, shift = (_crt_tables(pass_.basis), pass_.plane) if pass_ else ({}, 0)
    inner = arrays[0].ref.view.shape[-1]
    lanes = min(inner, _THREADS, ceil_div(inner, _WARP * _RECONSTRUCTED_RUN) * _WARP)
    rounds = ceil_div(inner, lanes * _RECONSTRUCTED_RUN)
    return _design(
        "residues", arrays, reconstruction.written[0].type, constants, tables, lanes, rounds, exactness.width, shift
    )


def _crt_tables(basis: CrtBasis) -> dict[str, Any]:
    return {
        "MODULI": basis.channel_moduli,
        "WEIGHTS": basis.weights,
        "SHARES": basis.shares,
        "MODULUS": basis.in_limbs(basis.modulus),
    }


def _design(
    name: str,
    arrays: Sequence[_Array],
    value: ElementType,
    constants: Mapping[str, int],
    tables: Mapping[str, Any],
    lanes: int,
    rounds: int,
    width: int = 0,
    shift: int = 0,
) -> Design:
    """The kernel walks the longest batch axis, and the host walks any others."""
    views = [each.ref.view for each in arrays]
    batches = merge_axes([View(view.offset, view.shape[:-2], view.strides[:-2]) for view in views])
    axis = batches[0].shape.index(max(batches[0].shape))
    others = [other for other in range(len(batches[0].shape)) if other != axis]
    outer, inner = views[0].shape[-2:]
    items = prod((batches[0].shape[axis], outer, lanes, rounds))
    words = [outer, inner, lanes, rounds, items, width, shift]
    for each, batch in zip(arrays, batches):
        words += 0, batch.strides[axis], *each.ref.view.strides[-2:], each.channel
    launches = [
        [
            (_HEAD_WORDS + _ARRAY_WORDS * number, each.ref.buffer, offset * each.ref.type.size)
            for number, (each, offset) in enumerate(zip(arrays, offsets))
        ]
        for offsets in zip(*(batch.permute(others).offsets() for batch in batches))
    ]
    types = {"Value": value, "Plane": narrowest_holding(value, FLOAT64)}
    files = ["emulation/kernels/lines.cuh", f"emulation/kernels/{name}.cu"]
    text = specialised(files, types, {**_CONSTANTS, **constants, "ARRAYS": len(arrays)}, tables)
    source = Source(text, name, _THREADS, is_strict=True)
    return Design(source, np.array(words, np.int64), min(ceil_div(items, _THREADS), 2**30), launches)
