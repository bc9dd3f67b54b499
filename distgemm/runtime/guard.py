"""The guard's run before an emulated product: survey A and B on all ranks, and agree on how to multiply them."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.model.call import ROLES, ArrayForm
from distgemm.model.exact import WIDEST, Exactness, widest_single_pass
from distgemm.model.guard import MAXIMA, First, Second, Spread, Table, guides_for, judge, safe_width
from distgemm.model.problem import Problem
from distgemm.model.view import View
from distgemm.partition.survey import Block
from distgemm.runtime.arrays import allocate
from distgemm.runtime.executor import Executor
from distgemm.runtime.protocols import Engine, Frame
from distgemm.runtime.team import Team

# Over fewer terms the guard's bound is blunt, so even ordinary data may take several passes. They cost little there.
_SHORT_K, _WIDEST_FOR_SHORT_K = 256, 118
_PHASE = "the guard of an emulated product"
Run = Callable[[Executor], None]


class Surveyed(NamedTuple):
    block: Block
    rounds: list[Executor]  # none where this rank reads nothing of the block


class Guard:
    def __init__(
        self,
        problem: Problem,
        team: Team,
        engine: Engine,
        summations: Sequence[Executor],
        surveys: Sequence[Sequence[Surveyed]],
        kept: dict[str, int],
    ) -> None:
        """`kept` has the bytes of the buffers that outlast the guard's programs."""
        self._problem, self._team, self._engine = problem, team, engine
        self._summations, self._surveys, self._kept = summations, surveys, kept
        executors = [*summations, *(each for survey in surveys for _, rounds in survey for each in rounds)]
        self.workspace_bytes = max((each.workspace_bytes for each in executors), default=0)

    def inspect(self, frame: Frame, stream: int, owners: list[Any], run: Run) -> Exactness | None:
        """Leaves the norms in their buffers. None stands for a native product."""

        def provide() -> None:
            self._engine.reserve(self.workspace_bytes)
            for name, nbytes in self._kept.items():
                form = ArrayForm("uint8", 1, View.dense((nbytes,)), device=self._engine.device)
                array, frame.addresses[name] = allocate(form, stream)
                owners.append(array)

        self._team.share(provide, "allocation")
        for executor in self._summations:
            self.hand_over(frame, executor)
            run(executor)
        spreads = []
        for survey, norms in zip(self._surveys, self._problem.norms):
            spread = Spread()
            for each in survey:
                first = self._round(each, None, frame, run)
                guides = guides_for(first)
                values, found = judge(first, guides, self._round(each, guides, frame, run), self._problem.extents[-1])
                self._engine.upload(
                    frame.addresses[norms.name] + each.block.first_line * values.itemsize, values, frame
                )
                spread = spread.joined(found)
            spreads.append(spread)
        return verdict(self._problem, *spreads)

    def hand_over(self, frame: Frame, executor: Executor) -> list[object]:
        """Makes another program part of the run that `frame` belongs to. Returns its host buffers."""
        own = executor.frame
        own.streams, own.alpha, own.beta, own.gain = frame.streams, frame.alpha, frame.beta, frame.gain
        own.addresses.update((name, frame.addresses[name]) for name in (*ROLES, *self._kept) if name in frame.addresses)
        return executor.place_buffers(self._engine.reserve(executor.workspace_bytes))

    def _round(self, surveyed: Surveyed, guides: Table | None, frame: Frame, run: Run) -> Table:
        """The round's table over all ranks."""
        (block, rounds), engine = surveyed, self._engine
        table = np.zeros((len(First if guides is None else Second), *block.shape), np.int64)
        if rounds:
            executor = rounds[guides is not None]
            self.hand_over(frame, executor)
            addresses = executor.frame.addresses
            is_whole = tuple(each.size for each in block.mine) == block.shape
            mine: Any = ... if is_whole else (slice(None), *np.ix_(*(each.members() for each in block.mine)))
            local = np.ascontiguousarray(table[mine])
            engine.upload(addresses["table"], local, frame)
            if guides is not None:
                engine.upload(addresses["guides"], np.ascontiguousarray(guides.reshape(-1, *block.shape)[mine]), frame)
            run(executor)
            engine.download(local, addresses["table"], frame)
            table[mine] = local
        table = table.reshape(-1, prod(block.shape))
        if self._team.size == 1:
            return table
        if guides is not None:
            return self._team.add_up(table, _PHASE)
        return np.vstack([self._team.largest(table[:MAXIMA], _PHASE), self._team.add_up(table[MAXIMA:], _PHASE)])


def verdict(problem: Problem, a: Spread, b: Spread) -> Exactness | None:
    sums, k = problem.precision.sums, problem.extents[-1]
    width, has_nonfinite = safe_width(a, b, sums, k), a.has_nonfinite or b.has_nonfinite
    if not problem.precision.is_reproducible:
        widest = _WIDEST_FOR_SHORT_K if k < _SHORT_K else widest_single_pass(sums.is_complex)
        return None if has_nonfinite or width > widest else Exactness(width)
    if width > WIDEST:
        name, what = ("a", "row of op(a)") if a.exact_width >= b.exact_width else ("b", "column of op(b)")
        raise UnsupportedError(
            f"{name}: the values in one {what} span {max(a.exact_width, b.exact_width)} bits, and the error bound "
            f"needs {width} of them, but reproducible=True covers at most {WIDEST}; set negligible values to 0, or "
            "leave reproducible out"
        )
    return Exactness(width, has_nonfinite)
