"""The guard's sums, the residues and the reconstruction of emulated products, in NumPy. The GPU gives the same bits."""

from collections.abc import Callable, Sequence

import numpy as np

from distgemm.backends.host import Array, array_maker, block_indices, components
from distgemm.backends.protocols import Frame, Launch
from distgemm.emulation.error_bound import (
    FIRST_SUMS,
    LOG_SHIFT,
    LOWEST_BIT_BIAS,
    MAXIMA,
    SECOND_SUMS,
    RowShifts,
    row_scales,
    row_shifts,
)
from distgemm.emulation.moduli import HALF_BITS, LIMB_BITS, NONFINITE_MARK, CrtBasis, Exactness, Part, Pass
from distgemm.emulation.operations import CrtReconstruct, Emulating, Encode, Rounding, RowScales, RowStats
from distgemm.problem.refs import Ref

_LIMB_MASK = (1 << LIMB_BITS) - 1
_WINDOW_BITS = 62  # enough beyond a float64's 53 to round once


def bind(operation: Emulating, workspace: int) -> Launch:
    """Temporaries stay within `workspace` bytes. Overflow and NaN are results, not warnings."""
    return np.errstate(all="ignore")(_launch_for(operation, workspace))


def _launch_for(operation: Emulating, workspace: int) -> Launch:
    if isinstance(operation, RowStats):
        return _row_stats(operation, workspace // 128)
    if isinstance(operation, RowScales):
        return _row_scales(operation, max(1, workspace // 128))
    if isinstance(operation, Encode):
        return _encode(operation, workspace // (96 + 24 * operation.basis.channels))
    channels = operation.pass_.basis.channels if operation.pass_ else 0
    return _reconstruct(operation, workspace // (160 + 24 * channels + 32 * operation.exactness.planes))


def _arrays(*refs: Ref) -> Callable[[Frame], list[Array]]:
    makers = [(array_maker(ref.view, ref.type), ref.buffer) for ref in refs]
    return lambda frame: [make(frame.addresses[buffer]) for make, buffer in makers]


def _widened(values: Array) -> list[Array]:
    if values.itemsize == 1:
        values = values.astype(np.float32)
    return [part.astype(np.float64, order="C") for part in components(values)]


def _row_stats(stats: RowStats, block: int) -> Launch:
    arrays, order = _arrays(stats.source, stats.table), stats.source.view.order

    def launch(frame: Frame) -> None:
        source, table = arrays(frame)
        for index in block_indices(source.shape, block, order):
            lines, parts = (slice(None), *index[:-1]), [np.abs(part) for part in _widened(source[index])]
            nonfinite = sum((~np.isfinite(part)).sum(axis=-1) for part in parts)
            parts = [np.where(np.isfinite(part), part, 0) for part in parts] if np.any(nonfinite) else parts
            sums = table[lines]
            if stats.is_second:
                sums[SECOND_SUMS] += _second_round(parts, row_shifts(sums[..., None]))
            else:
                first = np.array([*_first_round(parts), nonfinite])
                np.maximum(sums[MAXIMA], first[MAXIMA], out=sums[MAXIMA])
                sums[FIRST_SUMS] += first[FIRST_SUMS]

    return launch


def _first_round(parts: list[Array]) -> list[Array]:
    def fineness(part: Array) -> Array:
        fraction, exponent = np.frexp(part)
        digits = (fraction * 2.0**53).astype(np.int64)
        lowest_bit = np.frexp((digits & -digits).astype(np.float64))[1] + exponent - 54
        found: Array = np.where(digits, LOWEST_BIT_BIAS - lowest_bit, 0).max(axis=-1)
        return found

    bits = np.maximum(parts[0], parts[-1]).view(np.int64)
    finest = np.maximum.reduce([fineness(part) for part in parts])
    return [bits.max(axis=-1), finest, (bits >> LOG_SHIFT).sum(axis=-1), np.count_nonzero(bits, axis=-1)]


def _second_round(parts: list[Array], shifts: RowShifts) -> Array:
    peak_shift, typical, typical_shift = shifts
    bounds = (np.ldexp(part, peak_shift).astype(np.int64) + (part > 0) for part in parts)
    clipped = np.minimum(np.maximum(parts[0], parts[-1]), typical)
    squares = sum((bound * bound).sum(axis=-1) for bound in bounds)
    return np.array([squares, np.ldexp(clipped, typical_shift).astype(np.int64).sum(axis=-1)])


def _row_scales(operation: RowScales, block: int) -> Launch:
    arrays = _arrays(operation.table, operation.norms, operation.ranges)

    def launch(frame: Frame) -> None:
        table, norms, ranges = arrays(frame)
        for first in range(0, len(norms), block):
            norms[first : first + block], found = row_scales(table[:, first : first + block], operation.k)
            np.maximum(ranges, found, out=ranges)

    return launch


def _part_of(values: Array, norms: Array, width: int, part: int) -> Array:
    if part in (Part.SIGN, Part.INFINITE_SIGN):
        return np.where(np.isinf(values) if part == Part.INFINITE_SIGN else ~np.isnan(values), np.sign(values), 0)
    is_finite = norms < NONFINITE_MARK
    integers = np.rint(np.ldexp(values, np.where(is_finite, width - norms, 0).astype(np.int32)))
    integers = integers if is_finite.all() else np.where(is_finite, integers, 0)
    if part == Part.WHOLE:
        return integers
    leading = np.trunc(integers * 2.0 ** (-LIMB_BITS * part))
    digit: Array = leading - np.trunc(leading * 2.0**-LIMB_BITS) * 2.0**LIMB_BITS
    return digit


def _reduced(values: Array, basis: CrtBasis) -> Array:
    """Each channel modulo its modulus, nearest to 0. The values are whole, and below 2⁴⁹."""
    moduli = np.array(basis.channel_moduli, np.float64)[:, None]
    multiples = values * (1 / moduli)
    np.rint(multiples, out=multiples)
    multiples *= moduli
    residues: Array = np.subtract(values, multiples, out=multiples)
    return residues


def _encode(encode: Encode, block: int) -> Launch:
    arrays, basis, k = _arrays(encode.source, encode.norms, encode.dest), encode.basis, encode.source.view.shape[-1]
    factors: Array = np.array(basis.factors[encode.source.conjugated], np.float64)

    def launch(frame: Frame) -> None:
        source, norms, dest = arrays(frame)
        dest[..., k:] = 0
        for index in block_indices(source.shape, block):
            halves: list[Array] = []
            for values in _widened(source[index]):
                integers = _part_of(values, norms[index][..., :1], encode.width, encode.part).ravel()
                high = np.rint(integers * 2.0**-HALF_BITS)
                halves += integers - high * 2.0**HALF_BITS, high
            into = dest[(slice(None), *index)]
            residues = _reduced(np.einsum("ij,jk->ik", factors[:, : len(halves)], np.array(halves)), basis)
            # 128 is a residue of 256, and has to wrap on its way to int8.
            into[...] = (residues if into.dtype.kind == "f" else residues.astype(np.int32)).reshape(into.shape)

    return launch


def _reconstruct(reconstruction: CrtReconstruct, block: int) -> Launch:
    exactness, pass_, result = reconstruction.exactness, reconstruction.pass_, reconstruction.result
    arrays = [_arrays(*refs) for refs in (reconstruction.addends, result, filter(None, [reconstruction.channels]))]
    count = 1 + reconstruction.written[0].type.is_complex
    weights = np.array(pass_.basis.weights if pass_ else [], np.float64)
    order = reconstruction.written[0].view.order

    def launch(frame: Frame) -> None:
        addends, results, channels = (make(frame) for make in arrays)
        for index in block_indices(results[0].shape, block, order):
            shape = results[0][index].shape
            if pass_:
                sums = channels[0][(slice(None), *index)].astype(np.float64, order="C")
                residues = _reduced(sums.reshape(len(sums), -1), pass_.basis)
            for part in range(count):
                planes = [components(plane[index])[part].astype(np.int64) for plane in addends]
                planes = planes or [np.zeros(shape, np.int64) for _ in range(exactness.planes)]
                limbs, infinities = planes[: exactness.limbs], planes[exactness.limbs :]
                if pass_:
                    pairs = residues[::2] + (1 - 2 * part) * residues[1::2] if count == 2 else residues
                    found = _remainder(pairs, weights[part], pass_.basis).reshape(-1, *shape)
                    _add(infinities if pass_.counts_infinities else limbs, found, pass_)
                if isinstance(result, Rounding):
                    into = components(results[0][index])[part]
                    into[...] = _rounded(limbs, infinities, [each[index] for each in results[1:]], exactness, into)
                else:
                    for plane, values in zip(results, (*_packed(limbs, exactness.limbs), *infinities)):
                        components(plane[index])[part][...] = values

    return launch


def _remainder(residues: Array, weights: Array, basis: CrtBasis) -> Array:
    """The limbs of the integer nearest to 0 that has these residues. Every step but the estimate is exact."""
    limbs = np.einsum("jl,jk->lk", weights, residues)
    multiples = np.rint(np.einsum("l,lk->k", basis.shares, limbs))
    found: Array = limbs - np.array(basis.in_limbs(basis.modulus), np.float64)[:, None] * multiples
    return found.astype(np.int64)


def _add(limbs: list[Array], found: Array, pass_: Pass) -> None:
    first = 0 if pass_.counts_infinities else pass_.plane
    limbs += [np.zeros_like(found[0]) for _ in range(first + len(found) - len(limbs))]
    for place, values in enumerate(found, first):
        limbs[place] += values


def _carried(limbs: Sequence[Array]) -> list[Array]:
    """The same number, with every limb but the top one from 0 up to 2^LIMB_BITS."""
    result = [limbs[0]]
    for limb in limbs[1:]:
        result[-1:] = result[-1] & _LIMB_MASK, limb + (result[-1] >> LIMB_BITS)
    return result


def _packed(limbs: Sequence[Array], count: int) -> list[Array]:
    """The same number in `count` limbs."""
    result = _carried(limbs)
    while len(result) > count:
        result[-2:] = [result[-2] + (result[-1] << LIMB_BITS)]
    return result


def _rounded(
    limbs: list[Array], infinities: list[Array], norms: list[Array], exactness: Exactness, like: Array
) -> Array:
    """The leading bits, with a last one that tells whether any of the rest is set, round as the whole number does."""
    signs = np.where(_carried(limbs)[-1] < 0, -1, 1)
    *rest, window = _carried([signs * limb for limb in limbs])
    lost, exponent = np.zeros_like(window), (norms[0] + norms[1] - 2 * exactness.width).clip(max=4096).astype(np.int64)
    for limb in reversed(rest):
        dropped = (
            (np.frexp(window.astype(np.float64))[1] + LIMB_BITS - _WINDOW_BITS).clip(0, LIMB_BITS).astype(np.int64)
        )
        window = window << LIMB_BITS - dropped | limb >> dropped
        lost |= limb & (1 << dropped) - 1
        exponent += dropped
    significand = (signs * (window | (lost != 0))).astype(like.dtype)
    values: Array = np.ldexp(significand.astype(np.float64), exponent.astype(np.int32))
    if not infinities:
        return values
    terms = sum(np.maximum(each - NONFINITE_MARK, 0) for each in norms)
    return np.where(terms, np.where(abs(infinities[0]) == terms, np.copysign(np.inf, infinities[0]), np.nan), values)
