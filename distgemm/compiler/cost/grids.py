"""The rough time of grids, from their extents alone, and the block of each that a node should hold.

It is the time if no operand happens to lie well. Arrays are indexed by axis, then grid.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distgemm.compiler.cost.schedules import tile_seconds
from distgemm.compiler.cost.transfers import exchange_time, transfer_seconds
from distgemm.compiler.target import Target
from distgemm.layout.distribution import Counts, Holding
from distgemm.problem.problem import Problem
from distgemm.quantities import ceil_div

_ROUTE_PEERS = 8  # from which a rank is taken to get its part of a tile
_VOLUME_CHARGE = 0.3  # of two grids that are about as fast, the one that moves less is the safer guess


def rough_seconds(problem: Problem, target: Target, grids: Counts) -> NDArray[np.float64]:
    moving = _moving_seconds(problem, target, grids, node_blocks(problem, target, grids))
    return tile_seconds(problem, target.machine, _tiles(problem, grids)) + moving


def node_blocks(problem: Problem, target: Target, grids: Counts) -> Counts:
    """The ranks of one node along each axis. Each prime factor of their number goes where it saves the most time."""
    if not target.nodes.any():
        return grids
    blocks, each_grid = np.ones_like(grids), np.arange(grids.shape[1])
    for prime in _prime_factors(int(np.bincount(target.nodes).max())):
        grown = [blocks * np.where(axis, prime, 1)[:, None] for axis in np.eye(len(grids), dtype=bool)]
        fits = grids % (blocks * prime) == 0
        seconds = [_moving_seconds(problem, target, grids, np.minimum(each, grids)) for each in grown]
        best = np.where(fits, seconds, np.inf).argmin(axis=0)
        blocks[best, each_grid] *= np.where(fits.any(axis=0), prime, 1)
    return blocks


def _moving_seconds(problem: Problem, target: Target, grids: Counts, blocks: Counts) -> NDArray[np.float64]:
    """The ranks that share a tile each get a part of it from anywhere, and gather it. Sums go the other way."""
    machine, tiles, sums = target.machine, _tiles(problem, grids).astype(float), problem.partial_sums
    peers, far = np.minimum(grids.prod(axis=0) - 1, _ROUTE_PEERS), 1 - (blocks / grids).prod(axis=0)

    def seconds(kind: str, axes: list[int], shared_size: int, routed_size: int) -> Any:
        lacking = [axis for axis in range(len(grids)) if axis not in axes]
        elements, members = tiles[axes].prod(axis=0), grids[lacking].prod(axis=0)
        nodes = members / blocks[lacking].prod(axis=0)
        routed = elements * routed_size / members
        routing = exchange_time(machine, routed * (1 - far), routed * far, peers * (1 - far), peers * far).seconds
        sharing = transfer_seconds(machine, kind, elements * shared_size, members, nodes)
        charge = _VOLUME_CHARGE * elements * shared_size * (1 - 1 / members) / machine.link_bandwidth
        return routing * (peers > 0) + sharing + charge

    outputs = list(range(len(grids)))[problem.axes.outputs]
    total: NDArray[np.float64] = seconds("reduce_scatter", outputs, sums.wire.size * sums.planes, problem.d.type.size)
    for factor in (problem.a, problem.b):
        if factor.distribution.holding is not Holding.REPLICAS:
            axes = [axis for axis in factor.axes if axis is not None]
            total += seconds("all_gather", axes, factor.type.size, factor.type.size)
    return total


def _tiles(problem: Problem, grids: Counts) -> Counts:
    tiles: Counts = ceil_div(np.array(problem.extents)[:, None], grids)
    return tiles


def _prime_factors(number: int) -> Iterator[int]:
    divisor = 2
    while number > 1:
        if number % divisor:
            divisor += 1
        else:
            number //= divisor
            yield divisor
