"""The rules that give a product its types: in storage, on the wire, in the sums and in the result."""

from dataclasses import dataclass

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType, element_type, narrowest_holding
from distgemm.problem.options import ComputeType, MatmulOptions

FAST_MODES = (ComputeType.COMPUTE_32F_FAST_TF32, ComputeType.COMPUTE_32F_FAST_16F, ComputeType.COMPUTE_32F_FAST_16BF)
_HALF_OF_MODE = {ComputeType.COMPUTE_32F_FAST_16F: el.FLOAT16, ComputeType.COMPUTE_32F_FAST_16BF: el.BFLOAT16}
_REAL_SUMS = {
    ComputeType.COMPUTE_16F: el.FLOAT16,
    ComputeType.COMPUTE_64F: el.FLOAT64,
    ComputeType.COMPUTE_32I: el.INT32,
}


@dataclass(frozen=True)
class Precision:
    a: ElementType  # A and B are rounded to these before anything else
    b: ElementType
    d: ElementType
    compute: ComputeType
    sums: ElementType  # the accumulator
    wire: ElementType  # partial sums between ranks
    scale: ElementType  # alpha and beta are rounded to this
    finish: ElementType  # the arithmetic of alpha, beta, bias and the activation
    is_emulated: bool = False  # the sums are exact, and are rounded to `sums` only at the end
    is_reproducible: bool = False

    @property
    def rate_key(self) -> str:
        """The entry of a machine's GEMM rates that applies."""
        joint = narrowest_holding(self.a, self.b)
        if self.compute is ComputeType.COMPUTE_64F or joint.is_complex:
            return self.sums.name
        if self.compute is ComputeType.COMPUTE_32F_FAST_TF32:
            return "tf32"
        if self.sums.is_integer:
            return "int8"
        if self.a in el.FP8 and self.b in el.FP8:
            return "fp8"
        return "float16" if joint.size <= 2 else joint.name

    @property
    def operand_roundoff(self) -> float:
        """The relative error with which a fast mode may read each operand."""
        if self.compute not in FAST_MODES:
            return 0.0
        # Tensor cores may cut float32 to TF32 rather than round it.
        return 2.0**-7 if self.compute is ComputeType.COMPUTE_32F_FAST_16BF else 2.0**-10


def natural_result(a: ElementType, b: ElementType) -> ElementType:
    joint = narrowest_holding(a, b)
    if joint.is_integer:
        return el.INT32
    return el.BFLOAT16 if joint in el.FP8 else joint


def native_compute_type(type_: ElementType) -> str | None:
    """The `compute_type` that keeps a product of this type from being emulated, if it could be."""
    return f"{8 * type_.real.size}f" if type_ in el.BLAS_TYPES else None


def compute_types(a: ElementType, b: ElementType) -> list[ComputeType]:
    """The compute types that can multiply these operands, with the default first."""
    joint = narrowest_holding(a, b)
    if joint.is_integer:
        return [ComputeType.COMPUTE_32I, ComputeType.COMPUTE_32F, ComputeType.COMPUTE_64F]
    if joint.real is el.FLOAT64:
        return [ComputeType.COMPUTE_64F]
    usual = [ComputeType.COMPUTE_32F, ComputeType.COMPUTE_64F]
    if joint.real is el.FLOAT32:
        return [*usual, *FAST_MODES]
    return [*usual, ComputeType.COMPUTE_16F] if joint is el.FLOAT16 else usual


def resolve_precision(
    a: ElementType,
    b: ElementType,
    out: ElementType | None,
    options: MatmulOptions,
    *,
    k: int = 1,
    partial_result: bool = False,
    needs_fractions: bool = False,
    may_wrap: bool = False,
) -> Precision:
    """`a` and `b` are the types after `type_a` and `type_b`.

    `needs_fractions` says that the epilog has parts that integer arithmetic cannot do, and `may_wrap` that
    integer sums may leave the range of int32.
    """
    compute = _compute_type(a, b, options)
    d = out if options.type_d is None else element_type(options.type_d)
    if may_wrap and options.compute_type is None and d and not d.is_integer and not partial_result:
        compute = ComputeType.COMPUTE_64F  # only an integer result is known to wrap
    is_complex = a.is_complex or b.is_complex
    sums = _REAL_SUMS.get(compute, el.FLOAT32)
    sums = sums.complex if is_complex else sums

    if out is not None and d is not out:
        raise ArgumentError(f"type_d is {d}, but `out` is {out}; leave type_d out or make them agree")
    if partial_result and d not in (None, sums):
        raise UnsupportedError(f"a Partial result has the accumulator's type; use {sums}, not {d}")
    if d is None:
        d = sums if partial_result else natural_result(a, b)
        d = sums if d.is_integer else d
    if is_complex and not d.is_complex:
        raise UnsupportedError(f"the product of {a} and {b} is complex; use {d.complex} for it, not {d}")
    if d is el.INT4 or (d.is_integer and not sums.is_integer):
        nearest = "int8" if sums.is_integer else sums.name
        raise UnsupportedError(f"sums of {sums} cannot give a result of {d}; the nearest is type_d={nearest!r}")

    scale = _scale_type(sums, d, options, needs_fractions)
    finish = scale
    if not scale.is_integer:
        # float32 would round an int32 sum before an int32 result does.
        wide = el.FLOAT64 in (sums.real, scale.real, d.real) or d is el.INT32
        finish = el.FLOAT64 if wide else el.FLOAT32
        finish = finish.complex if d.is_complex else finish
    wire = _reduce_type(sums, options)
    if compute in _HALF_OF_MODE and not is_complex:
        a, b = (_HALF_OF_MODE[compute] if type_ is el.FLOAT32 else type_ for type_ in (a, b))
        compute = ComputeType.COMPUTE_32F
    # Integer sums do not depend on their order as it is.
    emulates = options.compute_type is ComputeType.EMULATED or (options.reproducible and not sums.is_integer)
    return Precision(a, b, d, compute, sums, wire, scale, finish, emulates and k > 0, options.reproducible)


