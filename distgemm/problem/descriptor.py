"""`GemmDesc`, and the strided views that it describes in flat buffers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape, even_sizes
from distgemm.layout.layouts import Layout, Root, Sharded, whole_number
from distgemm.layout.view import View, merge_axes
from distgemm.problem.axes import axis_names
from distgemm.problem.call import ROLES, ArraySpec, ByRole, Settings
from distgemm.problem.operands import about

MATRIX_AXES = {"a": ("m", "k"), "b": ("k", "n"), "c": ("m", "n"), "out": ("m", "n")}
C_LIBRARY = "c"  # of a form that stands for a pointer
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
    rows, columns = (getattr(desc, name) for name in MATRIX_AXES[role])
    transposed = getattr(desc, f"trans_{role}", "N") != "N"
    return (desc.batch_count, columns, rows) if transposed else (desc.batch_count, rows, columns)


def describe(
    desc: GemmDesc, settings: Settings, specs: Sequence[ArraySpec | None], rank: int, ranks: int
) -> tuple[Settings, ByRole[ArraySpec]]:
    """A `gemm` call as the `matmul` call on three-axis views that it stands for."""
    options = settings.options
    if any(getattr(options, f"{kind}_{role}") for kind in ("transpose", "conjugate_transpose") for role in "ab"):
        raise ArgumentError("transposes come from the GemmDesc's trans_a and trans_b; leave them out of options")
    options = replace(
        options,
        transpose_a=desc.trans_a == "T",
        transpose_b=desc.trans_b == "T",
        conjugate_transpose_a=desc.trans_a == "C",
        conjugate_transpose_b=desc.trans_b == "C",
    )
    layouts = _sized_layouts(desc, settings, ranks)
    viewed = list(specs)
    for role, layout in layouts.items():
        spec = specs[ROLES.index(role)]
        with about("d" if role == "out" else role):
            shape = layout._local_shape(stored_shape(desc, role), rank, ranks)
            if spec is None and role == "out" and all(shape):
                raise ArgumentError(f"neither c nor d was passed, but this rank's part is {shape}")
            if spec is not None:
                # As with MPI's collectives, a pointer that only the root needs may be anything elsewhere.
                is_absent = not spec.view.size or spec.library == C_LIBRARY
                is_placeholder = isinstance(layout, Root) and layout.rank != rank and is_absent
                viewed[ROLES.index(role)] = None if is_placeholder else _view_into(spec, desc, role, shape)
    keywords = {f"{role}_layout": layout for role, layout in layouts.items()}
    return Settings(**keywords, options=options, split=settings.split), ByRole(*viewed)


def local_shape(desc: GemmDesc, settings: Settings, role: str, rank: int, ranks: int) -> Shape:
    return _sized_layouts(desc, settings, ranks)[role]._local_shape(stored_shape(desc, role), rank, ranks)


def _sized_layouts(desc: GemmDesc, settings: Settings, ranks: int) -> dict[str, Layout]:
    """A flat buffer does not show its shape, so a shard without sizes follows one that has them."""
    layouts, sharded_on, sizes = {}, {}, {}
    for role, (rows, columns) in MATRIX_AXES.items():
        names = axis_names(rows, columns, 3, getattr(desc, f"trans_{role}", "N") != "N", True)
        with about("d" if role == "out" else role):
            layout = layouts[role] = settings.layout(role)._numbered(3, names)
        if isinstance(layout, Sharded):
            name = next(name for name, axis in names.items() if axis == layout.axis)
            if layout.sizes is None:
                sharded_on[role] = name, int(layout.axis)
            else:
                sizes[name] = layout.sizes
    for role, (name, axis) in sharded_on.items():
        layouts[role] = Sharded(axis, sizes.get(name, even_sizes(stored_shape(desc, role)[axis], ranks)))
    return layouts


def _view_into(buffer: ArraySpec, desc: GemmDesc, role: str, shape: Shape) -> ArraySpec:
    flat, *_ = merge_axes([buffer.view])
    if len(flat.shape) > 1 and flat.size:
        raise ArgumentError(
            f"an array of shape {buffer.view.shape} and strides {buffer.view.strides} is not a flat buffer; "
            "pass the array that it is a view of, or use matmul"
        )

    def field(pattern: str, default: int) -> tuple[str, int]:
        for letter in "dc" if role == "out" else role:
            name = pattern.format(letter)
            if getattr(desc, name) is not None:
                return name, whole_number(getattr(desc, name), name)
        return pattern.format(role), default

    batch, rows, columns = shape
    slow, fast = (rows, columns) if desc.order == "row" else (columns, rows)
    ld_name, ld = field("ld{}", fast)
    if ld < fast:
        raise ArgumentError(
            f"{ld_name} is {ld}, but a {desc.order}-major {rows} x {columns} matrix needs at least {fast}"
        )
    (_, offset), (_, stride) = field("{}_offset", 0), field("{}_stride", ld * slow)
    view = View(offset, shape, (stride, ld, 1) if desc.order == "row" else (stride, 1, ld))
    if view.size and view.span[1] > buffer.view.size:
        is_null = buffer.library == C_LIBRARY and not buffer.view.size
        given = "the pointer is NULL" if is_null else f"the buffer has {buffer.view.size} elements"
        raise ArgumentError(
            f"{given}, but {batch} matrices of {rows} x {columns} at offset {offset}, leading dimension {ld} and "
            f"stride {stride} need {view.span[1]}"
        )
    step = flat.strides[0] if flat.size > 1 else 1
    strides = tuple(step * each if extent > 1 else 0 for extent, each in zip(shape, view.strides))
    return buffer._replace(view=View(flat.offset + step * offset, shape, strides))
