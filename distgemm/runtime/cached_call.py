"""What one rank's keywords and array specs come to, worked out once for all calls that share them."""

from collections.abc import Hashable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from distgemm.backends.protocols import Engine
from distgemm.errors import ArgumentError
from distgemm.ir.operations import BUFFER_ALIGNMENT
from distgemm.layout.overlap import share_memory
from distgemm.problem.call import OUT, ROLES, ArraySpec, ByRole, Call, checked_layout, checked_settings
from distgemm.problem.descriptor import GemmDesc, describe
from distgemm.runtime.adapters import adapter_for
from distgemm.runtime.adapters.cupy_arrays import CUPY
from distgemm.runtime.adapters.dlpack_arrays import DLPACK
from distgemm.runtime.arguments import Arguments, Keywords

Specs = Sequence[ArraySpec | None]  # by role
Aliasing = tuple[tuple[str, ...], bool]  # the inputs that share memory with `out`, and whether C is `out` itself
APART: Aliasing = (), False
_C = ROLES.index("c")
_geometry_of = attrgetter(*(field.name for field in fields(GemmDesc) if field.name not in ("alpha", "beta")))


def keywords_key(keywords: Keywords) -> Hashable:
    split, desc = keywords.split, keywords.desc
    if type(split) is str and desc is None:
        return keywords
    return keywords._replace(
        split=tuple(split.items()) if isinstance(split, dict) else split,
        desc=_geometry_of(desc) if isinstance(desc, GemmDesc) else desc,
    )


def call_key(keywords: Hashable, arguments: Arguments) -> Hashable:
    """Equal for calls with one `CachedCall`. That keeps its specs alive, so their ids stand for them."""
    alpha, beta = arguments.alpha, arguments.beta
    key = [keywords, alpha == 0, alpha == 1, None if beta is None else beta == 0, arguments.gain == 1]
    key.append(arguments.has_scales)
    for spec, address in zip(arguments.specs, arguments.addresses):
        if spec is None:
            key.append(0)
        else:
            key += id(spec), spec.device is None or address % BUFFER_ALIGNMENT
    return tuple(key)


class CachedCall:
    """Only the addresses and the scalars' values are left to vary."""

    def __init__(
        self, keywords: Keywords, arguments: Arguments, engine: Engine, rank: int, ranks: int, keeps_offsets: bool
    ) -> None:
        """Unless `keeps_offsets`, a descriptor's offsets count as part of the addresses, so one plan serves all."""
        if keywords.is_redistribution:
            checked_layout(keywords.a_layout, "src")
            checked_layout(keywords.out_layout, "dst")
        settings, desc = checked_settings(*keywords[:6]), keywords.desc
        if keywords.is_gemm and not isinstance(desc, GemmDesc):
            raise ArgumentError(f"desc is {desc!r}; pass a GemmDesc")
        self.passed = specs = tuple(arguments.specs)
        _check_locations(specs, engine)
        if desc:
            settings, specs = describe(desc, settings, specs, rank, ranks)

        self.shifts: list[tuple[int, str, int]] = []  # for each array: its place, its role, and bytes to skip
        viewed, alignments = list(specs), []
        for place, spec in enumerate(specs):
            if spec is None:
                continue
            shift = 0 if keeps_offsets else spec.view.offset * spec.itemsize
            if shift:
                viewed[place] = spec._replace(view=spec.view._replace(offset=0))
            self.shifts.append((place, ROLES[place], shift))
            if spec.device is not None:
                address = (arguments.addresses[place] + shift) | BUFFER_ALIGNMENT
                alignments.append((ROLES[place], address & -address))
        self.call = Call(
            settings,
            ByRole(*viewed),
            arguments.kinds,
            stated_sizes=desc and (desc.m, desc.n, desc.k, desc.batch_count),
            alignments=tuple(alignments),
            is_redistribution=keywords.is_redistribution,
        )
        self.specs = specs  # with their offsets
        self.windows = _overlap_windows(specs)
        self.blocking = settings.options.blocking
        self.plans: dict[Aliasing, Any] = {}  # the plan cache's entries

        on_device = [adapter_for(spec) for spec in specs if spec and spec.device is not None]
        on_host = [adapter_for(spec) for spec in specs if spec and spec.library == "torch"]  # may be pinned
        self._libraries = list(dict.fromkeys(on_device + on_host)) if engine.device is not None else None
        self._follows_imports = DLPACK in on_device
        out = specs[OUT]
        self.out_adapter = out and adapter_for(out)
        self.writes_to_host = out is not None and out.device is None and out.view.size > 0

    def streams(self, stream: Any, engine: Engine) -> list[int]:
        """The stream for the call's work, then any others that it must follow."""
        if stream is not None:
            return [engine.stream_handle(stream), *([DLPACK.current_stream() or 0] if self._follows_imports else [])]
        if self._libraries is None:
            return [0]
        found = [handle for adapter in self._libraries if (handle := adapter.current_stream()) is not None]
        return found or [CUPY.current_stream() or 0]

    def aliasing(self, addresses: Sequence[int]) -> Aliasing:
        overlapping, c_is_out, out_address = [], False, addresses[OUT]
        for place, low, high in self.windows:
            distance = addresses[place] - out_address
            if low < distance < high:
                spec, out = self.specs[place], self.specs[OUT]
                assert spec and out
                if place == _C and _is_same_array(spec, out, distance):
                    c_is_out = True
                elif share_memory(out.view, out.itemsize, spec.view, spec.itemsize, distance):
                    overlapping.append(ROLES[place])
        return (tuple(overlapping), c_is_out) if overlapping or c_is_out else APART


