"""The guard's run before an emulated product: read A and B on all ranks, and agree on how to multiply them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.protocols import Engine, Frame
from distgemm.comm.team import Team
from distgemm.emulation.error_bound import FIRST_SUMS, MAXIMA, SECOND_SUMS, Field, RangeStats, safe_width
from distgemm.emulation.guard_programs import TABLE, Block
from distgemm.emulation.moduli import WIDEST, Exactness, widest_single_pass
from distgemm.emulation.preparation import RANGES
from distgemm.errors import UnsupportedError
from distgemm.layout.indices import lengths
from distgemm.layout.view import View
from distgemm.problem.call import ROLES, ArraySpec
from distgemm.problem.precision import Precision
from distgemm.problem.problem import Problem
from distgemm.runtime.adapters import allocate
from distgemm.runtime.executable import Run
from distgemm.runtime.executor import Executor

# Over fewer terms the guard's bound is blunt, so even ordinary data may take several passes. They cost little there.
_SHORT_K, _WIDEST_FOR_SHORT_K = 256, 118
_PHASE = "the guard of an emulated product"


class BoundBlock(NamedTuple):
    block: Block
    rounds: list[Executor]  # none where this rank reads nothing of the block
    scaling: Executor


class Guard:
    def __init__(
        self,
        problem: Problem,
        team: Team,
        engine: Engine,
        fetches: Sequence[Executor],
        blocks: Sequence[BoundBlock],
        kept: dict[str, int],
    ) -> None:
        """`kept` has the bytes of the buffers that outlast the guard's programs."""
        self._problem, self._team, self._engine = problem, team, engine
        self._fetches, self._blocks, self._kept = fetches, blocks, kept
        executors = [*fetches, *(each for _, rounds, scaling in blocks for each in (*rounds, scaling))]
        self.workspace_bytes = max((each.workspace_bytes for each in executors), default=0)
        self.peak_bytes = max((each.peak_bytes for each in executors), default=0)

    def inspect(self, frame: Frame, stream: int, owners: list[Any], run: Run) -> Exactness | None:
        """Leaves the norms in their buffers. None stands for a native product."""

        def provide() -> None:
            self._engine.reserve(self.workspace_bytes)
            library = "numpy" if self._engine.device is None else "cupy"
            for name, nbytes in self._kept.items():
                spec = ArraySpec("uint8", 1, View.dense((nbytes,)), library, self._engine.device)
                array, frame.addresses[name] = allocate(spec, stream)
                owners.append(array)

        self._team.check(provide, "allocation")
        for executor in self._fetches:
            self.share_frame(frame, executor)
            run(executor)
        for each in self._blocks:
            for executor in (*each.rounds, each.scaling):
                self.share_frame(frame, executor)
            if self._team.size == 1 and each.rounds:
                for executor in each.rounds:
                    run(executor)
            else:
                self._sum_over_ranks(each, frame, run)
            run(each.scaling)
        ranges = np.zeros(RANGES.view.shape)
        if self._blocks:
            self._engine.download(ranges, frame.addresses[RANGES.buffer], frame)
        return choose_exactness(self._problem.precision, self._problem.k, *map(RangeStats._make, ranges.tolist()))

    def share_frame(self, frame: Frame, executor: Executor) -> list[object]:
        """Makes another program part of the run that `frame` belongs to. Returns its host buffers."""
        own = executor.frame
        own.streams, own.alpha, own.beta, own.gain = frame.streams, frame.alpha, frame.beta, frame.gain
        own.addresses.update((name, frame.addresses[name]) for name in (*ROLES, *self._kept) if name in frame.addresses)
        return executor.place_buffers(self._engine.reserve(executor.workspace_bytes))

    def _sum_over_ranks(self, bound: BoundBlock, frame: Frame, run: Run) -> None:
        """Leaves the table of all lines, over all ranks, in the workspace."""
        (block, rounds, scaling), team, engine = bound, self._team, self._engine
        address, table = scaling.frame.addresses[TABLE.name], np.zeros((len(Field), *block.shape), np.int64)
        is_whole = lengths(block.mine) == block.shape
        mine: Any = ... if is_whole else (slice(None), *np.ix_(*(each.members() for each in block.mine)))

        def take_turn(executor: Executor) -> None:
            run(executor)
            own = np.empty((len(Field), *lengths(block.mine)), np.int64)
            engine.download(own, address, frame)
            table[mine] = own

        if rounds:
            take_turn(rounds[0])
        table[MAXIMA] = team.largest(table[MAXIMA], _PHASE)
        table[FIRST_SUMS] = team.add_up(table[FIRST_SUMS], _PHASE)
        if rounds:
            engine.upload(address, np.ascontiguousarray(table[mine]), frame)
            take_turn(rounds[1])
        table[SECOND_SUMS] = team.add_up(table[SECOND_SUMS], _PHASE)
        engine.upload(address, table, frame)


def choose_exactness(precision: Precision, k: int, a: RangeStats, b: RangeStats) -> Exactness | None:
    """None stands for a native product."""
    sums = precision.sums
    width, has_nonfinite = safe_width(a, b, sums, k), bool(a.has_nonfinite or b.has_nonfinite)
    if not precision.is_reproducible:
        widest = _WIDEST_FOR_SHORT_K if k < _SHORT_K else widest_single_pass(sums.is_complex)
        return None if has_nonfinite or width > widest else Exactness(width)
    if width > WIDEST:
        name, what = ("a", "row of op(a)") if a.exact_width >= b.exact_width else ("b", "column of op(b)")
        raise UnsupportedError(
            f"{name}: the values in one {what} span {max(a.exact_width, b.exact_width):.0f} bits, and the error bound "
            f"needs {width} of them, but reproducible=True covers at most {WIDEST}; set negligible values to 0, or "
            "leave reproducible out"
        )
    return Exactness(width, has_nonfinite)
