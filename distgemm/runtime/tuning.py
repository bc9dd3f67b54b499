"""`split="tune"`: schedules are timed on the ranks at hand, on scratch operands, and the fastest is kept."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from distgemm.backends.cpu.engine import available_host_bytes
from distgemm.comm import lifetime
from distgemm.comm.team import Team
from distgemm.compiler.explain import format_grid
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.schedule.search import PricedSchedule, choose, refusal
from distgemm.compiler.schedule.shortlist import shortlist
from distgemm.compiler.target import Target
from distgemm.errors import MemoryLimitError, UnsupportedError
from distgemm.ir.operations import BUFFER_ALIGNMENT, aligned
from distgemm.problem.call import ROLES
from distgemm.problem.problem import Problem
from distgemm.quantities import format_bytes, format_seconds, round_up
from distgemm.runtime.executor import Executor

Bind = Callable[[PricedSchedule, Target], Executor]  # collective

_PHASE = "tuning the split"
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 5, 40, 1.0
_BEATEN = 1.5  # after two rounds, a schedule that is this many times slower than the best is timed no more
_PATTERN_BYTES = 4 << 20
_Region = tuple[str, bool]  # "out", "inputs" or "tables", and whether it is on the host of a GPU


class Tuner:
    """Chooses the schedules of one call. Every decision rests on gathered figures, so all ranks make the same."""

    def __init__(self, team: Team, neighbours: int) -> None:
        """`neighbours` is the number of ranks that share this rank's host memory."""
        self._team, self._neighbours = team, neighbours
        self._grid: tuple[int, ...] | None = None
        self.notes: list[str] = []

    def choose(self, problem: Problem, target: Target, bind: Bind) -> PricedSchedule:
        """Collective. Only the first product is timed: its variants may be compiled while a call is under way."""
        team = self._team
        if self._grid:
            self.notes = ["the grid is that which was timed for ordinary data"]
            return team.on_first_rank(lambda: choose(replace(problem, grid=self._grid), target))
        with suppress(MemoryLimitError):  # it comes again below, with the need of the trials
            first, *others = team.on_first_rank(lambda: shortlist(problem, target))
            if not others:
                self.notes = ["tuning timed nothing, since no other schedule fits and comes near this one's price"]
                return first

        scratch = _Scratch(problem, team.rank)
        scratch_bytes = max(team.allgather_checked(lambda: scratch.nbytes(on_host=False), _PHASE))
        limit, kept = target.memory_limit - scratch_bytes, target.kept_bytes + scratch_bytes
        target = replace(target, memory_limit=limit, kept_bytes=kept)
        try:
            choices = team.on_first_rank(lambda: _fitting_shortlist(problem, target))
            executors = _bind_each(choices, target, bind)
        except MemoryLimitError as error:
            raise MemoryLimitError(
                f"{error}. That includes {format_bytes(scratch_bytes)} of scratch operands for split='tune', which "
                "split='auto' does not need"
            ) from None
        team.check(lambda: scratch.provide([*executors.values()], self._neighbours), _PHASE)
        seconds = self._race(executors, scratch)
        executors[0].engine.release()
        ranked = sorted(seconds, key=seconds.__getitem__)
        self.notes = [f"timed {format_seconds(seconds[each])}: {_describe(choices[each].schedule)}" for each in ranked]
        winner = choices[ranked[0]]
        self._grid = tuple(winner.schedule.split.values())
        return winner

    def _race(self, executors: dict[int, Executor], scratch: "_Scratch") -> dict[int, float]:
        """The best time of each. They take turns, since hardware slows as it heats up, and the first round is cold."""
        best, running, spent = dict.fromkeys(executors, np.inf), list(executors), 0.0
        for rounds in range(1, _MOST_ROUNDS + 1):
            own = [self._time(executors[each], scratch) for each in running]
            slowest = np.max(self._team.allgather_checked(own.copy, _PHASE), axis=0).tolist()
            best |= {each: min(best[each], seconds) for each, seconds in zip(running, slowest)}
            spent += sum(slowest)
            if rounds >= 2:
                running = [each for each in running if best[each] <= _BEATEN * min(best.values())]
                if len(running) == 1 or (rounds >= _FEWEST_ROUNDS and spent > _ENOUGH_SECONDS):
                    break
        return best

    def _time(self, executor: Executor, scratch: "_Scratch") -> float:
        team, engine, frame = self._team, executor.engine, executor.frame
        owners = [scratch, team.check(lambda: executor.place_buffers(scratch.workspace), _PHASE)]
        start = time.perf_counter()
        engine.begin(frame, [0], has_host_operands=False)
        try:
            for launch in executor.launches:
                launch(frame)
        except BaseException as error:
            if team.size > 1:
                lifetime.keep(owners, executor)
                team.give_up(error, _PHASE)
                executor.transport.close()
            engine.abandon()
            raise
        engine.end(frame, True, owners, 0)
        return time.perf_counter() - start