def _is_same_array(c: ArraySpec, out: ArraySpec, distance: int) -> bool:
    """Whether they have the same elements in the same places, if C's buffer starts `distance` bytes later."""
    if c is out:
        return not distance
    return (
        distance == (out.view.offset - c.view.offset) * out.itemsize
        and (c.dtype, c.device, c.conjugated) == (out.dtype, out.device, out.conjugated)
        and c.view[1:] == out.view[1:]
    )


def _overlap_windows(specs: Specs) -> list[tuple[int, int, int]]:
    """For each input: its place, and between which distances from `out` the two would span common addresses."""
    out = specs[OUT]
    if out is None or not out.view.size:
        return []
    low, high = (end * out.itemsize for end in out.view.span)
    windows = []
    for place, spec in enumerate(specs):
        if spec and place != OUT and spec.view.size:
            first, last = spec.view.span
            windows.append((place, low - last * spec.itemsize, high - first * spec.itemsize))
    return windows


def _check_locations(specs: Specs, engine: Engine) -> None:
    for role, spec in zip(ROLES, specs):
        if spec and spec.device not in (None, engine.device) and spec.view.size:
            if engine.device is None:
                raise ArgumentError(f"{role} is on a GPU, but the back end is cpu; copy it to the host")
            raise ArgumentError(
                f"{role} is on GPU {spec.device}, but this rank's context uses GPU {engine.device}; allocate it "
                f"on the context's `device`, or pass comm=Context(device={spec.device})"
            )


def check_against_plan(specs: Specs, planned: Specs, is_flat: bool) -> None:
    for role, spec, old in zip(ROLES, specs, planned):
        if spec and spec.view.size and not old and role in ("a", "b"):
            raise ArgumentError(f"{role} was None when the plan was made; make another plan")
        if old and old.view.size and not spec and role not in ("c", "out"):
            raise ArgumentError(f"{role} is missing; the plan was made with it, and keeps no operand")
        if spec and old and (spec.dtype != old.dtype or (not is_flat and spec.view.shape != old.view.shape)):
            raise ArgumentError(
                f"{role} is {spec.dtype} of shape {spec.view.shape}, but the plan was made for {old.dtype} of "
                f"shape {old.view.shape}; make another plan"
            )
