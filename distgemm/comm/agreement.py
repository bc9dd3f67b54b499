"""The one small message that begins every collective call: do the ranks make the same call, and is it planned?

The ranks' statements are combined by bitwise AND. Each value is sent beside its complement, so a bit on which two
ranks differ is 0 in both, and a rank abstains by sending ones.
"""

import struct
from enum import IntEnum
from functools import lru_cache

from distgemm.comm.team import Team
from distgemm.errors import ArgumentError
from distgemm.problem.operands import unanimous

# All that must be equal on every rank, apart from the `Call`, whose parts are compared when it is compiled.
_NAMES = "the call", "alpha (with any scalar scales)", "beta", "d_scale", "a_scale", "b_scale", "d_scale"
Values = tuple[complex | None, ...]  # as in _NAMES; None abstains
NO_VALUES: Values = (None,) * (len(_NAMES) - 1)
_BETA = _NAMES.index("beta")
_VALUE = struct.Struct("<2d")
_VALUE_BITS = 8 * _VALUE.size
_ALL_BITS = _VALUE_BITS * len(_NAMES)
_ONES, _WORD = (1 << _ALL_BITS) - 1, (1 << 64) - 1
_MESSAGE_BYTES = 2 * _ALL_BITS // 8 + 16


class Intent(IntEnum):
    """Which kind of call a rank makes. A call of a plan states the plan's serial number, which is positive."""

    PRODUCT = 0
    REDISTRIBUTE = -1
    PLANNING = -2
    CHECK = -3


# Flags that any one rank raises for all.
ERROR = 1
RELEASED_WORKSPACE = 2
SHARED_OUTPUT = 4  # `out` lies in memory that other processes can map
OFF_MAIN_THREAD = 8
CALLS_OVERLAPPED = 16
HAS_C = 32
CAPTURED = 64  # into a CUDA graph
_BETA_UNSET, _BETA_NOT_ZERO, _BETA_NOT_ONE = 128, 256, 512


def agree(team: Team, intent: int, values: Values, flags: int, slots: int, error: Exception | None) -> tuple[int, int]:
    """The flags of any rank and the cache slots of all. An error or a disagreement is raised on every rank."""
    stated = (intent, *values)
    beta = stated[_BETA]
    flags |= _BETA_UNSET if beta is None else _BETA_NOT_ZERO * (beta != 0) | _BETA_NOT_ONE * (beta != 1)
    flags |= ERROR * (error is not None)
    message = (_encoded(stated) << 64 | flags ^ _WORD) << 64 | slots
    combined = team.intersect(message, _MESSAGE_BYTES, "the start of a call")
    slots, flags, bits = combined & _WORD, ~combined >> 64 & _WORD, combined >> 128
    is_same = (bits | bits >> _ALL_BITS) & _ONES == _ONES
    misses_default = flags & _BETA_UNSET and flags & (_BETA_NOT_ONE if flags & HAS_C else _BETA_NOT_ZERO)
    if (flags & ERROR or misses_default or not is_same) and not flags & CALLS_OVERLAPPED:
        _explain(team, stated, int(bool(flags & HAS_C)), error)
    return flags, slots


@lru_cache(maxsize=256)
def _encoded(values: Values) -> int:
    bits = abstained = 0
    for value in values:
        bits, abstained = bits << _VALUE_BITS, abstained << _VALUE_BITS
        if value is None:
            abstained |= (1 << _VALUE_BITS) - 1
        else:
            bits |= int.from_bytes(_VALUE.pack(value.real + 0.0, value.imag + 0.0))  # −0 becomes 0
    return (bits | abstained) << _ALL_BITS | bits ^ _ONES | abstained


def _explain(team: Team, stated: Values, default_beta: int, error: Exception | None) -> None:
    """Raises whatever is wrong. NaNs with other bits are not."""

    def report() -> list[str | None]:
        if error:
            raise error
        intent, *values = stated
        assert intent is not None
        values[_BETA - 1] = default_beta if values[_BETA - 1] is None else values[_BETA - 1]
        return [_name_of(int(intent.real)), *(None if each is None else repr(complex(each) + 0) for each in values)]

    for name, everyone in zip(_NAMES, zip(*team.allgather_checked(report, "the start of a call"))):
        unanimous(everyone, name)


def _name_of(intent: int) -> str:
    names = {0: "a product", -1: "redistribute", -2: "making a plan", -3: "another call"}
    return names.get(intent, f"a call of plan {intent}")


def overlap_error() -> ArgumentError:
    return ArgumentError(
        "two threads called distgemm on one context at the same time, so the ranks' calls may pair up wrongly, and "
        "the context cannot be used again; give each thread a Context of its own"
    )
