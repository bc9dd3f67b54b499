"""One suite for both back ends and both transports, which DISTGEMM_BACKEND and DISTGEMM_TRANSPORT choose."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.memory import to_device, to_host

from distgemm.runtime.context import context_for


class World:
    """The default context, and the few things that tests do on all ranks."""

    def __init__(self):
        from mpi4py import MPI

        self.comm, self.context = MPI.COMM_WORLD, context_for(None)
        self.rank, self.size, self.on_gpu = self.comm.rank, self.comm.size, self.context.backend == "cuda"
        self.is_last = self.rank == self.size - 1

    def put(self, array, dtype=None):
        """The array in the memory where the back end computes."""
        array = np.array(array, dtype or getattr(array, "dtype", float))
        return to_device(array) if self.on_gpu else array

    def shard(self, array, axis, dtype=None):
        return self.put(
            np.array_split(np.asarray(array, dtype or getattr(array, "dtype", float)), self.size, axis)[self.rank]
        )

    def gather(self, value):
        # A blocking MPI call would spin, and starve the ranks that share a core.
        return self.context._dispatcher.team.allgather_checked(lambda: value)

    def equal(self, result, expected):
        result = to_host(result)
        np.testing.assert_array_equal(
            result.astype(complex), np.broadcast_to(expected, np.shape(expected) or result.shape)
        )

    def refuses(self, kind, pattern, call, *arguments, **keywords):
        """The call raises on this rank, with the same words as on all the others."""
        with pytest.raises(kind) as caught:
            call(*arguments, **keywords)
        messages = self.gather(str(caught.value))
        assert len(set(messages)) == 1 and re.search(pattern, messages[0]), messages


@pytest.fixture(scope="session")
def world():
    return World()


@pytest.fixture
def limit_memory(world, monkeypatch):
    """Sets the default context's limit, since a context of its own would start NCCL again."""
    dispatcher = world.context._dispatcher

    def set_limit(nbytes):
        monkeypatch.setattr(dispatcher, "planner", replace(dispatcher.planner, memory_limit=nbytes))

    yield set_limit
    dispatcher.cache.clear()


@pytest.fixture
def force_steps(world, monkeypatch):
    """Makes new plans take given step counts along the first batch axis, m, n and k."""
    from distgemm.compiler.schedule import search

    def force(steps, overlap):
        def choose(problem, target):
            schedule = search.choose(problem, target).schedule
            counts = (steps[0], *[1] * (len(schedule.steps) - 4), *steps[1:])
            schedule = replace(schedule, steps=counts, overlap=overlap)
            return search.PricedSchedule(schedule, search.price(problem, schedule, target, exact=True))

        monkeypatch.setattr("distgemm.runtime.planner.choose", choose)

    yield force
    world.context._dispatcher.cache.clear()
