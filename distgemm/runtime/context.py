"""`Context`, and the contexts that calls get when they name none."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from distgemm.backends.protocols import Engine, Transport
from distgemm.cluster import launcher
from distgemm.cluster.machine import Machine, emulates_by_default, find_machine
from distgemm.comm import lifetime
from distgemm.comm.team import Team
from distgemm.errors import ArgumentError
from distgemm.layout.layouts import whole_number
from distgemm.problem.operands import unanimous
from distgemm.quantities import parse_bytes
from distgemm.runtime import closing, selection
from distgemm.runtime.adapters import device_of
from distgemm.runtime.adapters.torch_tensors import untraced
from distgemm.runtime.dispatcher import Dispatcher
from distgemm.runtime.planner import Planner

DEFAULT_TIMEOUT = 1800.0
_starting = threading.RLock()  # around what a process does once; never held while a context waits for other ranks


class _Requested(NamedTuple):
    backend: str
    transport: str
    check_replicas: str
    memory_limit: int | None
    machine: Machine | None
    node: str
    cores: frozenset[int]
    emulates: bool


def _choice(value: Any, name: str, choices: tuple[str, ...]) -> str:
    variable = f"DISTGEMM_{name.upper()}"
    if isinstance(value, str) and value.lower() == "auto" and os.environ.get(variable):
        value, name = os.environ[variable], variable
    if not isinstance(value, str) or value.lower() not in choices:
        raise ArgumentError(f"{name} is {value!r}; use one of {', '.join(choices)}")
    return value.lower()


def _seconds(timeout: Any) -> float:
    name = "timeout"
    if timeout is None:
        name = "DISTGEMM_TIMEOUT"
        timeout = os.environ.get(name) or DEFAULT_TIMEOUT
    try:
        if float(timeout) > 0:
            return float(timeout)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"{name} is {timeout!r}; give a positive number of seconds")


def _patience(timeout: Any) -> float:
    """A bad timeout is reported later, when the other ranks can be told."""
    with suppress(ArgumentError):
        return _seconds(timeout)
    return DEFAULT_TIMEOUT


def _start_mpi(timeout: Any = None) -> None:
    if "mpi4py.MPI" not in sys.modules:
        lifetime.start_mpi(_patience(timeout))


def _limit(memory_limit: Any) -> int | None:
    if memory_limit is not None:
        return parse_bytes(memory_limit, "memory_limit")
    variable = "DISTGEMM_MEMORY_LIMIT"
    return parse_bytes(os.environ[variable], variable) if os.environ.get(variable) else None


class Context:
    """Owns a rank's device, streams, communicators and workspace. All ranks of `comm` open it together.

    `backend` and `transport` tell what "auto" chose, and `device` is the GPU's number or None.
    `timeout` is 1800 seconds unless it or DISTGEMM_TIMEOUT says otherwise.
    """

    @untraced
    def __init__(
        self,
        comm: Any = None,
        *,
        backend: str = "auto",
        transport: str = "auto",
        device: int | None = None,
        memory_limit: int | str | None = None,
        timeout: float | None = None,
        machine: str | os.PathLike[str] | None = None,
        check_replicas: str = "first",
    ) -> None:
        with _starting:
            _start_mpi(timeout)
            comm = launcher.communicator(comm)
            closing.prepare(comm.size if comm else 1)
        self._comm = comm
        team = Team(comm, _patience(timeout))

        def request() -> _Requested:
            _seconds(timeout)
            if device is not None:
                whole_number(device, "device")
            return _Requested(
                _choice(backend, "backend", ("auto", "cuda", "cpu")),
                _choice(transport, "transport", ("auto", "nccl", "mpi")),
                _choice(check_replicas, "check_replicas", ("first", "always", "never")),
                _limit(memory_limit),
                None if machine is None else find_machine(machine),
                launcher.node_name(),
                frozenset(os.sched_getaffinity(0)),
                emulates_by_default(),
            )

        engines: list[Engine] = []
        try:
            requests = team.allgather_checked(request, "the start of a context")
            planner = _assemble(team, requests, device, engines)
            self._dispatcher = Dispatcher(planner, requests[team.rank].check_replicas, launcher.stands_for_job(comm))
        except BaseException as error:
            team.close(error)
            for engine in engines:
                engine.close()
            raise
        self.backend: str = engines[0].name
        self.transport: str = self._dispatcher.planner.transport.name
        self.device: int | None = engines[0].device
        self.rank: int = team.rank
        self.size: int = team.size
        closing.note_opened(self._dispatcher)

    def close(self) -> None:
        """Waits for queued work and frees everything. Closing twice is harmless."""
        closing.close(self._dispatcher, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        closing.close(self._dispatcher, error)

    def __repr__(self) -> str:
        return (
            f"Context(rank {self.rank} of {self.size}, backend={self.backend!r}, transport={self.transport!r}, "
            f"device={self.device})"
        )


def _assemble(team: Team, requests: list[_Requested], device: int | None, engines: list[Engine]) -> Planner:
    """The engine goes into `engines` as soon as it exists, so that the caller can close it after a failure."""
    for name in ("backend", "transport", "check_replicas"):
        unanimous([getattr(each, name) for each in requests], name)
    mine, nodes = requests[team.rank], [each.node for each in requests]
    mpi = launcher.load_mpi()
    is_whole_job = not mpi or team.size == mpi.COMM_WORLD.size
    place, neighbours = launcher.place_on_node(nodes, team.rank, is_whole_job)
    gpu = selection.choose_gpu(team, mine.backend, device, nodes, place, is_whole_job)
    # Ranks outside the communicator are taken to be bound like those in it.
    rivals = sum(each.node == mine.node and bool(each.cores & mine.cores) for each in requests)
    is_unbound = len(mine.cores) == os.cpu_count()
    threads = max(1, len(mine.cores) // (max(rivals, neighbours) if is_unbound else rivals))

    def start_engine() -> tuple[str, str]:
        engines.append(selection.make_engine(mine.backend, device, gpu, threads))
        return engines[0].name, engines[0].identity

    names, identities = zip(*team.allgather_checked(start_engine, "the start of a context"))
    unanimous(names, "the back end that 'auto' finds")
    engine, machine = engines[0], requests[0].machine or engines[0].machine
    if machine.backend != engine.name:
        raise ArgumentError(f"the machine model is for the {machine.backend} back end, but this one is {engine.name}")
    memories = list(zip(nodes, identities))
    transport = selection.make_transport(mine.transport, team, engine, memories)
    engine.watch = transport.watch

    sharers = memories.count(memories[team.rank]) if engine.name == "cuda" else neighbours
    limits = [each.memory_limit for each in requests if each.memory_limit is not None]
    node_numbers = np.unique(nodes, return_inverse=True)[1].astype(np.int64)
    machine = replace(machine, card=engine.machine.card, emulates=all(each.emulates for each in requests))
    if requests[0].machine is None:
        machine = selection.with_transport(machine, transport.name)
    may_use_cpu = mine.backend == "auto" and engine.name == "cuda"
    on_host = _host_planners(team, threads, neighbours) if may_use_cpu else None
    return Planner(team, engine, transport, machine, node_numbers, sharers, min(limits, default=None), on_host)


def _host_planners(team: Team, threads: int, neighbours: int) -> Callable[[Planner], Planner]:
    """Gives the CPU's planner for a GPU's. The CPU's engine starts when it is first needed."""

    @cache
    def parts() -> tuple[Engine, Transport]:
        engine = selection.make_engine("cpu", None, 0, threads)
        return engine, selection.make_transport("mpi", team, engine, [])

    def on_host(gpu: Planner) -> Planner:
        engine, transport = parts()
        return Planner(team, engine, transport, engine.machine, gpu.nodes, neighbours, gpu.memory_limit)

    return on_host


