"""One rank's arrays and scalars, as specs, addresses and numbers. Nothing here communicates."""

import cmath
from collections.abc import Sequence
from numbers import Number
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.protocols import Engine
from distgemm.errors import ArgumentError, DistGemmError
from distgemm.problem.call import OUT, ROLES, ArraySpec, ScalarKinds
from distgemm.problem.operands import about
from distgemm.problem.subscripts import Contraction
from distgemm.runtime.adapters import ADAPTERS, current_streams
from distgemm.runtime.adapters.base import NeedsCopy, Reading

_FIRST_SCALE = ROLES.index("a_scale")


class Keywords(NamedTuple):
    """As the caller gave them, unchecked."""

    a_layout: Any
    b_layout: Any
    c_layout: Any
    out_layout: Any
    options: Any
    split: Any
    desc: Any = None
    is_gemm: bool = False
    is_redistribution: bool = False
    contraction: Contraction | None = None
    grouping: Any = None  # the form of a grouped product
    owners: Any = None  # of memory that it addresses beside the call's arrays


class Arguments:
    """The lists are by role. Scales that are plain numbers become part of alpha and of the gain.

    Under `reproducible` they become arrays instead, so that they round as the same scales in a GPU's memory do.
    """

    gain: complex = 1
    has_scales = False
    scales: tuple[complex | None, ...] = None, None, None  # the numbers that became arrays
    irregular_out: Any = None  # the caller's `out`, if the result goes to a copy of it first

    def __init__(self, arrays: Sequence[Any], alpha: Any, beta: Any, stream: Any, engine: Engine, options: Any) -> None:
        self.alpha: complex = read_scalar(alpha, "alpha", stream, engine)
        self.beta: complex | None = None if beta is None else read_scalar(beta, "beta", stream, engine)
        self.specs: list[ArraySpec | None] = [None] * len(ROLES)
        self.addresses = [0] * len(ROLES)
        self.owners: list[Any] = [None] * len(ROLES)  # keep the addresses valid
        self.places: list[int] = []  # of the roles that have an array
        specs, addresses, owners = self.specs, self.addresses, self.owners
        for place, array in enumerate(arrays):
            if array is None:
                continue
            if place >= _FIRST_SCALE and is_host_scalar(array):
                is_reproducible = getattr(options, "reproducible", False)
                array = self._take_scale(place, as_scalar(array, ROLES[place]), is_reproducible)
                if array is None:
                    continue
            self.places.append(place)
            try:
                specs[place], addresses[place], owners[place] = ADAPTERS[type(array)].read(array)
            except NeedsCopy as irregular:
                specs[place], addresses[place], owners[place] = regular_copy(irregular, stream, engine)
                if place == OUT:
                    self.irregular_out = irregular.array
            except DistGemmError as error:
                raise type(error)(f"{ROLES[place]}: {error}") from error.__cause__

    def _take_scale(self, place: int, factor: complex, is_reproducible: bool) -> Any:
        """The array that stands for the scale, if any."""
        self.has_scales = True
        if is_reproducible:
            self.scales = tuple(factor if each == place else old for each, old in enumerate(self.scales, _FIRST_SCALE))
            return np.array([factor + 0.0])
        if ROLES[place] == "d_scale":
            self.gain = factor
        else:
            self.alpha = _scaled(self.alpha, factor, ROLES[place])
        return None

    def lie_as(self, arrays: Sequence[Any]) -> bool:
        """Whether the arrays that were read are all used in place."""
        return all(map(is_, self.owners, arrays))

    @property
    def kinds(self) -> ScalarKinds:
        beta_is_zero = None if self.beta is None else self.beta == 0
        return ScalarKinds(self.alpha == 0, self.alpha == 1, beta_is_zero, self.gain == 1, self.has_scales)

    @property
    def scalars(self) -> tuple[complex, complex, complex]:
        """Alpha, beta, and the gain after the activation."""
        return self.alpha, 1 if self.beta is None else self.beta, self.gain


def regular_copy(irregular: NeedsCopy, stream: Any, engine: Engine) -> Reading:
    """A copy that follows the work on the call's stream."""
    handle = None if stream is None else engine.stream_handle(stream)
    if irregular.on_host and engine.device is not None:
        for each in current_streams() if handle is None else [handle]:
            engine.wait_for_stream(each)
    return irregular.adapter.regular_copy(irregular.array, handle)


def read_scalar(value: Any, name: str, stream: Any, engine: Engine) -> complex:
    """A value in a GPU's memory is read after the work on the call's stream."""
    if type(value) is float or (type(value) is int and -(2**63) < value < 2**63):
        return value
    if stream is not None and not is_host_scalar(value):
        engine.wait_for_stream(engine.stream_handle(stream))
    return as_scalar(value, name)


def as_scalar(value: Any, name: str) -> complex:
    with about(name):
        ADAPTERS[type(value)]  # refuses a mask or a unit
    try:
        number = complex(None if isinstance(value, str | bytes) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ArgumentError(f"{name} must be a number within the range of float64, not {value!r:.60}") from None
    return number if number.imag else number.real


def _scaled(alpha: complex, factor: complex, name: str) -> complex:
    product = alpha * factor
    is_regular = alpha and factor and cmath.isfinite(alpha) and cmath.isfinite(factor)
    if is_regular and not (product and cmath.isfinite(product)):
        raise ArgumentError(f"alpha times {name} ({alpha} · {factor}) leaves float64's range; scale an operand instead")
    return product


def is_host_scalar(value: Any) -> bool:
    return isinstance(value, int | Number | np.generic) or (isinstance(value, np.ndarray) and not value.ndim)
