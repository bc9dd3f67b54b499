"""What is run, and at which sizes."""

from collections.abc import Iterator
from dataclasses import replace
from math import isqrt
from typing import NamedTuple

from distgemm.backends.kernel_list import OWN_KERNELS
from distgemm.cluster.machine import Machine
from distgemm.diagnostics.check.baseline import PlainWork
from distgemm.diagnostics.check.oracle import FP8_TOLERANCE
from distgemm.diagnostics.check.pieces import Family
from distgemm.layout.indices import Shape
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import native_compute_type
from distgemm.quantities import ceil_div, round_up

_SIDE_STEP, _SHORTEST_SIDE, _LONGEST_SIDE = 64, 256, 8192
_TF32 = MatmulOptions(compute_type="32f_fast_tf32")
_ALL_GATHERED = Family.FIRST_AXIS, Family.LAST_AXIS, Family.FIRST_AXIS
_SHARDED_ON_K = Family.LAST_AXIS, Family.FIRST_AXIS, Family.FIRST_AXIS
_SHARDED_ON_BATCH = (Family.FIRST_AXIS,) * 3
_COLLECTIVES = {
    "all_gather": (Family.FIRST_AXIS, Family.REPLICATED),
    "reduce_scatter": (Family.PARTIAL, Family.FIRST_AXIS),
    "all_reduce": (Family.PARTIAL, Family.REPLICATED),
    "broadcast": (Family.ROOT, Family.REPLICATED),
    "reduce": (Family.PARTIAL, Family.ROOT),
    "send_recv": (Family.FIRST_AXIS, Family.LAST_AXIS),
}
# Each type's result, and the key of its rate in the machine model.
_TYPES = {type_: (type_, type_.name) for type_ in el.BLAS_TYPES} | {
    el.FLOAT16: (el.FLOAT16, "float16"),
    el.BFLOAT16: (el.BFLOAT16, "float16"),
    el.E4M3: (el.FLOAT32, "fp8"),
    el.E5M2: (el.FLOAT32, "fp8"),
    el.INT8: (el.INT32, "int8"),
    el.INT4: (el.INT32, "int8"),
}


def rate_key(type_: ElementType) -> str:
    return _TYPES[type_][1]


