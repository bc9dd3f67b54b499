"""An einsum's arguments as a sequence of products and their factors. Only `factors_of` communicates."""

from collections.abc import Sequence
from functools import cache, lru_cache
from string import ascii_letters
from typing import Any

import numpy as np

from distgemm.api.arrays import Array
from distgemm.api.communicators import refuse
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.block_cyclic import Cyclic
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Partial, Sharded, whole_number
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec
from distgemm.problem.descriptor import C_LIBRARY
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.operands import about
from distgemm.problem.options import MatmulOptions
from distgemm.problem.pairing import Pairing, only_product, pairings
from distgemm.problem.subscripts import Contraction, check_text, parse
from distgemm.runtime.adapters import spec_of_array
from distgemm.runtime.adapters.pointers import Pointer

_PLAIN_NUMBERS = int, float, complex, np.generic
_KEPT_ON_DEVICE: list[Any] = []  # the memory of `_one`


def plain_product(subscripts: Any, operands: Sequence[Any], out: Any) -> Contraction | None:
    """The usual einsum, found at the cost of one look-up: two arrays that one product takes as they are."""
    try:
        a, b = operands
        return _plain_product(subscripts, a.ndim, b.ndim, None if out is None else out.ndim)
    except (ArgumentError, AttributeError, TypeError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _plain_product(subscripts: Any, a_ndim: int, b_ndim: int, out_ndim: int | None) -> Contraction | None:
    check_text(subscripts)
    parsed = parse(subscripts, (a_ndim, b_ndim))
    is_plain = all(0 < len(term) == len(set(term)) for term in parsed.inputs)
    return only_product(parsed) if is_plain and out_ndim in (None, len(parsed.output)) else None


def read_einsum(
    subscripts: Any, operands: Sequence[Any], out: Any, out_layout: Any, options: Any
) -> tuple[list[Pairing], list[Any]]:
    """The products, and the operands as arrays."""
    check_text(subscripts)
    if not isinstance(options, MatmulOptions):
        raise ArgumentError(f"options is {options!r}; pass a MatmulOptions")
    values = as_arrays(operands)
    shapes = [_shape(each, number) for number, each in enumerate(values)]
    parsed = parse(subscripts, tuple(map(len, shapes)))
    if (ndim := getattr(out, "ndim", None)) not in (None, len(parsed.output)):
        raise ArgumentError(f"out: it has {ndim} axes, but the result of {parsed.text!r} has {len(parsed.output)}")

    contraction = only_product(parsed)
    if contraction and len(values) == 2:
        return [Pairing(contraction, (0, 1), options)], values
    if contraction:
        if options.type_b is not None:
            raise UnsupportedError("type_b is about a second operand, but there is only one; leave it out")
        return [Pairing(contraction, (0,), options)], values
    types = tuple(
        _type(each, f"operand {number}", options.type_b if number else options.type_a)
        for number, each in enumerate(values)
    )
    result = None if out is None else _type(out, "out", options.type_d)
    return pairings(parsed, tuple(map(tuple, shapes)), types, options, result, isinstance(out_layout, Partial)), values


def as_arrays(operands: Sequence[Any]) -> list[Any]:
    return [_as_array(each) if isinstance(each, _PLAIN_NUMBERS) else each for each in operands]


def _as_array(number: Any) -> Any:
    """A Python integer becomes float64, as it would beside any floating operand."""
    return np.asarray(float(number) if isinstance(number, int) else number)


def _shape(operand: Any, number: int) -> Shape:
    shape: Shape | None = getattr(operand, "shape", None)
    if shape is not None:
        return shape
    with about(f"operand {number}"):
        if operand is None:
            raise ArgumentError("it is None; pass an array on every rank, or an Array with the layout Root")
        return spec_of_array(operand).view.shape


def _spec(operand: Any) -> ArraySpec:
    return spec_of_array(operand._stored if type(operand) is Array else operand)


def _type(operand: Any, name: str, declared: Any) -> ElementType:
    """The type that an option declares for the operand, or else its own."""
    with about(name):
        spec = _spec(operand)
        return element_type(spec.dtype if declared is None else declared, "its type")


def factors_of(pairing: Pairing, values: list[Any], comm: Any, stream: Any) -> tuple[Any, Any]:
    """A product's A and B, which are taken out of `values`, so that a result in between is freed when it has served."""
    contraction, factors = pairing.contraction, []
    for number, term in zip(pairing.operands, contraction):
        factor, values[number] = values[number], None
        if type(factor) is Array and isinstance(factor._layout, Cyclic) and factor._ranks > 1:
            factor = _with_strided_diagonal(factor, term or "", comm, stream)
        factors.append(factor)
    if contraction.b is None:
        try:
            factors.append(_one(_type(factors[0], "operand 0", pairing.options.type_a), _spec(factors[0]).device))
        except Exception as error:
            refuse(comm, error)
    return factors[0], factors[1]


def _with_strided_diagonal(array: Array, term: str, comm: Any, stream: Any) -> Array:
    """A sharded copy if an index is repeated on a block-cyclic axis, where no stride would walk its diagonal."""
    assert isinstance(array._layout, Cyclic)
    for axis in array._layout._axes if len(term) == array.ndim else ():
        if term.count(term[axis]) > 1:
            return array._moved(Sharded(axis), comm, stream)
    return array


@cache
def _one(type_: ElementType, device: int | None) -> Any:
    """The number 1, by which a lone operand is multiplied, in the memory that holds that operand."""
    one = np.ones(1, type_.dtype)
    if device is None:
        return one
    import cupy

    with cupy.cuda.Device(device):
        _KEPT_ON_DEVICE.append(memory := cupy.asarray(one.view(np.uint8)))
        cupy.cuda.get_current_stream().synchronize()
    return Pointer(memory.data.ptr, ArraySpec(type_.name, type_.size, View(0, (1,), (0,)), C_LIBRARY, device))


def tensordot_subscripts(a: Any, b: Any, axes: Any) -> str:
    """The einsum of `numpy.tensordot`, in which no extent broadcasts."""
    shapes = [() if isinstance(each, _PLAIN_NUMBERS) else _shape(each, number) for number, each in enumerate((a, b))]
    if not np.iterable(axes):
        count = whole_number(axes, "axes")
        if count > min(map(len, shapes)):
            raise ArgumentError(f"axes is {count}, but a has {len(shapes[0])} axes and b has {len(shapes[1])}")
        axes = range(-count, 0), range(count)
    if len(sides := list(axes)) != 2:
        raise ArgumentError(f"axes is {axes!r}; pass a count, or a pair such as ([1, 2], [0, 1])")
    in_a, in_b = map(_summed_axes, sides, shapes, "ab")
    extents = [[shape[axis] for axis in summed] for shape, summed in zip(shapes, (in_a, in_b))]
    if extents[0] != extents[1]:
        raise ArgumentError(f"axes sums over extents {extents[0]} of a, but {extents[1]} of b; they must be equal")
    if len(shapes[0]) + len(shapes[1]) > len(ascii_letters):
        raise UnsupportedError(f"a and b have more than {len(ascii_letters)} axes together; merge some")

    left, right = ascii_letters[: len(shapes[0])], list(ascii_letters[len(shapes[0]) :][: len(shapes[1])])
    for i, j in zip(in_a, in_b):
        right[j] = left[i]
    kept = [index for index in (*left, *right) if (index in left) != (index in right)]
    return f"{left},{''.join(right)}->{''.join(kept)}"


def _summed_axes(given: Any, shape: Shape, name: str) -> list[int]:
    axes = [whole_number(axis, "each of axes", None) for axis in (given if np.iterable(given) else [given])]
    if any(not -len(shape) <= axis < len(shape) for axis in axes):
        raise ArgumentError(f"axes names {axes} of {name}, which has {len(shape)} axes")
    if len({axis % len(shape) for axis in axes}) < len(axes):
        raise ArgumentError(f"axes names {axes} of {name}; name each axis once")
    return axes