_attribute_keys: list[int] = []  # a communicator carries its own default context, and closes it when it is freed
_world_context: list[Context] = []
_opening: dict[int | None, threading.Lock] = {}  # by communicator, so that ranks may open theirs in any order


def _carried_by(comm: Any) -> Context | None:
    """Runs on every call that names a communicator, so it skips the launcher's checks, which take microseconds."""
    if not _attribute_keys:
        return None
    mpi = sys.modules["mpi4py.MPI"]
    is_usable = isinstance(comm, mpi.Intracomm) and comm and not mpi.Is_finalized()
    return comm.Get_attr(_attribute_keys[0]) if is_usable else None


def context_for(comm: Any, operand: Any = None) -> Context:
    """A new default context takes the GPU that holds `operand`, if one does."""
    if comm is None and _world_context:
        return _world_context[0]
    if isinstance(comm, Context):
        return comm
    if known := _carried_by(comm):
        return known
    with _starting:
        _start_mpi()
        resolved = launcher.communicator(comm)
        if resolved and not _attribute_keys:
            _attribute_keys.append(resolved.Create_keyval(delete_fn=lambda comm, key, context: context.close()))
        lock = _opening.setdefault(resolved.handle if resolved else None, threading.Lock())
    with lock:
        context = _carried_by(resolved) if resolved else next(iter(_world_context), None)
        if context is None:
            context = Context(resolved, device=device_of(operand))
            if resolved:
                resolved.Set_attr(_attribute_keys[0], context)
        if comm is None:
            _world_context[:] = [context]
    return context


def communicator_of(comm: Any) -> Any:
    """The MPI communicator that a `comm` argument stands for, or None without MPI. It opens no context."""
    if context := opened_context_for(comm):
        return context._comm
    with _starting:
        _start_mpi()
        return launcher.communicator(comm)


def opened_context_for(comm: Any) -> Context | None:
    """Opens none, so one rank may ask alone."""
    if isinstance(comm, Context):
        return comm
    if comm is None and (_world_context or "mpi4py.MPI" not in sys.modules):
        return next(iter(_world_context), None)
    with _starting:
        return _carried_by(launcher.communicator(comm))


def local_context(operand: Any) -> Context:
    """The default context of this rank alone."""
    with _starting:
        if not (mpi := sys.modules.get("mpi4py.MPI")):
            _start_mpi()
            mpi = launcher.load_mpi()
    return context_for(mpi and mpi.COMM_SELF, operand)
