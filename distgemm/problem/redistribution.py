"""The global move that the ranks' `redistribute` calls describe together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.distribution import Holding
from distgemm.layout.layouts import Sharded
from distgemm.problem.call import Call
from distgemm.problem.elements import element_type, opaque_type
from distgemm.problem.operands import (
    Operand,
    about,
    axis_count,
    local_refs,
    numbered,
    read_distribution,
    simplest_holding,
    unanimous,
)
from distgemm.problem.result import Result, place_result


@dataclass(frozen=True)
class Redistribution:
    source: Operand
    result: Result

    @property
    def inputs(self) -> list[Operand]:
        return [self.source]


def build_redistribution(calls: Sequence[Call], has_device: bool) -> Redistribution:
    """The array has the role of A in each call."""
    specs = [call.spec("a") for call in calls]
    with about("x"):
        ndim = axis_count(specs)
        if not ndim:
            raise ArgumentError("no rank passed an array with at least one axis")
        sources = numbered([call.settings.a_layout for call in calls], ndim, {})
        distribution = simplest_holding(read_distribution(sources, specs))
        name = unanimous([spec and spec.dtype for spec in specs], "the type")
        try:
            type_ = element_type(name, "its type")
        except UnsupportedError:
            if distribution.holding is Holding.ADDENDS:
                raise UnsupportedError(
                    f"addends of {name} cannot be summed; use float64, int32 or a narrower type"
                ) from None
            type_ = opaque_type(_moved_dtype(str(name)))
    source = Operand("a", distribution, local_refs("a", specs, type_, has_device), type_, type_)

    with about("dst"):
        dests = numbered([call.settings.out_layout for call in calls], ndim, {})
        old, new = sources[0], dests[0]
        if isinstance(old, Sharded) and isinstance(new, Sharded) and old.axis == new.axis and not new.sizes:
            dests = [Sharded(new.axis, distribution.lengths[int(new.axis)].tolist())] * len(calls)
        return Redistribution(source, place_result(calls, dests, distribution.shape, type_, has_device))


def _moved_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:  # a structured type, or one that only another library knows
        raise UnsupportedError(f"arrays of {name} cannot be moved; use a numeric type of at most 16 bytes") from None
