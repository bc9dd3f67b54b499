"""What one rank's keywords and array specs come to, worked out once for all calls that share them."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

from distgemm.backends.protocols import Engine
from distgemm.comm.team import Team
from distgemm.errors import ArgumentError
from distgemm.ir.operations import BUFFER_ALIGNMENT
from distgemm.layout.overlap import share_memory
from distgemm.layout.view import View
from distgemm.problem.call import OUT, ROLES, ArraySpec, ByRole, Call, Settings, checked_layout, checked_settings
from distgemm.problem.descriptor import GemmDesc, describe
from distgemm.problem.options import transposes
from distgemm.runtime.adapters import adapter_for
from distgemm.runtime.adapters.cupy_arrays import CUPY
from distgemm.runtime.adapters.dlpack_arrays import DLPACK
from distgemm.runtime.arguments import Arguments, Keywords

Specs = Sequence[ArraySpec | None]  # by role
# The inputs that share memory with `out`, whether C is `out` itself, and whether A and B start at one address.
Aliasing = tuple[tuple[str, ...], bool, bool]
APART: Aliasing = (), False, False
_SMALLEST_GRAM = 128 * 128  # elements of a factor; no smaller product gains by being halved
_C = ROLES.index("c")
_geometry_of = attrgetter(*(field.name for field in fields(GemmDesc) if field.name not in ("alpha", "beta")))


def keywords_key(keywords: Keywords) -> tuple[Hashable, ...]:
    """Of all but the descriptor. It may turn out not to be hashable."""
    a, b, c, out, options, split, _, is_gemm, is_redistribution, contraction, _, _ = keywords
    split = tuple(split.items()) if isinstance(split, dict) else split
    return a, b, c, out, options, split, is_gemm, is_redistribution, contraction


def settings_of(keywords: Keywords) -> Settings:
    if keywords.is_redistribution:
        checked_layout(keywords.a_layout, "src")
        checked_layout(keywords.out_layout, "dst")
    settings = checked_settings(*keywords[:6])
    return replace(settings, contraction=keywords.contraction) if keywords.contraction else settings


def call_key(settings: Settings | None, desc: Any, arguments: Arguments) -> Hashable:
    """Equal for calls with one `CachedCall`. That keeps its settings and specs alive, so their ids stand for them."""
    alpha, beta = arguments.alpha, arguments.beta
    key: list[Hashable] = [id(settings), alpha == 0, alpha == 1, None if beta is None else beta == 0]
    key += arguments.gain == 1, arguments.has_scales, isinstance(desc, GemmDesc) and _geometry_of(desc)
    specs, addresses = arguments.specs, arguments.addresses
    for place in arguments.places:
        spec = specs[place]
        key += place, id(spec), spec.device is None or addresses[place] % BUFFER_ALIGNMENT  # type: ignore[union-attr]
    return tuple(key)


class CachedCall:
    """Only the addresses and the scalars' values are left to vary."""

    def __init__(
        self, keywords: Keywords, settings: Settings, arguments: Arguments, engine: Engine, team: Team, is_planned: bool
    ) -> None:
        """Without a plan, a descriptor's offsets count as part of the addresses, so that one program serves all."""
        self._settings, self.passed_specs = settings, arguments.specs
        self.keywords = keywords  # the first call's, which have to outlive a quick key with their identities
        specs: Specs = arguments.specs
        _check_locations(specs, arguments.places, engine)
        stated_sizes = None
        if keywords.is_gemm and not keywords.grouping:
            if not isinstance(desc := keywords.desc, GemmDesc):
                raise ArgumentError(f"desc is {desc!r}; pass a GemmDesc or a GroupedDesc")
            settings, specs = describe(desc, settings, specs, team.rank, team.size)
            stated_sizes = desc.m, desc.n, desc.k, desc.batch_count
        elif not (keywords.is_redistribution or keywords.contraction or keywords.grouping):
            for role, factor in zip("ab", arguments.owners):
                if getattr(factor, "ndim", None) == 0:  # whose spec is that of a vector
                    raise ArgumentError(f"{role}: it has no axes, but needs one or more; pass a number as alpha")

        self.specs = specs  # with their offsets
        self.shifts: list[tuple[int, str, int]] = []  # for each array: its place, its role, and bytes to skip
        shifted, alignments, libraries = list(specs), [], {}
        for place in arguments.places:
            if (spec := specs[place]) is None:
                continue
            dtype, itemsize, (offset, shape, strides), library, device, *facts = spec
            shift = 0 if is_planned else offset * itemsize
            if shift:
                shifted[place] = ArraySpec(dtype, itemsize, View(0, shape, strides), library, device, *facts)
            self.shifts.append((place, ROLES[place], shift))
            if device is not None:
                address = (arguments.addresses[place] + shift) | BUFFER_ALIGNMENT
                alignments.append((ROLES[place], address & -address))
                libraries[adapter_for(spec)] = True
            elif library == "torch":  # whose host tensors may be pinned
                libraries.setdefault(adapter_for(spec), False)
        self.call = Call(
            settings,
            ByRole(*shifted),
            arguments.kinds,
            stated_sizes=stated_sizes,
            alignments=tuple(alignments),
            is_redistribution=keywords.is_redistribution,
            grouping=keywords.grouping,
        )
        self.windows = _overlap_windows(specs, arguments.places)
        self.gram_distance = _gram_distance(specs[0], specs[1], settings)
        self.blocking = settings.options.blocking
        self.plans: dict[Aliasing, Any] = {}  # the plan cache's entries
        self._libraries = libraries if engine.device is not None else None  # whether each has an array on the device
        out = specs[OUT]
        self.out_adapter = out and adapter_for(out)
        self.note_written = self.out_adapter and self.out_adapter.note_written
        self.writes_to_host = out is not None and out.device is None and 0 not in out.view.shape

    def streams(self, stream: Any, engine: Engine) -> list[int]:
        """The stream for the call's work, then any others that it must follow."""
        libraries = self._libraries
        if stream is not None:
            handle = engine.stream_handle(stream)
            return [handle, DLPACK.current_stream() or 0] if libraries and libraries.get(DLPACK) else [handle]
        if libraries is None:
            return [0]
        found = []
        for adapter in libraries:
            if (current := adapter.current_stream()) is not None:
                found.append(current)
        return found or [CUPY.current_stream() or 0]

    def aliasing(self, addresses: Sequence[int]) -> Aliasing:
        overlapping: tuple[str, ...] = ()
        c_is_out, out_address = False, addresses[OUT]
        for place, low, high in self.windows:
            distance = addresses[place] - out_address
            if low < distance < high:
                spec, out = self.specs[place], self.specs[OUT]
                assert spec and out
                if place == _C and _is_same_array(spec, out, distance):
                    c_is_out = True
                elif share_memory(out.view, out.itemsize, spec.view, spec.itemsize, distance):
                    overlapping += (ROLES[place],)
        is_gram = addresses[1] - addresses[0] == self.gram_distance
        return (overlapping, c_is_out, is_gram) if overlapping or c_is_out or is_gram else APART


