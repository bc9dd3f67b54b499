"""The path of a call: read the arguments, agree with the other ranks, find the executable, and run it."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any, NoReturn, TypeVar

from distgemm.cluster import launcher
from distgemm.comm import agreement, lifetime
from distgemm.comm.agreement import Intent
from distgemm.errors import ArgumentError, DistGemmError, MemoryLimitError
from distgemm.problem.call import OUT, ROLES
from distgemm.problem.descriptor import C_LIBRARY
from distgemm.problem.result import PinnedResult, Result
from distgemm.runtime import mappings
from distgemm.runtime.adapters import adapter_for, allocate
from distgemm.runtime.arguments import Arguments, Keywords
from distgemm.runtime.cached_call import CachedCall
from distgemm.runtime.capture import check_capturable
from distgemm.runtime.executable import Executable
from distgemm.runtime.executor import Executor
from distgemm.runtime.plan_cache import Entry, PlanCache, Repeated
from distgemm.runtime.planner import Planner, Purpose
from distgemm.runtime.quick_key import quick_key
from distgemm.runtime.replicas import check_replicas

_WORKSPACE_KEPT = 1 << 30  # a larger workspace goes back when its product is over
_C = ROLES.index("c")
_DEFAULT = [0]  # the streams of most calls
_START = "the start of a call"
_Value = TypeVar("_Value")
# What a call comes to, its executable, its arrays' owners and addresses, its streams, whether the first of those is
# being captured, and the caller's `out` if the result goes to a copy of it first.
_Found = tuple[CachedCall, Executable, list[Any], list[int], list[int], bool, Any]


class Dispatcher:
    def __init__(self, planner: Planner, check_replicas: str, stands_for_job: bool) -> None:
        """`stands_for_job` says that the caller takes this context's ranks for all the processes that were started."""
        self.planner, self.team, self.engine = planner, planner.team, planner.engine
        self.check_replicas, self._stands_for_job = check_replicas, stands_for_job
        self.cache = PlanCache()
        self.closed = False
        self._plans_made = 0
        self._lock = threading.RLock()
        self._callers: list[None] = []  # one for each thread that is in a collective call, or waits to make one
        self._flags = 0  # for the next agreement
        self._agreed = 0  # the flags of the latest
        # Within an epoch no rank's workspace shrinks, so a plan that ran in it cannot run out of memory.
        self._epoch = 0
        # Takes a cache, the keywords, the arrays, alpha, beta and the stream. A method would cost a frame more.
        self.call: Callable[..., Any] = partial(self._collectively, "a call", self._call)

    def call_for_result(
        self, cache: PlanCache, keywords: Keywords, arrays: Sequence[Any], alpha: Any, beta: Any, stream: Any
    ) -> tuple[Any, Result]:
        """What `call` returns, and how that lies on the ranks. The extents may be those of a template."""

        def call() -> tuple[Any, Result]:
            local = self._call(cache, keywords, arrays, alpha, beta, stream)
            assert cache.latest and cache.latest.report.result
            return local, cache.latest.report.result

        return self._collectively("a call", call)

    def prepare(self, keywords: Keywords, arrays: Sequence[Any], alpha: Any, beta: Any, stream: Any) -> PlanCache:
        """Compiles a plan in a cache of its own, and runs nothing."""

        def prepare() -> PlanCache:
            cache = PlanCache(keywords)
            cached, executable, *_ = self._find(cache, keywords, arrays, alpha, beta, stream)
            self._plans_made += 1
            cache.serial, cache.planned, result = self._plans_made, cached.passed_specs, executable.report.result
            if result and not keywords.is_gemm:
                cache.pinned = PinnedResult(result.layouts, result.operand.type)
            return cache

        return self._collectively("planning", prepare)

    def together(self, work: Callable[[], _Value]) -> list[_Value]:
        """Every rank's result of `work`, as a step of its own between calls. An error is raised on every rank."""

        def gather() -> list[_Value]:
            if self.team.size > 1:
                self._agree(Intent.CHECK, agreement.NO_VALUES, 0, 0, None)
            return self.team.allgather_checked(work, _START)

        return self._collectively("a call", gather)

    def refuse(self, error: Exception) -> NoReturn:
        """Raises `error` on every rank. It takes the place of a call whose arguments this rank could not read."""
        if self.team.size > 1:
            self._collectively("a call", self._agree, Intent.CHECK, agreement.NO_VALUES, 0, 0, error)
        raise error

    def synchronize(self) -> None:
        with self._lock:
            previous = self._enter()
            try:
                self.engine.synchronize()
            except BaseException as error:
                self._break_off(error, "queued work")
                raise
            finally:
                self.engine.leave(previous)

    def trim(self) -> None:
        """Gives a large workspace back. Ranks need not do so together."""
        if self.engine.workspace_bytes <= _WORKSPACE_KEPT:
            return
        with self._lock:
            if not self.closed and not self.team.failure:
                previous = self.engine.enter()
                self._flags |= agreement.RELEASED_WORKSPACE
                try:
                    self.engine.release()
                finally:
                    self.engine.leave(previous)

    def _collectively(self, phase: str, work: Callable[..., _Value], *arguments: Any) -> _Value:
        """Runs what all ranks do together, with the context locked and its device current."""
        callers = self._callers
        callers.append(None)
        try:
            if len(callers) > 1 and self.team.size > 1:
                self._flags |= agreement.CALLS_OVERLAPPED
            with self._lock:
                previous = self._enter() if self.closed or self.team.failure else self.engine.enter()
                try:
                    if self._agreed & agreement.CALLS_OVERLAPPED:
                        raise agreement.overlap_error()
                    return work(*arguments)
                except BaseException as error:
                    self._break_off(error, phase)
                    raise
                finally:
                    if previous is not None:
                        self.engine.leave(previous)
        finally:
            callers.pop()

    def _enter(self) -> Any:
        if self.closed:
            raise ArgumentError("the context is closed; open another")
        if self.team.failure:
            raise self.team.refusal()
        return self.engine.enter()

    def _break_off(self, error: BaseException, phase: str) -> None:
        """Outside a launch, distgemm raises its own errors on all ranks together. Any other is this rank's alone."""
        if self.team.size > 1 and not isinstance(error, DistGemmError):
            self.team.give_up(error, phase)
        if self.team.failure:
            self.planner.transport.close()

    def _call(
        self, cache: PlanCache, keywords: Keywords, arrays: Sequence[Any], alpha: Any, beta: Any, stream: Any
    ) -> Any:
        try:
            found = cache.by_quick_key and self._find_quickly(cache, keywords, arrays, alpha, beta, stream)
            result = self._run(cache, found or self._find(cache, keywords, arrays, alpha, beta, stream), arrays[OUT])
        except (MemoryError, MemoryLimitError) as error:
            cache.clear()  # memory has run short since planning, so the next call plans for what is left
            if isinstance(error, MemoryLimitError):
                raise
            self._break_off(error, "a call")
            raise MemoryLimitError(f"rank {self.team.rank} ran out of memory: {error}") from error
        if self._agreed & agreement.OFF_MAIN_THREAD:
            # If another thread has come meanwhile, this call may have met that one's partner.
            self._agree(Intent.CHECK, agreement.NO_VALUES, 0, 0, None)
        return result

    def _find_quickly(
        self, cache: PlanCache, keywords: Keywords, arrays: Sequence[Any], alpha: Any, beta: Any, stream: Any
    ) -> _Found | None:
        """What `_find` gave for an earlier call like this one."""
        key, addresses = quick_key(None if cache.serial else keywords, arrays, alpha, beta)
        if not (known := cache.by_quick_key.get(key)):
            return None
        cached, aliasing, executable = known
        streams = cached.streams(stream, self.engine)
        if cached.aliasing(addresses) != aliasing or (streams != _DEFAULT and self.engine.put_captured_first(streams)):
            return None
        if (scalars := (alpha, 1 if beta is None else beta, 1)) != executable.scalars:
            executable.set_scalars(scalars)
        cache.latest = executable
        return cached, executable, [*arrays], addresses, streams, False, None

    def _find(
        self, cache: PlanCache, keywords: Keywords, arrays: Sequence[Any], alpha: Any, beta: Any, stream: Any
    ) -> _Found:
        team, engine = self.team, self.engine
        try:
            arguments = Arguments(arrays, alpha, beta, stream, engine, keywords.options)
            cached = cache.cached_call(keywords, arguments, engine, team)
            streams = cached.streams(stream, engine)
            is_captured = any(streams) and engine.put_captured_first(streams)
            out_mapping = (
                _output_mapping(arguments) if cached.writes_to_host and self._may_write_to_file(cached) else None
            )
            addresses = mappings.addresses_beside(out_mapping, arguments) if out_mapping else arguments.addresses
            aliasing = cached.aliasing(addresses)
            entry = cache.entry(cached, aliasing)
        except Exception as error:
            if team.size > 1:
                self._agree(Intent.CHECK, agreement.NO_VALUES, 0, 0, error)
            raise
        slot = entry.slots
        if team.size > 1:
            flags = agreement.HAS_C * (arrays[_C] is not None) | agreement.CAPTURED * is_captured
            flags |= agreement.SHARED_OUTPUT * (out_mapping is not None)
            values = arguments.alpha, arguments.beta, arguments.gain, *arguments.scales
            slot = self._agree(_intent(cache, keywords), values, flags, slot, None)
            if self._agreed & agreement.SHARED_OUTPUT:
                everyone = team.allgather_checked(lambda: mappings.file_places(arguments, cached.specs), _START)
                team.check(lambda: mappings.refuse_shared_writes(everyone, team.rank), _START)

        executable = cache.take(slot) if slot else None
        if is_captured or self._agreed & agreement.CAPTURED:
            self._prepare_capture(cache, cached, executable, is_captured)
        cache.latest = executable = executable or self._compile(cache, entry)
        if (scalars := arguments.scalars) != executable.scalars:
            executable.set_scalars(scalars)
        if arrays[0] is None and stream is None and (new := executable.new_array) and new.device is not None:
            # A rank that passed no A still gets an array of its kind, which belongs on that library's stream.
            streams = [adapter_for(new).current_stream() or 0, *streams]
        if keywords.grouping:  # queued work needs its matrices, and the tables of an executable that no cache keeps
            arguments.owners.append((keywords.owners, executable))
        # Keywords that the caller makes anew for each call would never match a quick key.
        is_repeated = slot and team.size == 1 and all(map(is_, cached.keywords, keywords))
        if is_repeated and arguments.lie_as(arrays) and not self._may_write_to_file(cached):
            key = quick_key(None if cache.serial else keywords, arrays, alpha, beta)[0]
            cache.keep_quick_key(key, Repeated(cached, aliasing, executable))
        return cached, executable, arguments.owners, arguments.addresses, streams, is_captured, arguments.irregular_out

    def _may_write_to_file(self, cached: CachedCall) -> bool:
        """A lone C caller is spared the search for mappings, as BLAS forbids it to alias."""
        is_lone_c = self.team.size == 1 and cached.out_adapter is not None and cached.out_adapter.library == C_LIBRARY
        return cached.writes_to_host and not is_lone_c

    def _agree(self, intent: int, values: agreement.Values, flags: int, slots: int, error: Exception | None) -> int:
        """The slot that every rank has for its call, or 0. One rank's arguments may change while another's do not."""
        flags |= self._flags | agreement.OFF_MAIN_THREAD * (threading.current_thread() is not threading.main_thread())
        try:
            self._agreed, slots = agreement.agree(self.team, intent, values, flags, slots, error)
        except DistGemmError:
            self._epoch += 1  # a rank may have said that it released its workspace
            raise
        if self._agreed & agreement.CALLS_OVERLAPPED:
            raise agreement.overlap_error()
        if self._agreed & agreement.RELEASED_WORKSPACE:
            self._epoch += 1
            self._flags &= ~agreement.RELEASED_WORKSPACE
        return slots

    def _compile(self, cache: PlanCache, entry: Entry) -> Executable:
        """From the template of an earlier size, or else in full. Both give the same program."""
        call, is_planned = entry.call, cache.keywords is not None
        executable = None if is_planned else self.planner.resize(*cache.template_for(call), call)
        if executable is None:
            if self._stands_for_job:
                launcher.check_layouts(call.settings)
            if call.settings.split == "tune":
                self._flags |= agreement.RELEASED_WORKSPACE  # as trials do when they end
            executable = self.planner.compile(call, Purpose(is_planned, not cache.is_being_made, cache.pinned))
            cache.keep_template(call, executable.resizable)
        cache.add(entry, executable)
        return executable

    def _prepare_capture(
        self, cache: PlanCache, cached: CachedCall, executable: Executable | None, is_captured: bool
    ) -> None:
        """Gives the executable a workspace of its own: a replay may run at any time, beside any other call."""

        def prepare() -> None:
            check_capturable(executable, cache.serial > 0, cached.blocking, self.check_replicas == "always")
            assert executable
            if executable not in cache.captured:
                cache.captured[executable] = self.engine.workspace_for_graph(executable.executor.workspace_bytes)

        self.team.check(prepare if is_captured else lambda: None, _START)
        assert executable
        executable.executor.transport.keep_for_graphs(executable.executor.program.transfers)

    def _run(self, cache: PlanCache, found: _Found, out: Any) -> Any:
        cached, executable, owners, addresses, streams, is_captured, irregular_out = found
        executor, new_array = executable.executor, executable.new_array
        engine, frame = executor.engine, executor.frame
        for place, role, shift in cached.shifts:
            frame.addresses[role] = addresses[place] + shift
        workspace = cache.captured[executable].address if is_captured else None
        if self.team.size > 1 and (executable.anyone_allocates or executable.epoch != self._epoch):
            self._provide_together(executable, owners, streams[0], workspace)
        elif new_array or executor.program.buffers:
            _provide(executable, owners, streams[0], workspace)

        if engine is not self.engine:  # the CPU, after whatever the caller has queued for its host arrays
            for stream in streams:
                self.engine.wait_for_stream(stream)
        if is_captured:
            engine.begin_captured(frame, streams[0])
        else:
            engine.begin(frame, streams, executable.has_host_operands)
        if executable.replicas:
            self._check_replicas(executable, cached, is_planned=cache.serial > 0)
        executable.has_run = True
        if executable.select:
            cache.latest = self._select(executable, streams[0], owners)
            executor = cache.latest.executor
        if cached.note_written:
            cached.note_written(out)
        self._launch(executor, owners)

        exporter = new_array and adapter_for(new_array)
        if not is_captured:
            blocking = cached.blocking or bool(exporter and exporter.exports_finished_arrays)
            engine.end(frame, blocking, owners, executable.operand_bytes)
        if cached.blocking and not cache.serial:
            self.trim()
        if exporter and new_array:
            return exporter.export(owners[OUT], new_array)
        if irregular_out is not None:
            irregular_out[...] = owners[OUT]
        return out

    def _provide_together(self, executable: Executable, owners: list[Any], stream: int, workspace: int | None) -> None:
        try:
            self.team.check(lambda: _provide(executable, owners, stream, workspace), "allocation")
        except DistGemmError:
            self._epoch += 1
            raise
        if not self._agreed & agreement.CAPTURED:
            executable.epoch = self._epoch

    def _check_replicas(self, executable: Executable, cached: CachedCall, is_planned: bool) -> None:
        mode, executor = self.check_replicas, executable.executor
        is_due = mode == "first" and (not executable.has_run or (cached.blocking and not is_planned))
        if mode == "always" or is_due:
            is_exact = mode == "always" or is_planned
            check_replicas(executable.replicas, executor.frame, executor.engine, self.team, is_exact)

    def _select(self, executable: Executable, stream: int, owners: list[Any]) -> Executable:
        """The executable that suits this call's data, ready to be launched."""
        assert executable.select
        try:
            return executable.select(stream, owners, lambda executor: self._launch(executor, owners))
        except MemoryLimitError:
            self._epoch += 1
            raise

    def _launch(self, executor: Executor, operands: Any) -> None:
        frame = executor.frame
        launch = None
        if frame.outcomes:
            frame.outcomes = []
        try:
            for launch in executor.launches:
                launch(frame)
        except BaseException as error:
            if self.team.size > 1:
                lifetime.keep(operands, executor)
                self.team.give_up(error, executor.phases[executor.launches.index(launch)] if launch else "a call")
                self.planner.transport.close()
            executor.engine.abandon()
            raise


def _output_mapping(arguments: Arguments) -> mappings.Mapping | None:
    """Of an output that writes to a file."""
    mapping = mappings.mapping_of(arguments, OUT)
    return mapping if mapping and mapping.is_shared else None


def _intent(cache: PlanCache, keywords: Keywords) -> int:
    if cache.is_being_made:
        return Intent.PLANNING
    return Intent.REDISTRIBUTE if keywords.is_redistribution else cache.serial


def _provide(executable: Executable, owners: list[Any], stream: int, workspace: int | None) -> None:
    """Allocates the result, and unless its address is given the workspace."""
    executor = executable.executor
    if executable.new_array:
        owners[OUT], executor.frame.addresses["out"] = allocate(executable.new_array, stream)
    if workspace is None:
        workspace = executor.engine.reserve(executor.workspace_bytes)
    owners.append(executor.place_buffers(workspace))
