"""What distgemm needs from an array library."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from distgemm.errors import UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec

Reading = tuple[ArraySpec, int, Any]  # the spec, the first element's address, and what keeps that valid


class Adapter:
    """Reads one library's arrays, and makes new ones.

    An array is read through a raw pointer, so its adapter must refuse it unless those bytes are all that it means.
    """

    library = ""  # the name in its specs
    exports_finished_arrays = False  # whether `export` must wait for the call's work
    note_written: Callable[[Any], None] | None = None  # tells the library that an array's elements change

    def claims(self, kind: type) -> bool:
        """Whether arrays of this class are this adapter's. It must not import the library."""
        raise TypeError(kind)

    def check_class(self, kind: type) -> None:
        """Refuses a claimed class that adds a meaning to its elements."""

    def read(self, array: Any) -> Reading:
        """Equal specs should be one object, which makes the plan cache's lookup cheap. Raises NeedsCopy."""
        raise TypeError(array)

    def identify(self, array: Any) -> tuple[int, Hashable]:
        """The address, and a key that is equal only where `read` would give equal specs. It may raise anything."""
        raise TypeError(type(array))

    def regular_copy(self, array: Any, stream: int | None) -> Reading:
        """A copy that `read` takes, of an array that it does not. None stands for the library's current stream."""
        raise TypeError(array)

    def allocate(self, spec: ArraySpec, stream: int) -> tuple[Any, int]:
        """A new dense array and its address. Device memory pools are ordered by stream. Raises MemoryError."""
        raise TypeError(spec)

    def export(self, array: Any, spec: ArraySpec) -> Any:
        """What the caller gets for a finished array from `allocate`."""
        return array

    def current_stream(self) -> int | None:
        """The stream on which the library is queueing work, or None if it uses no GPU."""
        return None

    def borrowed_memory(self, array: Any) -> object | None:
        """The object that keeps a host array's memory mapped, or None if that memory is certainly private."""
        return None


class NeedsCopy(Exception):
    """The elements of `array` cannot be addressed in place."""

    def __init__(self, adapter: Adapter, array: Any, on_host: bool) -> None:
        self.adapter, self.array, self.on_host = adapter, array, on_host


@lru_cache(maxsize=1024)
def spec_of(
    dtype: Any,
    shape: Shape,
    strides: Shape,
    unit: int,
    library: str,
    device: int | None,
    conjugated: bool,
    writable: bool,
) -> ArraySpec | None:
    """None unless the elements are native, and the strides whole elements. `unit` is one element's stride."""
    steps = [stride if extent > 1 else 0 for extent, stride in zip(shape, strides)]
    if unit > 1:
        if any(step % unit for step in steps) or not dtype.isnative:
            return None
        steps = [step // unit for step in steps]
    view = View(0, tuple(shape) or (1,), tuple(steps) or (0,))
    return ArraySpec(_name_of(dtype), dtype.itemsize, view, library, device, conjugated, writable)


@lru_cache(maxsize=64)
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(maxsize=1024)
def respecified(spec: ArraySpec, library: str, writable: bool) -> ArraySpec:
    return spec._replace(library=library, writable=writable)


def refuse_own_arithmetic(kind: type, plain: type, hooks: tuple[str, ...], remedy: str) -> None:
    """Refuses a subclass of `plain` that overrides one of `hooks`. One that only adds attributes passes."""
    for each in kind.__mro__:
        if each not in plain.__mro__ and (overridden := [hook for hook in hooks if hook in vars(each)]):
            raise UnsupportedError(
                f"it is a {kind.__name__}, which has arithmetic of its own ({overridden[0]}), so a mask, a unit or "
                f"a sharding would be lost; {remedy}"
            )
