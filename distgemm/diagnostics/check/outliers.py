"""Each rank's and each link's own time, and those that stand out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from distgemm.api import plan
from distgemm.diagnostics.benchmark import time_calls, to_device
from distgemm.diagnostics.check.baseline import Baseline
from distgemm.problem.options import MatmulOptions
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

Link = tuple[int, int]
_Key = TypeVar("_Key")

_REPEATS = 7  # of which the fastest counts, since other work only ever adds time
_SLOW_RANK, _SLOW_LINK = 1.5, 2.0  # times the usual
_ALL_PAIRS_AMONG = 16
_PHASE = "timing ranks and links"


def time_ranks(context: Context, alone: Context, side: int) -> list[float]:
    """Each rank's seconds for one float32 cube. `alone` has only this rank, so none waits for another. Collective."""
    team, a = Resources(context).team, np.ones((side, side), np.float32)
    if (device := context.device) is not None:
        a = team.check(lambda: to_device(a, device), _PHASE)
    with team.check(lambda: plan(a, a, options=MatmulOptions(compute_type="32f"), comm=alone), _PHASE) as product:
        out = team.check(lambda: product(a, a), _PHASE)
        return [min(each) for each in time_calls(team, lambda: product(a, a, out=out), _REPEATS, _PHASE)]


def pairings(ranks: int) -> list[int]:
    """The masks that pair each rank with `rank ^ mask`: all pairs among neighbours, and a hypercube beyond."""
    bits = (ranks - 1).bit_length()
    return sorted({*range(1, min(1 << bits, _ALL_PAIRS_AMONG)), *(1 << bit for bit in range(bits))})


def time_links(context: Context, nbytes: int) -> dict[Link, float]:
    """The seconds in which pairs of ranks swap `nbytes`, while the other ranks do the same. Collective."""
    team, baseline, seconds = Resources(context).team, Baseline(context), {}
    for mask in pairings(team.size):
        peer = team.rank ^ mask
        times = time_calls(team, baseline.swap(peer if peer < team.size else None, nbytes), _REPEATS, _PHASE)
        for rank in range(team.size):
            if rank < (peer := rank ^ mask) < team.size:
                seconds[rank, peer] = max(min(times[rank]), min(times[peer]))
    return seconds


def _slower(seconds: Mapping[_Key, float], least_ratio: float) -> dict[_Key, float]:
    """How many times slower than usual some are. The lower quartile is usual, as a bad rank spoils many links."""
    usual = sorted(seconds.values())[(len(seconds) - 1) // 4] if seconds else 0
    return {key: each / usual for key, each in seconds.items() if each >= least_ratio * usual}


def slow_ranks(seconds: Sequence[float], nodes: Sequence[str], margin: float = 1) -> Iterator[str]:
    for rank, ratio in _slower(dict(enumerate(seconds)), margin * _SLOW_RANK).items():
        yield f"rank {rank} ({nodes[rank]}) multiplies {ratio:.1f} times slower than the others"


def by_level(seconds: Mapping[Link, float], nodes: Sequence[str]) -> dict[str, dict[Link, float]]:
    levels: dict[str, dict[Link, float]] = {}
    for (one, other), each in seconds.items():
        levels.setdefault("inside a node" if nodes[one] == nodes[other] else "between nodes", {})[one, other] = each
    return levels


def slow_links(seconds: Mapping[Link, float], nodes: Sequence[str], margin: float = 1) -> Iterator[str]:
    """Links are compared with those of their level. A rank whose links are all slow is named once."""
    for level, links in by_level(seconds, nodes).items():
        slow = _slower(links, margin * _SLOW_LINK)
        counts, slow_counts = (Counter(rank for link in each for rank in link) for each in (links, slow))
        culprits = [rank for rank, count in slow_counts.items() if count == counts[rank] > 1]
        for rank in culprits:
            ratio = min(ratio for link, ratio in slow.items() if rank in link)
            yield f"every link of rank {rank} ({nodes[rank]}) {level} is at least {ratio:.1f} times slower than others"
        for (one, other), ratio in slow.items():
            if one not in culprits and other not in culprits:
                ends = f"rank {one} ({nodes[one]}) and rank {other} ({nodes[other]})"
                yield f"the link of {ends} is {ratio:.1f} times slower than others {level}"
