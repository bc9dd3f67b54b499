"""What one rank says about its call: everything that a plan depends on, and no data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from distgemm.errors import ArgumentError
from distgemm.layout.layouts import AXIS_NAMES, Layout, Replicated, whole_number
from distgemm.layout.view import View
from distgemm.problem.options import MatmulOptions
from distgemm.problem.subscripts import Contraction

_Value = TypeVar("_Value")


class ByRole(NamedTuple, Generic[_Value]):
    """One value for each array of a call."""

    a: _Value | None = None
    b: _Value | None = None
    c: _Value | None = None
    out: _Value | None = None
    bias: _Value | None = None
    a_scale: _Value | None = None
    b_scale: _Value | None = None
    d_scale: _Value | None = None


ROLES: tuple[str, ...] = ByRole._fields
OUT = ROLES.index("out")
_WHOLE = Replicated()
Split = str | tuple[int, ...]  # "auto", "tune", the name of the one split axis, or ranks along batch, m, n and k


class ArraySpec(NamedTuple):
    """An array without its address."""

    dtype: str
    itemsize: int
    view: View
    library: str = "numpy"
    device: int | None = None  # None for host memory
    conjugated: bool = False
    writable: bool = True

    @property
    def nbytes(self) -> int:
        return self.view.size * self.itemsize


@dataclass(frozen=True)
class Settings:
    """The keywords that a plan fixes."""

    a_layout: Layout = field(default_factory=Replicated)
    b_layout: Layout = field(default_factory=Replicated)
    c_layout: Layout = field(default_factory=Replicated)
    out_layout: Layout = field(default_factory=Replicated)
    options: MatmulOptions = field(default_factory=MatmulOptions)
    split: Split = "auto"
    contraction: Contraction | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.__reduce__())

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Without the hash, which holds for one process only."""
        layouts = self.a_layout, self.b_layout, self.c_layout, self.out_layout
        return Settings, (*layouts, self.options, self.split, self.contraction)

    def layout(self, role: str) -> Layout:
        layout: Layout = getattr(self, f"{role}_layout", _WHOLE)
        return layout


class ScalarKinds(NamedTuple):
    """The facts about a call's scalars that change its program."""

    alpha_is_zero: bool = False
    alpha_is_one: bool = True
    beta_is_zero: bool | None = None  # None: beta was left out
    gain_is_one: bool = True
    has_scales: bool = False


class Call(NamedTuple):
    settings: Settings
    specs: ByRole[ArraySpec]
    scalars: ScalarKinds = ScalarKinds()
    overlapping: tuple[str, ...] = ()  # inputs that share memory with `out`
    c_is_out: bool = False  # the same elements in the same places
    shares_factors: bool = False  # A and B start at one address, and may make a Gram product
    stated_sizes: tuple[int, ...] | None = None  # a descriptor's global ones
    alignments: tuple[tuple[str, int], ...] = ()  # in bytes, by the role of each array on a device
    is_redistribution: bool = False
    grouping: Any = None  # the form of a grouped product; other ranks get only its name

    def spec(self, role: str) -> ArraySpec | None:
        spec: ArraySpec | None = getattr(self.specs, role)
        return spec


def checked_layout(layout: Any, keyword: str) -> Layout:
    if not isinstance(layout, Layout):
        raise ArgumentError(f"{keyword} is {layout!r}; pass a layout such as Replicated() or Sharded('m')")
    return layout


def checked_settings(a: Any, b: Any, c: Any, out: Any, options: Any, split: Any) -> Settings:
    if not isinstance(options, MatmulOptions):
        raise ArgumentError(f"options is {options!r}; pass a MatmulOptions")
    layouts = {"a_layout": a, "b_layout": b, "out_layout": out, "c_layout": out if c is None else c}
    checked = {keyword: checked_layout(layout, keyword) for keyword, layout in layouts.items()}
    return Settings(**checked, options=options, split=checked_split(split), contraction=None)


def checked_split(split: Any) -> Split:
    if isinstance(split, str) and split in ("auto", "tune", *AXIS_NAMES):
        return split
    if not isinstance(split, Mapping) or not set(split) <= set(AXIS_NAMES):
        raise ArgumentError(
            f"split is {split!r}; use 'auto', 'tune', one of {AXIS_NAMES}, or a grid such as {{'m': 2, 'k': 4}}"
        )
    return tuple(whole_number(split.get(name, 1), f"split[{name!r}]", 1) for name in AXIS_NAMES)
