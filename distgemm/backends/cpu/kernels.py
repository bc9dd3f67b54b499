"""Local operations on NumPy arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from distgemm.backends.epilog import epilog_arithmetic, is_strict, wraps_sums
from distgemm.backends.host import BLOCK_ELEMENTS, Array, array_maker, block_indices, clearer, components, copier, store
from distgemm.backends.protocols import Frame, KernelConfig, Launch
from distgemm.backends.rules import NumpyRules, Rules
from distgemm.ir.operations import ApplyEpilog, Copy, Local, Multiply, Queue
from distgemm.layout.indices import Shape
from distgemm.layout.view import merge_axes
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import ComputeType, GemmAlgo
from distgemm.problem.refs import Ref

_BYTES_PER_BLOCK_ELEMENT = 6 * 16  # an epilog has up to six temporaries alive


@np.errstate(all="ignore")
def quietly(launch: Launch, frame: Frame) -> None:
    """Overflow and NaN are results, as on the GPU. A warning made an error would strand the other ranks."""
    launch(frame)


class CpuKernels:
    """The CPU's `Kernels`. They work in blocks, so that their temporaries fit the workspace."""

    def __init__(self, config: KernelConfig, blas: Callable[..., None]) -> None:
        precision, options, workspace = config.precision, config.options, config.workspace
        self._precision, self.blas = precision, blas
        self._block = min(BLOCK_ELEMENTS, max(64, workspace // _BYTES_PER_BLOCK_ELEMENT)) if precision else 1024
        self._workspace = workspace
        self.names: list[str] = []
        self.notes: list[str] = []
        self.buffer_bytes = self.transient_bytes = 0
        if config.multiplied:
            self.rules: Rules = NumpyRules(config.multiplied)
        if options.algo is not GemmAlgo.DEFAULT or options.fast_accum or options.max_workspace_bytes is not None:
            self.notes.append("algo, fast_accum and max_workspace_bytes steer only the GPU's choice of kernel")

    def bind(self, operation: Local, queue: Queue, overlaps_comm: bool = False) -> Launch:
        if isinstance(operation, Multiply):
            launch = self._multiply(operation)
        elif isinstance(operation, Copy):
            launch = self._copy(operation)
        else:
            launch = self._finish(operation)

        return partial(quietly, launch)

    def _uses_temporaries(self, dest: Ref) -> None:
        if self._precision:
            used = min(self._block, dest.view.size) * _BYTES_PER_BLOCK_ELEMENT
            self.transient_bytes = max(self.transient_bytes, min(used, self._workspace))

    def _multiply(self, product: Multiply) -> Launch:
        self.names = ["numpy"]
        a, b, dest, blas = product.a, product.b, product.dest, self.blas
        make_a, make_b, make_dest = [array_maker(ref.view, ref.type) for ref in (a, b, dest)]

        def launch(frame: Frame) -> None:
            at = frame.addresses
            blas(make_a(at[a.buffer]), make_b(at[b.buffer]), make_dest(at[dest.buffer]))

        return launch

    def _copy(self, copy: Copy) -> Launch:
        source, dest = copy.source, copy.dest
        if source.type is not dest.type or copy.source_indices or copy.dest_indices or copy.rounding:
            self._uses_temporaries(dest)
        move = copier(source, copy.source_indices, dest, copy.dest_indices, self._block)
        make_dest = array_maker(merge_axes([dest.view])[0], dest.type)

        def launch(frame: Frame) -> None:
            move(frame.addresses[source.buffer], frame.addresses[dest.buffer])
            if copy.rounding:
                values = make_dest(frame.addresses[dest.buffer])
                for index in block_indices(values.shape, self._block):
                    for part in components(values[index]):
                        part[...] = _rounded(part, copy.rounding)

        return launch

    def _finish(self, finish: ApplyEpilog) -> Launch:
        sums, dest, epilog = finish.sums, finish.dest, finish.epilog
        wraps, arithmetic = wraps_sums(finish, self._precision), epilog_arithmetic(finish, self._precision)
        if arithmetic is None:
            return self._copy(Copy(sums, dest)) if sums else clearer(dest)

        self._uses_temporaries(dest)
        strict = is_strict(finish, self._precision)
        refs = {"dest": dest, **({"sums": sums} if sums else {}), **epilog.refs}
        views = merge_axes([ref.view for ref in refs.values()])
        makers = {name: array_maker(view, ref.type) for (name, ref), view in zip(refs.items(), views)}

        def launch(frame: Frame) -> None:
            arrays = {name: make(frame.addresses[refs[name].buffer]) for name, make in makers.items()}
            for index in block_indices(views[0].shape, self._block):

                def load(name: str, index: tuple[slice, ...] = index) -> Array:
                    values = arrays[name][index]
                    if wraps and name == "sums":
                        values = _converted(values, el.INT32)
                    is_real_factor = name.endswith("_scale") and not refs[name].type.is_complex
                    values = _converted(values, arithmetic.real if is_real_factor else arithmetic)
                    return values.conj() if refs[name].conjugated else values

                values = _evaluate(finish, load, frame, arithmetic, arrays["dest"][index].shape, strict)
                store(arrays["dest"][index], dest.type, values.conj() if dest.conjugated else values)

        return launch


def _converted(values: Array, type_: ElementType) -> Array:
    if values.dtype == type_.dtype:
        return values
    result = np.empty(values.shape, type_.dtype)
    store(result, type_, values)
    return result


def _times(values: Array, factor: Any, strict: bool) -> Array:
    if values.dtype.kind != "c" or (np.iscomplexobj(factor) and not strict):
        scaled: Array = values * factor
        return scaled
    product = np.empty(values.shape, values.dtype)
    if np.iscomplexobj(factor):
        # NumPy fuses a complex product's multiply-adds on some processors.
        product.real = values.real * factor.real - values.imag * factor.imag
        product.imag = values.real * factor.imag + values.imag * factor.real
    else:
        # A real factor scales both parts, so that an infinity does not become NaN through 0 · inf.
        product.real, product.imag = values.real * factor, values.imag * factor
    return product


def times_scalar(values: Array, scalar: complex, arithmetic: ElementType, strict: bool = False) -> Array:
    factor = arithmetic.dtype.type(scalar) if scalar.imag else arithmetic.real.dtype.type(scalar.real)
    return _times(values, factor, strict)


def _evaluate(
    finish: ApplyEpilog, load: Callable[[str], Array], frame: Frame, arithmetic: ElementType, shape: Shape, strict: bool
) -> Array:
    """The epilog of one block. Reproducible results rely on its order being that of elementwise.cu."""
    epilog, times = finish.epilog, partial(times_scalar, arithmetic=arithmetic, strict=strict)
    if finish.accumulate:
        total: Array = load("dest") + load("sums")
        return total
    values = load("sums") if finish.sums else np.zeros(shape, arithmetic.dtype)
    if finish.sums:
        for name in ("a_scale", "b_scale"):
            values = _times(values, load(name), strict) if getattr(epilog, name) else values
        values = times(values, frame.alpha) if epilog.scaled else values
    if epilog.c:
        values = values + times(load("c"), frame.beta)
    if epilog.bias:
        values = values + load("bias")
    if epilog.activation == "relu":
        values = np.where(values < 0, 0, values) if strict else np.maximum(values, 0)
    elif epilog.activation == "gelu":
        values = np.maximum(values, -40)  # the same result, but not infinity over infinity
        # 0.5 x (1 + tanh u) is x / (1 + exp(-2u)), which does not cancel for negative x.
        values = values / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (values + 0.044715 * values * values * values)))
    if epilog.d_scale:
        values = _times(values, load("d_scale"), strict)
    values = times(values, frame.gain) if epilog.gained else values
    if strict and not arithmetic.is_integer:
        values = values.copy()
        for part in components(values):
            part[np.isnan(part)] = np.nan
    return values


def _rounded(values: Array, mode: ComputeType) -> Array:
    if mode is ComputeType.COMPUTE_32F_FAST_TF32:
        bits = np.ascontiguousarray(values).view(np.uint32)
        rounded = ((bits + 0x1000) & 0xFFFFE000).view(np.float32)
        return np.where(np.isfinite(values), rounded, values)
    return values.astype(np.float16 if mode is ComputeType.COMPUTE_32F_FAST_16F else el.BFLOAT16.dtype)
