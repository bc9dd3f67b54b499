"""`GemmDesc`, and the strided views that it describes in flat buffers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any

from distgemm.errors import ArgumentError, DistGemmError
from distgemm.layout.indices import Shape, even_sizes
from distgemm.layout.layouts import Root, Sharded, whole_number
from distgemm.layout.view import View, merge_axes
from distgemm.problem.axes import axis_names
from distgemm.problem.call import ArraySpec, ByRole, Settings
from distgemm.problem.operands import about
from distgemm.problem.options import transposes

MATRIX_AXES = {"a": ("m", "k"), "b": ("k", "n"), "c": ("m", "n"), "out": ("m", "n")}
C_LIBRARY = "c"  # of a spec that stands for a pointer
# For each role, the fields that may give its leading dimension, its offset and its stride. D's follow C's.
_FIELDS = {
    role: [tuple(map(pattern.format, letters)) for pattern in ("ld{}", "{}_offset", "{}_stride")]
    for role, letters in zip(MATRIX_AXES, ("a", "b", "c", "dc"))
}
_CHOICES = ("trans_a", ("N", "T", "C")), ("trans_b", ("N", "T", "C")), ("order", ("row", "col"))


@dataclass(frozen=True)
class GemmDesc:
    """A strided-batched product in flat buffers.

    m, n, k and `batch_count` are global. Leading dimensions, offsets and strides count elements and
    describe this rank's own piece. A stride of 0 shares one matrix; D's unset fields follow C's.
    """

    m: int
    n: int
    k: int
    _: KW_ONLY
    alpha: complex = 1
    beta: complex = 0
    trans_a: str = "N"
    trans_b: str = "N"
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    ldd: int | None = None
    a_offset: int = 0
    b_offset: int = 0
    c_offset: int = 0
    d_offset: int | None = None
    a_stride: int | None = None
    b_stride: int | None = None
    c_stride: int | None = None
    d_stride: int | None = None
    batch_count: int = 1
    order: str = "row"

    def __post_init__(self) -> None:
        # The other fields differ from rank to rank, so the call checks them, where all hear of an error.
        for field in ("m", "n", "k", "batch_count"):
            value = getattr(self, field)
            if type(value) is not int or not 0 <= value < 2**63:
                object.__setattr__(self, field, whole_number(value, field))
        for field, choices in _CHOICES:
            value = getattr(self, field)
            if type(value) is not str or value not in choices:
                object.__setattr__(self, field, _choice(value, field, choices))


def _choice(value: object, field: str, choices: tuple[str, ...]) -> str:
    """The choice that `value` spells, in either case."""
    for choice in choices:
        if choice.lower() == str(value).lower():
            return choice
    raise ArgumentError(f"{field} is {value!r}; use one of {', '.join(choices)}")


def stored_shape(desc: GemmDesc, role: str) -> Shape:
    if role == "a":
        return (desc.batch_count, desc.m, desc.k) if desc.trans_a == "N" else (desc.batch_count, desc.k, desc.m)
    if role == "b":
        return (desc.batch_count, desc.k, desc.n) if desc.trans_b == "N" else (desc.batch_count, desc.n, desc.k)
    return desc.batch_count, desc.m, desc.n


def describe(
    desc: GemmDesc, settings: Settings, specs: Sequence[ArraySpec | None], rank: int, ranks: int
) -> tuple[Settings, ByRole[ArraySpec]]:
    """A `gemm` call as the `matmul` call on three-axis views that it stands for."""
    settings, viewed = _described_settings(desc, settings, ranks), list(specs)
    for place, role in enumerate(MATRIX_AXES):  # they are the first roles
        spec, layout = specs[place], settings.layout(role)
        try:
            shape = layout._local_shape(stored_shape(desc, role), rank, ranks)
            if spec is None and role == "out" and all(shape):
                raise ArgumentError(f"neither c nor d was passed, but this rank's part is {shape}")
            if spec is not None:
                # As with MPI's collectives, a pointer that only the root needs may be anything elsewhere.
                is_elsewhere = type(layout) is Root and layout.rank != rank
                is_placeholder = is_elsewhere and (not spec.view.size or spec.library == C_LIBRARY)
                viewed[place] = None if is_placeholder else _view_into(spec, desc, role, shape)
        except DistGemmError as error:
            raise type(error)(f"{_letter(role)}: {error}") from None
    return settings, ByRole(*viewed)


def local_shape(desc: GemmDesc, settings: Settings, role: str, rank: int, ranks: int) -> Shape:
    return _described_settings(desc, settings, ranks).layout(role)._local_shape(stored_shape(desc, role), rank, ranks)


def _letter(role: str) -> str:
    return "d" if role == "out" else role


def _described_settings(desc: GemmDesc, settings: Settings, ranks: int) -> Settings:
    """With the descriptor's transposes, numbered axes and, on several ranks, the sizes of all shards."""
    settings, has_shards = _transposed_settings(settings, desc.trans_a, desc.trans_b)
    return replace(settings, **_sized_layouts(desc, settings, ranks)) if has_shards and ranks > 1 else settings


