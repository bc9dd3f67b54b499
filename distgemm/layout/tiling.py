"""The check that the ranks' boxes tile an array."""

import numpy as np

from distgemm.errors import ArgumentError
from distgemm.layout.distribution import Counts, Distribution


def check_tiling(boxes: Distribution) -> None:
    """Raises an error that names the ranks if boxes overlap or leave a hole."""
    holders = np.flatnonzero(boxes.sizes)
    starts = np.array([axis.measure(lambda part: part.first) for axis in boxes.axes])[:, holders]
    stops = starts + boxes.lengths[:, holders]

    def shared(low: Counts, high: Counts) -> Counts:
        sides = np.minimum(stops, high[:, None]) - np.maximum(starts, low[:, None])
        volumes: Counts = sides.clip(min=0).prod(axis=0)
        return volumes

    for box, rank in enumerate(holders):
        for other in np.flatnonzero(shared(starts[:, box], stops[:, box])):
            if other != box:
                corner = tuple(np.maximum(starts[:, box], starts[:, other]).tolist())
                raise ArgumentError(
                    f"the boxes of rank {rank} and rank {holders[other]} overlap at index {corner}; "
                    "pass each element on one rank only, without halos"
                )

    low, high = np.zeros(len(boxes.shape), np.int64), np.array(boxes.shape, np.int64)
    missing = high.prod() - boxes.sizes.sum()
    if not missing:
        return
    # The boxes are disjoint, so a half whose volume they do not reach contains a hole.
    while (high - low).max() > 1:
        axis, middle = (high - low).argmax(), high.copy()
        middle[axis] = (low[axis] + high[axis]) // 2
        if shared(low, middle).sum() < (middle - low).prod():
            high = middle
        else:
            low[axis] = middle[axis]
    distances = np.maximum(starts - low[:, None], low[:, None] - stops + 1).clip(min=0).sum(axis=0)
    nearest = " and ".join(f"rank {rank}" for rank in holders[np.argsort(distances, kind="stable")[:2]])
    raise ArgumentError(
        f"the boxes leave a hole: no rank holds index {tuple(low.tolist())} ({missing} elements in all)"
        + (f"; it lies next to the part of {nearest}" if nearest else "")
    )
