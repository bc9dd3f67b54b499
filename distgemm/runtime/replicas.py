"""The check that ranks hold the same data in a `Replicated` input, on a sample of its elements."""

from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.protocols import Engine, Frame
from distgemm.comm.team import Team
from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape
from distgemm.problem.elements import NARROWEST_FIRST
from distgemm.problem.operands import name_ranks
from distgemm.problem.refs import Ref

SAMPLE_ELEMENTS = 4096
_SWEEP = 1536  # elements in each of the two sweeps; the rest lie in the band
_BAND = 2  # diagonals on each side of the main one
_PHASE = "the check of replicated inputs"
_Offsets = NDArray[np.int64]


class Sample(NamedTuple):
    """The elements to compare, where not all of a ref counts."""

    ref: Ref
    offsets: _Offsets


Replica = tuple[str, Ref | Sample | None]  # a replicated input's role, and this rank's copy


@cache
def _fractions() -> NDArray[np.float64]:
    """The sample's batch, row and column in a unit cube. The legacy generator gives all NumPy versions the same.

    Each sweep hits all of up to 1,536 rows. The first also hits as many wrapped diagonals, and the second columns.
    """
    random, band = np.random.RandomState(0), SAMPLE_ELEMENTS - 2 * _SWEEP

    def even(count: int) -> NDArray[np.float64]:
        return (np.arange(count) + 0.5) / count

    rows = [even(_SWEEP), random.permutation(even(_SWEEP)), even(band)]
    columns = [random.permutation(even(_SWEEP)), even(_SWEEP), random.permutation(even(band))]
    return np.array([random.permutation(even(SAMPLE_ELEMENTS)), np.concatenate(rows), np.concatenate(columns)])


@lru_cache(maxsize=64)
def sample_offsets(shape: Shape, strides: Shape) -> _Offsets:
    """The offsets of the sampled elements. Which those are depends on the shape alone."""
    if prod(shape) <= SAMPLE_ELEMENTS:
        return np.asarray(sum(np.ix_(*(np.arange(n) * stride for n, stride in zip(shape, strides))))).ravel()
    *batch, height, width = 1, 1, *shape
    *batch_strides, row_stride, column_stride = 0, 0, *strides
    matrices, rows, columns = (_fractions() * [[prod(batch)], [height], [width]]).astype(np.int64)
    columns[:_SWEEP] += rows[:_SWEEP]
    columns[2 * _SWEEP :] = rows[2 * _SWEEP :] + (_fractions()[2, 2 * _SWEEP :] * (2 * _BAND + 1)).astype(int) - _BAND
    offsets: _Offsets = rows * row_stride + columns % width * column_stride
    if prod(batch) > 1:
        offsets += sum(index * stride for index, stride in zip(np.unravel_index(matrices, batch), batch_strides))
    return offsets


@cache
def _weights() -> NDArray[np.uint64]:
    return np.random.RandomState(1).randint(0, 2**63, 4 * SAMPLE_ELEMENTS, np.uint64) * np.uint64(2) + np.uint64(1)


def _checksum(sample: NDArray[Any]) -> int:
    words = sample.view(f"u{min(sample.itemsize, 4)}")
    return int(np.dot(words, _weights()[: len(words)]))


def check_replicas(replicas: list[Replica], frame: Frame, engine: Engine, team: Team, is_exact: bool) -> None:
    """Unless `is_exact`, differences of rounding size pass."""

    def sample_of(copy: Ref | Sample | None) -> NDArray[Any]:
        if copy is None:
            return np.empty(0)
        ref, offsets = copy if isinstance(copy, Sample) else (copy, sample_offsets(*copy.view[1:]))
        values = engine.gather(ref, offsets, frame)
        return values.conj() if ref.conjugated else values

    samples = [sample_of(ref) for _, ref in replicas]
    if team.all_same([*map(_checksum, samples)], _PHASE):
        return
    first_ranks = team.allgather_checked(lambda: samples if team.rank == 0 else [], _PHASE)[0]
    types = [copy and (copy.ref if isinstance(copy, Sample) else copy).type for _, copy in replicas]
    tolerances = [each.roundoff**0.75 if each and each in NARROWEST_FIRST and not is_exact else 0 for each in types]
    verdicts = team.allgather_checked(lambda: [*map(_is_close, samples, first_ranks, tolerances)], _PHASE)
    for (name, _), are_close in zip(replicas, zip(*verdicts)):
        if odd := [rank for rank, is_close in enumerate(are_close) if not is_close]:
            remedy = "it must be whole and equal on every rank"
            if name in ("a", "b", "c"):
                remedy = (
                    f"if each rank holds a part, name its layout, such as {name}_layout=Sharded(0) or Root(), or "
                    "make it an Array"
                )
            raise ArgumentError(
                f"{name} is Replicated, but its data on {name_ranks(odd)} differs from that on rank 0; {remedy}; "
                "for a separate product on each rank, pass comm=MPI.COMM_SELF"
            )


def _is_close(mine: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> bool:
    """`tolerance` is relative to the largest finite magnitude."""
    if not tolerance:
        return mine.tobytes() == theirs.tobytes()
    mine, theirs = mine.astype(complex), theirs.astype(complex)
    with np.errstate(all="ignore"):
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        return bool(np.allclose(mine, theirs, rtol=0, atol=tolerance * largest, equal_nan=True))
