"""Rows of results, and fair timing."""

import random
import time
from dataclasses import dataclass, field
from statistics import median


class Unavailable(Exception):
    """This machine lacks a row's peer."""


@dataclass
class Row:
    """Times are medians in seconds. `target` is the least acceptable `peer_seconds / seconds`."""

    name: str
    problem: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float
    flops: float = 0
    nbytes: float = 0
    facts: dict = field(default_factory=dict)

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds


def race(contenders, measure, rounds):
    """Each contender's median. They take turns in a shuffled order, since hardware slows as it heats up."""
    times, order = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            times[name].append(measure(contenders[name]))
    return {name: median(each) for name, each in times.items()}


def wall_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def against_best_peer(name, problem, times, target, **more):
    """`times` has "distgemm" and the peers."""
    peers = {peer: seconds for peer, seconds in times.items() if peer != "distgemm"}
    best = min(peers, key=peers.get)
    return Row(name, problem, times["distgemm"], best, peers[best], target, **more)
