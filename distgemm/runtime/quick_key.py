"""A key of a repeated call on one rank that costs less than reading the arguments."""

from collections.abc import Hashable, Sequence
from typing import Any

from distgemm.ir.operations import BUFFER_ALIGNMENT
from distgemm.runtime.adapters import ADAPTERS
from distgemm.runtime.arguments import Keywords

_PLAIN_NUMBERS = {int, float, complex, type(None)}


def quick_key(keywords: Keywords | None, arrays: Sequence[Any], alpha: Any, beta: Any) -> tuple[Hashable, list[int]]:
    """A key that is equal only for calls with one `CachedCall`, or None. Also the arrays' addresses, by role.

    A plan's keywords are left out. Others count by their identities, which needs them to be immutable and alive.
    """
    if type(alpha) not in _PLAIN_NUMBERS or type(beta) not in _PLAIN_NUMBERS:
        return None, []
    key: list[Hashable] = [alpha == 0, alpha == 1, beta and True]
    if keywords:
        if type(keywords.split) is not str:
            return None, []
        key += map(id, keywords)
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
