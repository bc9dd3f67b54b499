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
from distgemm.ir.operations import Ref
from distgemm.layout.view import View, merge_axes
from distgemm.problem.elements import COMPLEX64, FLOAT64, ElementType, narrowest_holding
from distgemm.quantities import ceil_div

_THREADS, _WARP = 256, 32
_TALLIED_RUN = 128  # values for each thread's atomic sums
_JUDGED_RUN = 4  # lines for each thread's atomic maxima
_ENCODED_RUN = 8  # residues in a word
_ENCODING_LANES = 16  # that many words fill a cache line
_REBUILT_RUN = 8  # entries that share a thread's index arithmetic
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
            return _tally(operation)
        case RowScales():
            return _judge(operation)
        case Encode():
            return _encode(operation)
        case CrtReconstruct():
            return _rebuild(operation)


def _stacked(ref: Ref, adds_axis: bool = False) -> _Array:
    """A ref whose first axis is a channel or a field."""
    offset, (_, *shape), (channel, *strides) = ref.view
    return _Array(ref.seen_as(View(offset, (*shape, *[1] * adds_axis), (*strides, *[0] * adds_axis))), channel)


def _runs_along_k(source: Ref) -> bool:
    lines, k = range(len(source.view.shape))[-2:]
    return source.view.shape[lines] == 1 or source.view.order.index(k) > source.view.order.index(lines)


def _tally(tally: RowStats) -> Design:
    source, k = tally.source, tally.source.view.shape[-1]
    arrays = [_Array(source), _stacked(tally.table, adds_axis=True)]
    lanes = min(_WARP, k) if _runs_along_k(source) else 1
    constants = {"KERNEL": tally.is_second, "RUN": _TALLIED_RUN, "IS_NARROW": COMPLEX64.holds(source.type)}
    return _design("guard", arrays, source.type, constants, {}, lanes, ceil_div(k, lanes * _TALLIED_RUN))


def _judge(judge: RowScales) -> Design:
    shape = judge.norms.view.size, judge.k
    norms, spread = (
        _Array(ref.seen_as(View(ref.view.offset, shape, (step, 0))))
        for ref, step in ((judge.norms, 1), (judge.spread, 0))
    )
    arrays = norms, _stacked(judge.table, adds_axis=True), spread
    found = _design("guard", arrays, FLOAT64, {"KERNEL": 2, "IS_NARROW": False}, {}, 1, 1)
    return found._replace(blocks=ceil_div(found.blocks, _JUDGED_RUN))


def _encode(encode: Encode) -> Design:
    source, code, words = encode.source, encode.code, encode.dest.view.shape[-1] // _ENCODED_RUN
    constants = {
        "KERNEL": 0,
        "RUN": _ENCODED_RUN,
        "LINE": VECTOR_BYTES,
        "CHANNELS": code.channels,
        "PART": min(encode.part, 0),
        "HAS_HIGH": encode.part >= 0 or (encode.part == Part.WHOLE and encode.width > HALF_BITS),
    }
    tables = {"MODULI": code.channel_moduli, "FACTORS": code.factors[source.conjugated]}
    lanes = words if _runs_along_k(source) else min(words, _ENCODING_LANES)
    arrays = [_Array(source), _Array(encode.norms), _stacked(encode.dest)]
    return _design(
        "residues", arrays, source.type, constants, tables, lanes, ceil_div(words, lanes), encode.width, encode.part
    )


def _rebuild(rebuild: CrtReconstruct) -> Design:
    exactness, pass_ = rebuild.exactness, rebuild.pass_
    arrays = [*map(_stacked, filter(None, [rebuild.channels])), *map(_Array, (*rebuild.addends, *rebuild.result))]
    if not _runs_along_k(arrays[0].ref):
        arrays = [each._replace(ref=each.ref.seen_as(transposed(each.ref.view))) for each in arrays]
    shifts = pass_ is not None and pass_.a >= 0
    code_limbs = pass_.code.limbs if pass_ else 0
    constants = {
        "KERNEL": 1,
        "RUN": _REBUILT_RUN,
        "CHANNELS": pass_.code.channels if pass_ else 0,
        "LIMBS": exactness.limbs,
        "CODE_LIMBS": code_limbs,
        "ALL_LIMBS": exactness.limbs + code_limbs if shifts else max(exactness.limbs, code_limbs),
        "SHIFTS": shifts,
        "HAS_NONFINITE": exactness.has_nonfinite,
        "COUNTS_INFINITIES": pass_ is not None and pass_.counts_infinities,
        "ADDS": bool(rebuild.addends),
        "ROUNDS": isinstance(rebuild.result, Rounding),
    }
    tables, shift = (_rebuilding_tables(pass_.code), pass_.plane) if pass_ else ({}, 0)
    inner = arrays[0].ref.view.shape[-1]
    lanes = min(inner, _THREADS, ceil_div(inner, _WARP * _REBUILT_RUN) * _WARP)
    rounds = ceil_div(inner, lanes * _REBUILT_RUN)
    return _design(
        "residues", arrays, rebuild.written[0].type, constants, tables, lanes, rounds, exactness.width, shift
    )


def _rebuilding_tables(code: CrtBasis) -> dict[str, Any]:
    return {
        "MODULI": code.channel_moduli,
        "WEIGHTS": code.weights,
        "SHARES": code.shares,
        "MODULUS": code.in_limbs(code.modulus),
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
