"""Contexts inside a host program, whose MPI is neither started, changed nor finalised here."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from distgemm.capi.structs import NO_COMM
from distgemm.cluster import launcher
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.problem.operands import unanimous
from distgemm.runtime.context import Context

_Value = TypeVar("_Value")
_handlers_lock = threading.Lock()


def _mpi_library() -> ctypes.CDLL | None:
    """The MPI library that the host has loaded, if any."""
    if hasattr(everything := ctypes.CDLL(None), "MPI_Initialized"):
        return everything
    # It may have come with a plug-in. mpi4py takes the MPI whose symbols are global, so they are made so.
    for path in dict.fromkeys(re.findall(r"/.*/libmpi[^/]*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M)):
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_GLOBAL), "MPI_Initialized"):
                return library
    return None


def runs_mpi() -> bool:
    started, ended = ctypes.c_int(), ctypes.c_int()
    if library := _mpi_library():
        library.MPI_Initialized(ctypes.byref(started))
        library.MPI_Finalized(ctypes.byref(ended))
    return bool(started.value and not ended.value)


@cache
def mpi() -> Any:
    """mpi4py on the host's MPI, which must be running."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        # By default the import would also make errors on the host's MPI_COMM_WORLD silent.
        mpi4py.rc(initialize=False, finalize=False, errors="default")
    remedy = "build it for the host's, with `MPICC=mpicc pip install --force-reinstall --no-binary mpi4py mpi4py`"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(f"mpi4py cannot use the host's MPI library ({error}); {remedy}") from error
    if not MPI.Is_initialized():
        raise UnsupportedError(f"mpi4py has loaded another MPI library than the host's; {remedy}")
    return MPI


@contextmanager
def _errors_returned() -> Iterator[None]:
    """Makes MPI return errors meanwhile. It reports a bad handle to one of these two, which as a rule ends the job."""
    handlers = [(comm, comm.Get_errhandler()) for comm in (mpi().COMM_WORLD, mpi().COMM_SELF)]
    for comm, _ in handlers:
        comm.Set_errhandler(mpi().ERRORS_RETURN)
    try:
        yield
    finally:
        for comm, handler in handlers:
            comm.Set_errhandler(handler)
            handler.Free()


def communicator(handle: int) -> Any:
    """The mpi4py communicator of a Fortran handle, or None for this process alone."""
    if handle == NO_COMM:
        return None
    if not runs_mpi():
        raise ArgumentError("MPI is not running; call between MPI_Init and MPI_Finalize, or pass DISTGEMM_NO_COMM")
    with _handlers_lock, _errors_returned(), suppress(mpi().Exception):
        comm = mpi().Comm.f2py(handle)
        if comm != mpi().COMM_NULL and not comm.Is_inter():
            return mpi().Intracomm(comm)
    raise ArgumentError(f"comm is {handle}; pass MPI_Comm_c2f() of an intracommunicator that this rank is part of")


def open_context(comm: Any, current_device: int, **keywords: Any) -> Context:
    """A new context on `comm`. It takes the GPU that the host has chosen for this thread, unless keywords object."""
    backend = keywords.get("backend", "auto")
    is_on_cpu = (os.environ.get("DISTGEMM_BACKEND", "").lower() if backend == "auto" else backend) == "cpu"
    if keywords.get("device") is None and current_device >= 0 and not is_on_cpu:
        keywords["device"] = current_device
    if comm is None and runs_mpi():
        comm = mpi().COMM_SELF
    earlier = launcher.without_mpi.set(comm is None)
    try:
        context = Context(comm, **keywords)
    finally:
        launcher.without_mpi.reset(earlier)
    if context.size > 1:
        context._dispatcher.team.comm.Set_errhandler(mpi().ERRORS_RETURN)
    return context


def run_on_all_ranks(context: Context, work: Callable[[], _Value], **common: Any) -> _Value:
    """This rank's result of `work`. If that fails anywhere, or `common` differs, every rank raises the error."""
    results = []

    def attempt() -> dict[str, Any]:
        results.append(work())
        return common

    everyone = context._dispatcher.together(attempt)
    for name in common:
        unanimous([each[name] for each in everyone], name)
    return results[0]


def stream_for(context: Context, stream: int) -> int | None:
    """A `cudaStream_t` as `stream=`. NULL is CUDA's default stream, not CuPy's current one, and none on the CPU."""
    return stream if stream or context.device is not None else None


def note(text: str) -> None:
    """Prints a line to standard error, in one write, so that the ranks' lines do not mix."""
    with suppress(OSError):
        os.write(2, f"distgemm: {text}\n".encode(errors="replace"))


def end_job() -> None:
    if runs_mpi():
        mpi().COMM_WORLD.Abort(1)
