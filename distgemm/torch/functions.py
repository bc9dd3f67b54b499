"""The public functions: the forward product is that of their namesakes, on Arrays."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod
from string import ascii_uppercase
from typing import Any

import torch

import distgemm
from distgemm.api.array_calls import UNSTATED, product_names
from distgemm.api.arrays import Array
from distgemm.api.communicators import refusing
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.layouts import Layout, Partial, Replicated
from distgemm.problem.options import Epilog, MatmulOptions, transposes
from distgemm.problem.subscripts import check_text, parse
from distgemm.runtime.adapters.torch_tensors import untraced
from distgemm.runtime.arguments import as_scalar, is_host_scalar
from distgemm.torch.dtensors import is_dtensor
from distgemm.torch.gradients import Input, recorded
from distgemm.torch.operands import Operands, requires_grad

_ACTIVATIONS = {"relu": torch.relu, "gelu": partial(torch.nn.functional.gelu, approximate="tanh")}


@untraced
def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: complex = 1,
    beta: complex | None = None,
    a_layout: Layout = UNSTATED,
    b_layout: Layout = UNSTATED,
    c_layout: Layout | None = None,
    out_layout: Layout = UNSTATED,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    d_scale: Any = None,
    options: MatmulOptions = MatmulOptions(),
    split: str | Mapping[str, int] = "auto",
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """`distgemm.matmul` with gradients for A, B, C and the bias, each in its own layout.

    Operands are tensors, Arrays of tensors, or DTensors. Every rank must also run the backward pass.
    """
    like_out = out_layout if isinstance(out_layout, Layout) else UNSTATED  # a bad one is reported under its own name
    layouts: dict[str, Any] = {"a": a_layout, "b": b_layout, "c": like_out if c_layout is None else c_layout}
    operands = Operands({"a": a, "b": b, "c": c, "bias": bias}, layouts, comm)
    scales = {"a_scale": a_scale, "b_scale": b_scale, "d_scale": d_scale}
    with refusing(operands.comm):
        _check_constants({"alpha": alpha, "beta": beta, **scales}, options, bool(operands.wanted))
    keywords = {"alpha": alpha, "beta": beta, "split": split, "stream": stream, "comm": operands.comm, **scales}
    stated: dict[str, Any] = {
        "a_layout": a_layout,
        "b_layout": b_layout,
        "c_layout": c_layout,
        "out_layout": out_layout,
    }
    is_simple = not operands.wanted and operands.mesh is None
    if is_simple or not (operands.is_passed("a") and operands.is_passed("b")):
        return distgemm.matmul(**operands.values, **stated, **keywords, options=options)

    with operands.following(stream):
        roles = [role for role in operands.values if operands.is_passed(role)]
        arrays: dict[str, Any] = {role: operands.array(role, partial(product_names, role, options)) for role in roles}
        terms, output = _matmul_terms({role: array.ndim for role, array in arrays.items()}, options)
        layouts = {f"{role}_layout": stated[f"{role}_layout"] for role in "abc" if not operands.is_plain(role)}
        if operands.mesh is not None:
            sources = {role: term for role, term in terms.items() if role != "bias"}
            given, names = None if out_layout is UNSTATED else out_layout, product_names("out", options, len(output))
            out_layout = operands.dtensor_layout(given, names, sources, arrays, output)
        elif out_layout is UNSTATED and operands.is_plain("a") and operands.is_plain("b"):
            out_layout = Replicated()
        forward = partial(distgemm.matmul, **arrays, **layouts, **keywords, out_layout=out_layout)
        if not operands.wanted:
            return operands.returned(forward(options=options), "ab")

        activation = next((name for name in _ACTIVATIONS if name in options.epilog), None)
        linear = options
        if activation or d_scale is not None:  # PyTorch applies and differentiates them, once the sums are there
            linear = replace(options, epilog=Epilog.BIAS if "bias" in options.epilog else Epilog.DEFAULT, blocking=True)
        with torch.no_grad():
            result = forward(options=linear, d_scale=None)
        _check_differentiable(result)

        factors = [as_scalar(each, "a scale") for each in (alpha, a_scale, b_scale) if each is not None]
        weights = {"c": 1 if beta is None else as_scalar(beta, "beta"), "bias": 1}
        inputs = []
        for role in arrays:
            rounded_to = getattr(options, f"type_{role}", None)
            weight = weights.get(role, prod(factors))
            inputs.append(Input(terms[role], weight, role not in weights, role in operands.wanted, rounded_to))
        read = [_conjugated(arrays[role], getattr(options, f"conjugate_transpose_{role}", False)) for role in arrays]
        result = recorded(result, output, read, inputs, options)
        with refusing(operands.comm):
            result = _finished(result, activation, d_scale)
        return operands.returned(result, "ab")


@untraced
def einsum(
    subscripts: str,
    *operands: Any,
    alpha: complex = 1,
    beta: complex = 0,
    out_layout: Layout | None = None,
    options: MatmulOptions = MatmulOptions(),
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """`distgemm.einsum` with a gradient for each operand, in its own layout.

    Operands are tensors, which count as replicated, Arrays of tensors, or DTensors. There is no `out`, so `beta` is 0.
    """
    known = Operands({f"operand {number}": each for number, each in enumerate(operands)}, {}, comm)
    names = list(known.values)
    with refusing(known.comm):
        _check_constants({"alpha": alpha, "beta": beta}, options, bool(known.wanted))
        if known.wanted and options.epilog != Epilog.DEFAULT:
            raise UnsupportedError(f"an einsum's epilog '{options.epilog}' has no gradient; apply it to the result")
    keywords = {"alpha": alpha, "beta": beta, "options": options, "stream": stream, "comm": known.comm}
    if (not known.wanted and known.mesh is None) or not all(map(known.is_passed, names)):
        return distgemm.einsum(subscripts, *known.values.values(), out_layout=out_layout, **keywords)

    with known.following(stream):
        arrays = {name: known.array(name) for name in names}
        with refusing(known.comm):
            check_text(subscripts)
            terms, output, _ = parse(subscripts, tuple(each.ndim for each in arrays.values()))
        if known.mesh is not None:
            out_layout = known.dtensor_layout(out_layout, {}, dict(zip(names, terms)), arrays, output)
        elif out_layout is None and all(map(known.is_plain, names)):
            out_layout = Replicated()
        with torch.no_grad():
            result = distgemm.einsum(subscripts, *arrays.values(), out_layout=out_layout, **keywords)
        if known.wanted:
            _check_differentiable(result)
            weight, roundings = as_scalar(alpha, "alpha"), [options.type_a, *[options.type_b] * (len(names) - 1)]
            inputs = [
                Input(term, weight, True, name in known.wanted, rounded_to)
                for name, term, rounded_to in zip(names, terms, roundings)
            ]
            if len(names) > 2 and any(roundings):
                raise UnsupportedError("type_a and type_b have no gradient among three operands; convert the tensors")
            result = recorded(result, output, list(arrays.values()), inputs, options)
        return known.returned(result, names)


def _check_constants(constants: Mapping[str, Any], options: Any, is_recorded: bool) -> None:
    """Refuses whatever would be left out of the gradients."""
    if not isinstance(options, MatmulOptions):
        raise ArgumentError(f"options is {options!r}; pass a MatmulOptions")
    if is_recorded and options.fill != "full":
        raise UnsupportedError(f"fill '{options.fill}' has no backward pass; apply tril or triu to the whole result")
    for name, value in constants.items():
        if requires_grad(value):
            raise UnsupportedError(
                f"{name} requires a gradient, which is not recorded; multiply a tensor by it instead"
            )
        if is_dtensor(value):
            raise UnsupportedError(f"{name} is a DTensor; pass its full_tensor()")
        if is_recorded and name.endswith("_scale") and value is not None and not is_host_scalar(value):
            raise UnsupportedError(f"{name} is an array, which has no backward pass; pass a number, or scale a tensor")


def _check_differentiable(result: Array) -> None:
    if not (result.dtype.is_floating_point or result.dtype.is_complex):
        raise UnsupportedError(f"a result of {result.dtype} has no gradient; set a floating type_d")


def _matmul_terms(ndims: Mapping[str, int], options: MatmulOptions) -> tuple[dict[str, str], str]:
    """The subscripts of each operand of a matmul, and of its result."""
    batch = ascii_uppercase[: max(ndims["a"], ndims["b"], 2) - 2]
    terms = {}
    for role, matrix in ("a", "mk"), ("b", "kn"):
        is_transposed = transposes(options, role)
        terms[role] = _last(batch + matrix[:: -1 if is_transposed else 1], ndims[role]) if ndims[role] > 1 else "k"
    output = batch + "m" * (ndims["a"] > 1) + "n" * (ndims["b"] > 1)
    addends = {"c": _last(output, ndims.get("c", 0)), "bias": _last("n", ndims.get("bias", 0))}
    return terms | {role: term for role, term in addends.items() if role in ndims}, output


def _last(term: str, count: int) -> str:
    """The last letters of a term, after one that the result lacks if there are too few."""
    return term.rjust(count, "z")[max(len(term) - count, 0) :]


def _conjugated(array: Array, is_conjugated: bool) -> Array:
    return array._view(array._stored.conj(), array.layout, array.shape) if is_conjugated else array


def _finished(result: Array, activation: str | None, d_scale: Any) -> Array:
    """The result after the parts of the epilog that are not linear in the operands' own terms."""
    local = result.local
    if activation:
        if local.is_complex() or isinstance(result.layout, Partial):
            raise UnsupportedError(f"{activation} needs whole, real sums; use real operands and no Partial result")
        local = _ACTIVATIONS[activation](local)
    if d_scale is not None:
        if (gain := as_scalar(d_scale, "d_scale")).imag and not local.is_complex():
            raise ArgumentError(f"d_scale is {gain}, but the result is real; pass complex operands")
        local = local * gain
    return result._view(local, result.layout, result.shape)
