"""The short way through a planned call on one rank, for device arrays like those of an earlier call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from distgemm.model.call import OUT, ROLES
from distgemm.runtime.arrays import IDENTIFIERS
from distgemm.runtime.planner import Compiled
from distgemm.runtime.requests import Arguments, Request

_PLAIN_NUMBERS = {int, float, complex, type(None)}
_C = ROLES.index("c")


def glance(arrays: Sequence[Any], alpha: Any, beta: Any) -> tuple[Hashable, list[int]]:
    """A key that is equal for calls that need the same program if no input meets `out`, and the addresses."""
    if type(alpha) not in _PLAIN_NUMBERS or type(beta) not in _PLAIN_NUMBERS:
        return None, []
    key: list[Hashable] = [alpha == 0, alpha == 1, beta and True, arrays[_C] is arrays[OUT]]
    addresses = [0] * len(arrays)
    try:
        for place, array in enumerate(arrays):
            if array is not None:
                addresses[place], form = IDENTIFIERS[type(array)](array)
                key += place, form
    except Exception:  # the full reading of the arguments reports it, if it is an error at all
        return None, []
    return tuple(key), addresses


class Known(NamedTuple):
    compiled: Compiled
    request: Request
    windows: list[tuple[int, int, int]]
    blocking: bool

    @staticmethod
    def of(compiled: Compiled, arguments: Arguments, arrays: Sequence[Any], blocking: bool) -> "Known | None":
        """None if the call's program suits only its own addresses or data, or its arrays had to be copied."""
        request = arguments.request
        windows = [each for each in request.windows if each[0] != _C or arrays[_C] is not arrays[OUT]]
        known = Known(compiled, request, windows, blocking)
        is_as_passed = all(owner is array for owner, array in zip(arguments.owners, arrays))
        is_fixed = not (request.call.overlapping or compiled.guard)
        return known if is_as_passed and is_fixed and known.holds_for(arguments.addresses) else None

    def holds_for(self, addresses: list[int]) -> bool:
        out = addresses[OUT]
        for place, low, high in self.windows:  # noqa: SIM110 (a generator would double the time)
            if low < addresses[place] - out < high:
                return False
        return True
