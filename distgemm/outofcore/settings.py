"""The settings of a file job, and the words in which its resume record holds them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from distgemm.api.settings import SCALES, settings_with
from distgemm.layout.layouts import Layout
from distgemm.outofcore.files.raw import RawFlags
from distgemm.outofcore.files.registry import Locator
from distgemm.problem.call import Settings
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.options import TYPE_FIELDS, MatmulOptions

ROLES = ("a", "b", "c", "bias", *SCALES)


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """What a file job computes, from which files, and how."""

    inputs: Mapping[str, Locator]  # by role
    raw: Mapping[str, RawFlags]  # for the roles whose files the user can describe
    scalars: Mapping[str, complex | None]  # alpha, beta, and the scales that are not files
    options: MatmulOptions
    layouts: Mapping[str, Layout]  # by role; the job chooses those that are left out
    split: str | Mapping[str, int]
    output: Locator
    is_fortran: bool  # whether the output is column-major
    scratch: Path | None  # the folder for converted inputs, if not the output's
    verify: bool
    resume: bool
    progress: str  # one of progress.STYLES
    einsum: str | None = None  # the subscripts, if the product is a contraction

    def for_library(self, default_layouts: Mapping[str, Layout]) -> Settings:
        """The settings of one part's library call."""
        return settings_with({**default_layouts, **self.layouts}, self.options, self.split)

    def declared_type(self, field: str) -> ElementType | None:
        """The type that an option such as type_a names, if it is set."""
        dtype = getattr(self.options, field)
        return None if dtype is None else element_type(dtype)

    def transposition(self, role: str) -> str:
        """N, T or C, as in BLAS."""
        if getattr(self.options, f"conjugate_transpose_{role}", False):
            return "C"
        return "T" if getattr(self.options, f"transpose_{role}", False) else "N"

    def decisive(self) -> dict[str, str]:
        """All settings that say what the result is, by flag. Ranks, layouts, memory and kernels may change on resuming.

        Records since 0.1.0 hold these very words, so another spelling would refuse every job that was stopped before.
        """

        def real(locator: Locator) -> Locator:
            return locator._replace(path=Path(os.path.realpath(locator.path)))

        orders = {None: None, False: "row", True: "col"}
        values: dict[str, object] = dict.fromkeys(ROLES)
        values |= {role: real(locator) for role, locator in self.inputs.items()}
        values |= self.scalars
        values["einsum"] = self.einsum
        values |= {f"trans_{role}": self.transposition(role) for role in "ab"}
        for name in ("epilog", "compute_type", "fast_accum", "reproducible"):
            values[name] = getattr(self.options, name) or None
        values |= {name: self.declared_type(name) for name in TYPE_FIELDS}
        for role, raw in self.raw.items():
            fields = {"shape": raw.shape, "dtype": raw.dtype, "order": orders[raw.is_fortran], "offset": raw.offset}
            values |= {f"{role}_{field}": value for field, value in fields.items()}
        values |= {"output": real(self.output), "out_order": orders[self.is_fortran]}
        return {
            name.upper() if name in ("a", "b") else "--" + name.replace("_", "-"): str(value)
            for name, value in values.items()
            if value is not None
        }
