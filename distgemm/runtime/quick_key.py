"""A key of a planned call on one rank that costs less than reading the arguments. It serves arrays on the GPU."""

from collections.abc import Hashable, Sequence
from typing import Any

from distgemm.ir.operations import BUFFER_ALIGNMENT
from distgemm.runtime.adapters import ADAPTERS

_PLAIN_NUMBERS = {int, float, complex, type(None)}


def quick_key(arrays: Sequence[Any], alpha: Any, beta: Any) -> tuple[Hashable, list[int]]:
    """A key that is equal only for calls with one `CachedCall`, or None. Also the arrays' addresses, by role."""
    if type(alpha) not in _PLAIN_NUMBERS or type(beta) not in _PLAIN_NUMBERS:
        return None, []
    key: list[Hashable] = [alpha == 0, alpha == 1, beta and True]
    addresses = [0] * len(arrays)
    try:
        for place, array in enumerate(arrays):
            if array is not None:
                address, geometry = ADAPTERS[type(array)].identify(array)
                addresses[place] = address
                key += place, address % BUFFER_ALIGNMENT, geometry
    except Exception:  # reading the arguments in full reports it, if it is an error at all
        return None, []
    return tuple(key), addresses