def _compute_type(a: ElementType, b: ElementType, options: MatmulOptions) -> ComputeType:
    """The native arithmetic. An emulated product rounds its sums to that type, or falls back to it."""
    for name, type_ in (("a", a), ("b", b)):
        if type_ is el.INT32:
            raise UnsupportedError(
                f"{name} is int32, which distgemm does not multiply; the nearest are "
                f"type_{name}='float64', which is exact, and type_{name}='int8'"
            )
    allowed = compute_types(a, b)
    compute = allowed[0] if options.compute_type is None else ComputeType(options.compute_type)
    if compute is ComputeType.EMULATED and narrowest_holding(a, b) in el.BLAS_TYPES:
        compute = allowed[0]
    if compute not in allowed:
        raise UnsupportedError(
            f"compute_type {compute.value!r} does not multiply {a} by {b}; the nearest that does is "
            f"{allowed[0].value!r}. To round the operands first, set type_a and type_b"
        )
    if options.fast_accum and not (a in el.FP8 and b in el.FP8 and compute is ComputeType.COMPUTE_32F):
        raise UnsupportedError(
            f"fast_accum is for fp8 operands under compute_type '32f', not {a} by {b} under "
            f"{compute.value!r}; use fast_accum=False"
        )
    if options.reproducible or options.compute_type is ComputeType.EMULATED:
        _check_exact_options(compute, options)
    return compute


def _check_exact_options(compute: ComputeType, options: MatmulOptions) -> None:
    asked = "reproducible=True" if options.reproducible else "compute_type='emulated'"
    for conflicts, option in (
        (compute in (*FAST_MODES, ComputeType.COMPUTE_16F), f"compute_type {compute.value!r}"),
        (options.fast_accum, "fast_accum"),
        (options.reduce_type is not None, "reduce_type"),
    ):
        if conflicts:
            raise UnsupportedError(f"{asked} keeps every sum exact, which {option} would undo; leave one of them out")
    if options.reproducible and "gelu" in options.epilog:
        raise UnsupportedError(
            "reproducible=True cannot promise the bits of a gelu, since processors differ in their exponentials; "
            "apply it to the result yourself, or use compute_type='emulated'"
        )


def _scale_type(sums: ElementType, d: ElementType, options: MatmulOptions, needs_fractions: bool) -> ElementType:
    default = sums
    if sums.is_integer and (d is not el.INT32 or needs_fractions):
        default = el.FLOAT64 if d.real is el.FLOAT64 or d is el.INT32 else el.FLOAT32
    elif sums is el.FLOAT16 and needs_fractions:
        default = el.FLOAT32
    scale = default if options.scale_type is None else element_type(options.scale_type)
    if scale not in (default, *el.BLAS_TYPES) or (scale.is_complex and not d.is_complex):
        raise UnsupportedError(
            f"scale_type {scale} does not go with sums of {sums} and a result of {d}; "
            f"the nearest that does is {default}"
        )
    return scale.complex if d.is_complex and options.scale_type is None else scale


def _reduce_type(sums: ElementType, options: MatmulOptions) -> ElementType:
    if options.reduce_type is None:
        return sums
    wire = element_type(options.reduce_type)
    allowed: tuple[ElementType, ...] = (el.FLOAT16, el.BFLOAT16, el.FLOAT32, el.FLOAT64)
    if sums.is_complex or sums.is_integer:
        allowed = (el.COMPLEX64, el.COMPLEX128) if sums.is_complex else (el.INT32,)
    if wire not in allowed:
        raise UnsupportedError(
            f"sums of {sums} cannot cross ranks as {wire}; the nearest reduce_type that works is {sums} "
            f"(all that work: {', '.join(map(str, allowed))})"
        )
    return wire


def addend_type(type_: ElementType) -> ElementType:
    """The type in which the addends of a Partial array travel and add."""
    return el.INT32 if type_.is_integer else narrowest_holding(type_, el.FLOAT32)
