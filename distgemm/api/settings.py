"""`Settings` as the arguments of a public call, for the parts of distgemm that make such calls themselves."""

from collections.abc import Mapping
from typing import Any

from distgemm.layout.layouts import AXIS_NAMES, Layout, Replicated, Root
from distgemm.problem.call import Settings, checked_settings
from distgemm.problem.options import MatmulOptions

LAYOUT_ROLES = ("a", "b", "c", "out")
SCALES = ("a_scale", "b_scale", "d_scale")


def settings_with(layouts: Mapping[str, Layout], options: MatmulOptions, split: str | Mapping[str, int]) -> Settings:
    """The settings of a call that names these layouts, by role, and leaves the others out."""
    a, b, out = (layouts.get(role, Replicated()) for role in ("a", "b", "out"))
    return checked_settings(a, b, layouts.get("c"), out, options, split)


def keywords_of(settings: Settings) -> dict[str, Any]:
    """The keywords of `plan` that stand for these settings."""
    split = settings.split if isinstance(settings.split, str) else dict(zip(AXIS_NAMES, settings.split))
    layouts = {f"{role}_layout": settings.layout(role) for role in LAYOUT_ROLES}
    return {**layouts, "options": settings.options, "split": split}


def is_absent(settings: Settings, role: str, rank: int) -> bool:
    """Whether this rank passes None for the array."""
    layout = settings.layout(role)
    return isinstance(layout, Root) and layout.rank != rank