def _gram_distance(a: ArraySpec | None, b: ArraySpec | None, settings: Settings) -> int | None:
    """How many bytes after A's buffer B's would start in a Gram product. None if they cannot make one."""
    if not (a and b) or (size := a.view.size) < _SMALLEST_GRAM or size != b.view.size or a.device != b.device:
        return None
    flips = transposes(settings.options, "a") != transposes(settings.options, "b")
    if not settings.contraction and (a.view.strides == b.view.strides) != flips:
        return None
    return a.view.offset * a.itemsize - b.view.offset * b.itemsize


def _is_same_array(c: ArraySpec, out: ArraySpec, distance: int) -> bool:
    """Whether they have the same elements in the same places, if C's buffer starts `distance` bytes later."""
    if c is out:
        return not distance
    return (
        distance == (out.view.offset - c.view.offset) * out.itemsize
        and (c.dtype, c.device, c.conjugated) == (out.dtype, out.device, out.conjugated)
        and c.view[1:] == out.view[1:]
    )


def _overlap_windows(specs: Specs, places: list[int]) -> list[tuple[int, int, int]]:
    """For each input: its place, and between which distances from `out` the two would span common addresses."""
    windows: list[tuple[int, int, int]] = []
    if (out := specs[OUT]) is None:
        return windows
    low, high = out.view.span
    for place in places if low < high else ():
        if place != OUT and (spec := specs[place]):
            first, last = (low, high) if spec is out else spec.view.span
            if first < last:
                size = spec.itemsize
                windows.append((place, low * out.itemsize - last * size, high * out.itemsize - first * size))
    return windows


def _check_locations(specs: Specs, places: list[int], engine: Engine) -> None:
    for place in places:
        if (spec := specs[place]) and spec.device not in (None, engine.device) and spec.view.size:
            if engine.device is None:
                raise ArgumentError(f"{ROLES[place]} is on a GPU, but the back end is cpu; copy it to the host")
            raise ArgumentError(
                f"{ROLES[place]} is on GPU {spec.device}, but this rank's context uses GPU {engine.device}; allocate "
                f"it on the context's `device`, or pass comm=Context(device={spec.device})"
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
