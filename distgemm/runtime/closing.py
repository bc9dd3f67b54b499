"""How contexts end: when they are closed, when Python exits, and when the host finalises MPI."""

import atexit
import os
import sys
import warnings
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any

from distgemm.comm import lifetime
from distgemm.comm.team import Team
from distgemm.runtime.dispatcher import Dispatcher

# In the order of opening, which is the same on all ranks: NCCL's communicators must be destroyed in step.
_open_dispatchers: "weakref.WeakValueDictionary[object, Dispatcher]" = weakref.WeakValueDictionary()
_open_teams: dict[Team, None] = {}  # also of contexts that were dropped unclosed
_reminders: "weakref.WeakKeyDictionary[Dispatcher, Any]" = weakref.WeakKeyDictionary()


def prepare(ranks: int) -> None:
    """Comes before a context's first wait, since one that fails to open must not hang at the end either."""
    _close_all_at_exit()
    if ranks > 1:
        _close_all_at_finalize()


def note_opened(dispatcher: Dispatcher) -> None:
    _open_dispatchers[object()] = dispatcher
    reminder = _reminders[dispatcher] = weakref.finalize(dispatcher, _warn_unclosed)
    reminder.atexit = False
    if dispatcher.team.size > 1:
        _open_teams[dispatcher.team] = None


def _warn_unclosed() -> None:
    message = "a distgemm Context was dropped unclosed, and keeps its communicators; call close(), or use `with`"
    warnings.warn(message, ResourceWarning, stacklevel=1)


def close(dispatcher: Dispatcher, error: BaseException | None) -> None:
    """The other ranks hear that this one has left before NCCL's communicators go, which may wait for them."""
    if dispatcher.closed:
        return
    team, engine, transport = dispatcher.team, dispatcher.engine, dispatcher.planner.transport
    try:
        if not team.failure:
            dispatcher.synchronize()
    finally:
        dispatcher.closed = True
        _reminders.pop(dispatcher).detach()
        dispatcher.cache.clear()
        _open_teams.pop(team, None)
        team.close(error)
        previous = engine.enter()
        try:
            transport.close()
            if team.failure and transport.name == "mpi":
                lifetime.keep(dispatcher)  # MPI cannot call off a transfer that has begun
            else:
                engine.close()
        finally:
            engine.leave(previous)


def _close_all(is_exit: bool) -> None:
    """A context of one rank needs no MPI, and may outlive it."""
    error = getattr(sys, "last_value", None) if is_exit else None
    with ExitStack() as stack:  # runs last to first, and all of it whatever fails
        if (mpi := sys.modules.get("mpi4py.MPI")) and not mpi.Is_finalized():
            stack.callback(lifetime.wind_down)
        for team in _open_teams:
            stack.callback(team.close, error)
        for dispatcher in reversed(list(_open_dispatchers.values())):
            if is_exit or dispatcher.team.size > 1:
                stack.callback(close, dispatcher, error)


@cache
def _close_all_at_exit() -> None:
    process = os.getpid()  # a forked child must not speak for this rank
    atexit.register(lambda: _close_all(is_exit=True) if os.getpid() == process else None)


@cache
def _close_all_at_finalize() -> None:
    """MPI_Finalize first deletes the attributes of COMM_SELF, also when a C or Fortran host calls it."""
    from mpi4py import MPI

    def finalize(*_: object) -> None:
        try:
            _close_all(is_exit=False)
        finally:
            if lifetime.has_failed():
                MPI.COMM_WORLD.Abort(1)

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=finalize), True)