class Budget(NamedTuple):
    """What one rank may spend on one case."""

    machine: Machine
    seconds: float  # modelled, for one product
    operand_bytes: int

    def side(self, type_: ElementType) -> int:
        """The side of the largest cube within the budget."""
        result, key = _TYPES[type_]
        by_time = int((self.seconds * self.machine.gemm_rates[key] / type_.flops_per_term) ** (1 / 3))
        side = min(by_time, isqrt(self.operand_bytes // result.size), _LONGEST_SIDE)
        return max(side // _SIDE_STEP * _SIDE_STEP, _SHORTEST_SIDE)


class MoveCase(NamedTuple):
    """A redistribution of a float32 matrix that takes one collective."""

    name: str
    shape: Shape
    source: Family
    dest: Family
    plain: PlainWork


class ProductCase(NamedTuple):
    name: str
    type: ElementType
    extents: Shape  # the batch if there is one, m, n and k
    families: tuple[Family, ...]  # of A, B and D
    plain: PlainWork
    split: str | dict[str, int] = "auto"
    options: MatmulOptions = MatmulOptions()
    kernel: str | None = None  # the one that the case is about
    on_host: bool = False

    @property
    def result_type(self) -> ElementType:
        return _TYPES[self.type][0]

    @property
    def digits(self) -> int | None:
        """The bits that operands and sums must keep, where the two have one type."""
        return self.type.digits if self.type in el.BLAS_TYPES and self.options != _TF32 else None

    @property
    def is_optional(self) -> bool:
        """Whether a sound machine may refuse it."""
        return self.options == _TF32 or self.kernel == "emulated"

    @property
    def tolerance(self) -> float:
        return FP8_TOLERANCE if self.type in el.FP8 else 0


def cases(budget: Budget, grid: tuple[int, int]) -> Iterator[MoveCase | ProductCase]:
    """Every case for a job whose ranks form `grid`."""
    ranks = grid[0] * grid[1]
    if ranks > 1:
        side = round_up(isqrt(budget.operand_bytes // el.FLOAT32.size), ranks)
        for kind, families in _COLLECTIVES.items():
            plain = PlainWork(collective=kind, nbytes=side * side * el.FLOAT32.size)
            yield MoveCase(f"collective {kind}", (side, side), *families, plain)
    yield from _layouts(budget, grid)
    yield from _kernels(budget, ranks)
    for type_ in _TYPES:
        yield _all_gathered(f"type {type_}", type_, budget, ranks)
    yield _all_gathered("type tf32", el.FLOAT32, budget, ranks)._replace(options=_TF32)


def _all_gathered(name: str, type_: ElementType, budget: Budget, ranks: int) -> ProductCase:
    """Each rank multiplies a cube: its own rows of A by all of B."""
    n = budget.side(type_)
    plain = PlainWork(type_, (n, n, n), "all_gather", n * n * type_.size)
    native = MatmulOptions(compute_type=native_compute_type(type_))
    return ProductCase(name, type_, (ranks * n, n, n), _ALL_GATHERED, plain, "m", native)


def _uneven(name: str, families: tuple[Family, ...], budget: Budget, ranks: int) -> ProductCase:
    """One float64 product for all ranks, with extents that divide badly."""
    side = budget.side(el.FLOAT64)
    m, n, k = side + 5, side - 3, side + 1
    plain = PlainWork(el.FLOAT64, (m, n, ceil_div(k, ranks)), "all_reduce", m * n * el.FLOAT64.size)
    return ProductCase(name, el.FLOAT64, (m, n, k), families, plain)


def _layouts(budget: Budget, grid: tuple[int, int]) -> Iterator[ProductCase]:
    """The planner would leave some of these to one rank, so all get a grid."""
    families: dict[str, tuple[Family, ...]] = {
        "replicated": (Family.REPLICATED,) * 3,
        "root": (Family.ROOT,) * 3,
        "sharded": _SHARDED_ON_K,
        "block-cyclic": (Family.BLOCK_CYCLIC,) * 3,
        "box": (Family.BOX,) * 3,
        "partial": (Family.PARTIAL, Family.FIRST_AXIS, Family.PARTIAL),
    }
    for name, each in families.items():
        case = _uneven(f"layout {name}", each, budget, grid[0] * grid[1])
        yield case._replace(split={"m": grid[0], "k": grid[1]})


def _kernels(budget: Budget, ranks: int) -> Iterator[ProductCase]:
    def local(kernel: str, type_: ElementType, extents: Shape) -> ProductCase:
        whole, plain = (ranks * extents[0], *extents[1:]), PlainWork(type_, extents)
        return ProductCase(f"kernel {kernel}", type_, whole, _SHARDED_ON_BATCH, plain, "batch", kernel=kernel)

    has_device, n = budget.machine.has_device, budget.side(el.FLOAT64) // 2
    yield local("cublaslt" if has_device else "numpy", el.FLOAT64, (4, n, n, n))
    if has_device:
        # Some kernels are picked only for products beyond the budget.
        yield from (local(entry.name, *entry.example) for entry in OWN_KERNELS if entry.example)
        yield _all_gathered("host operands", el.FLOAT32, budget, ranks)._replace(on_host=True)
    for type_ in el.FLOAT32, el.COMPLEX128:
        case = _all_gathered(f"kernel emulated {type_}", type_, budget, ranks)
        yield case._replace(options=replace(case.options, compute_type="emulated"), kernel="emulated")
    case = _uneven("kernel reproducible", _SHARDED_ON_K, budget, ranks)
    yield case._replace(split="k", options=MatmulOptions(reproducible=True), kernel="emulated")
