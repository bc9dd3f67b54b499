"""The communicator of an Array or of a call on Arrays, and errors that one rank finds for all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from distgemm.errors import ArgumentError
from distgemm.runtime.context import Context, communicator_of, context_for


def rank_and_size(comm: Any) -> tuple[int, int]:
    """It opens no context, so one rank may ask alone."""
    members = comm if isinstance(comm, Context) else communicator_of(comm)
    return (members.rank, members.size) if members else (0, 1)


def refuse(comm: Any, error: Exception) -> NoReturn:
    """Raises `error` here, and on the other ranks in their next call."""
    if rank_and_size(comm)[1] == 1:
        raise error
    context_for(comm)._dispatcher.refuse(error)


@contextmanager
def refusing(comm: Any) -> Iterator[None]:
    """Around work that does not communicate: its error is raised on every rank."""
    try:
        yield
    except Exception as error:
        refuse(comm, error)


def common_comm(owners: Sequence[Any], comm: Any) -> Any:
    """The `comm` for a call that names `comm`, or None, and whose Arrays were made with `owners`."""
    named = list(owners) if comm is None else [comm, *owners]
    if all(each is named[0] for each in named):
        return named[0]
    if any(communicator_of(each) != communicator_of(named[0]) for each in named):
        # Ranks whose own arguments are right wait on the widest of them, most likely the default one.
        widest = max(named, key=lambda each: (rank_and_size(each)[1], each is None, named.count(each)))
        remedy = "make them all with the same `comm`, and pass no other to the call"
        refuse(widest, ArgumentError(f"the Arrays and the call have different communicators; {remedy}"))
    contexts = [each for each in named if isinstance(each, Context)]
    if comm is None and len(set(contexts)) > 1:
        refuse(contexts[0], ArgumentError("the Arrays have different contexts; name the one to use with `comm`"))
    return contexts[0] if comm is None and contexts else named[0]