@lru_cache(maxsize=256)
def _transposed_settings(settings: Settings, trans_a: str, trans_b: str) -> tuple[Settings, bool]:
    """The settings that every descriptor with these transposes has, and whether a layout is Sharded."""
    options = settings.options
    if transposes(options, "a") or transposes(options, "b"):
        raise ArgumentError("transposes come from the GemmDesc's trans_a and trans_b; leave them out of options")
    options = replace(
        options,
        transpose_a=trans_a == "T",
        transpose_b=trans_b == "T",
        conjugate_transpose_a=trans_a == "C",
        conjugate_transpose_b=trans_b == "C",
    )
    layouts = {}
    for role in MATRIX_AXES:
        with about(_letter(role)):
            layouts[f"{role}_layout"] = settings.layout(role)._numbered(3, _names(role, trans_a, trans_b))
    has_shards = any(isinstance(layout, Sharded) for layout in layouts.values())
    return Settings(**layouts, options=options, split=settings.split, contraction=None), has_shards


def _names(role: str, trans_a: str, trans_b: str) -> dict[str, int]:
    return axis_names(*MATRIX_AXES[role], 3, {"a": trans_a, "b": trans_b}.get(role, "N") != "N", True)


def _sized_layouts(desc: GemmDesc, settings: Settings, ranks: int) -> dict[str, Any]:
    """A flat buffer does not show its shape, so a shard without sizes follows one that has them."""
    sharded_on, sizes = {}, {}
    for role in MATRIX_AXES:
        if isinstance(layout := settings.layout(role), Sharded):
            name = next(name for name, axis in _names(role, desc.trans_a, desc.trans_b).items() if axis == layout.axis)
            if layout.sizes is None:
                sharded_on[role] = name, int(layout.axis)
            else:
                sizes[name] = layout.sizes
    return {
        f"{role}_layout": Sharded(axis, sizes.get(name, even_sizes(stored_shape(desc, role)[axis], ranks)))
        for role, (name, axis) in sharded_on.items()
    }


def _field(desc: GemmDesc, names: tuple[str, ...], default: int) -> tuple[str, int]:
    """The name and value of the first of these fields that is set."""
    for name in names:
        if (value := getattr(desc, name)) is not None:
            return name, value if type(value) is int and 0 <= value < 2**63 else whole_number(value, name)
    return names[0], default


def _view_into(buffer: ArraySpec, desc: GemmDesc, role: str, shape: Shape) -> ArraySpec:
    flat = buffer.view if len(buffer.view.shape) == 1 else merge_axes([buffer.view])[0]
    if len(flat.shape) > 1 and flat.size:
        raise ArgumentError(
            f"an array of shape {buffer.view.shape} and strides {buffer.view.strides} is not a flat buffer; "
            "pass the array that it is a view of, or use matmul"
        )
    lds, offsets, batch_strides = _FIELDS[role]
    batch, rows, columns = shape
    slow, fast = (rows, columns) if desc.order == "row" else (columns, rows)
    ld_name, ld = _field(desc, lds, fast)
    if ld < fast:
        raise ArgumentError(
            f"{ld_name} is {ld}, but a {desc.order}-major {rows} x {columns} matrix needs at least {fast}"
        )
    (_, offset), (_, stride) = _field(desc, offsets, 0), _field(desc, batch_strides, ld * slow)
    view = View(offset, shape, (stride, ld, 1) if desc.order == "row" else (stride, 1, ld))
    if view.size and view.span[1] > buffer.view.size:
        is_null = buffer.library == C_LIBRARY and not buffer.view.size
        given = "the pointer is NULL" if is_null else f"the buffer has {buffer.view.size} elements"
        raise ArgumentError(
            f"{given}, but {batch} matrices of {rows} x {columns} at offset {offset}, leading dimension {ld} and "
            f"stride {stride} need {view.span[1]}"
        )
    step = flat.strides[0] if flat.size > 1 else 1
    strides = tuple([step * each if extent > 1 else 0 for extent, each in zip(shape, view.strides)])
    return ArraySpec(buffer.dtype, buffer.itemsize, View(flat.offset + step * offset, shape, strides), *buffer[3:])