def _fitting_shortlist(problem: Problem, target: Target) -> list[PricedSchedule]:
    if target.memory_limit <= 0:
        raise refusal(problem, target)
    return shortlist(problem, target)


def _bind_each(choices: Sequence[PricedSchedule], target: Target, bind: Bind) -> dict[int, Executor]:
    """By number in `choices`. Only the first has to work: the others' tiles may suit neither kernels nor limit."""
    executors = {}
    for number, choice in enumerate(choices):
        try:
            executors[number] = bind(choice, target)
        except (MemoryLimitError, UnsupportedError):
            if number == 0:
                raise
    return executors


def _describe(schedule: Schedule) -> str:
    steps = f", steps {format_grid(schedule.axes.named(schedule.steps))}" * (schedule.step_count > 1)
    return f"grid {format_grid(schedule.split)}{steps}{', overlapped' * schedule.overlap}"


class _Scratch:
    """Memory that stands in for one rank's operands, with their strides. Inputs are only read, so they share theirs."""

    def __init__(self, problem: Problem, rank: int) -> None:
        self._reads_c = "c" in problem.extras
        self._sizes: dict[_Region, int] = {}
        self._places: dict[str, tuple[_Region, int]] = {}  # by buffer: its region, and the offset where that starts
        self._host_arrays: list[Any] = []
        self.workspace = 0
        operands = *problem.factors, *problem.output_operands.values(), problem.d
        refs = [ref for operand in operands if (ref := operand.refs[rank])]
        for name, on_host in {ref.buffer: ref.on_host for ref in refs}.items():
            edges = [edge * ref.type.size for ref in refs if ref.buffer == name for edge in ref.view.span]
            start = min(edges) // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT
            region = name if name == "out" else "inputs" if name in ROLES else "tables", on_host
            self._places[name] = region, start
            self._sizes[region] = max(self._sizes.get(region, 0), aligned(max(edges) - start))

    def nbytes(self, on_host: bool) -> int:
        return sum(size for (_, is_on_host), size in self._sizes.items() if is_on_host == on_host)

    def provide(self, executors: Sequence[Executor], neighbours: int) -> None:
        """Allocates and fills the regions behind the workspace, and points the executors' frames at them."""
        if (need := self.nbytes(on_host=True)) and need > (room := available_host_bytes() // neighbours):
            raise MemoryLimitError(
                f"split='tune' needs {format_bytes(need)} of host memory for scratch operands, but a rank's share of "
                f"what is free is {format_bytes(room)}; use split='auto'"
            )
        engine, frame = executors[0].engine, executors[0].frame
        workspace_bytes = aligned(max(each.workspace_bytes for each in executors))
        self.workspace = engine.reserve(workspace_bytes + self.nbytes(on_host=False))
        engine.begin(frame, [0], has_host_operands=False)
        addresses: dict[_Region, int] = {}
        free = self.workspace + workspace_bytes
        for (use, on_host), size in self._sizes.items():
            pattern = _pattern(min(size, _PATTERN_BYTES), is_zero=use == "tables")
            if on_host:
                self._host_arrays.append(array := np.resize(pattern, size + BUFFER_ALIGNMENT))
                addresses[use, on_host] = round_up(array.ctypes.data, BUFFER_ALIGNMENT)
            else:
                for start in range(0, size, len(pattern)):
                    engine.upload(free + start, pattern[: size - start], frame)
                addresses[use, on_host], free = free, free + size
        engine.end(frame, True, None, 0)
        for each in executors:
            each.frame.addresses |= {name: addresses[region] - start for name, (region, start) in self._places.items()}
            each.frame.beta = int(self._reads_c)


def _pattern(nbytes: int, is_zero: bool) -> Any:
    """Bytes that are ordinary numbers in every type. They are random, because zeros let a GPU run faster."""
    values = [0] if is_zero else [0x3C, 0x3D, 0x3E, 0x3F, 0xBC, 0xBD, 0xBE, 0xBF]
    return np.array(values, np.uint8)[np.random.default_rng(0).integers(len(values), size=nbytes, dtype=np.uint8)]
