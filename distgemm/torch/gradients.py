"""The backward pass of a contraction. Each gradient is one more contraction, made by distgemm.

A replicated array stands for one value, so its gradient is replicated. Each addend of a Partial array changes the sum
alike, so that gradient is replicated too. Any other lies as its array does.
"""

from collections.abc import Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import torch

from distgemm.api.arrays import Array, assembled
from distgemm.api.contractions import einsum
from distgemm.errors import UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Layout, Partial, Replicated
from distgemm.problem.options import MatmulOptions
from distgemm.problem.subscripts import index_extents


class Input(NamedTuple):
    """An operand as the backward pass sees it."""

    term: str  # a letter for each axis
    weight: complex  # the number by which its part of the result is multiplied
    is_factor: bool  # else it is added to the product
    is_wanted: bool  # on any rank, since all of them compute its gradient together
    rounded_to: Any = None


class _Place(NamedTuple):
    """An Array without its elements, which autograd keeps or frees."""

    layout: Layout
    shape: Shape
    dtype: Any
    device: Any

    @property
    def gradient_layout(self) -> Layout:
        return Replicated() if isinstance(self.layout, Partial) else self.layout


def _place_of(array: Array) -> _Place:
    return _Place(array.layout, array.shape, array.dtype, array._stored.device)


def recorded(
    result: Array, output: str, operands: Sequence[Array], inputs: Sequence[Input], options: MatmulOptions
) -> Array:
    """The result, with its elements tied to the operands' in autograd's graph."""
    backward = _Backward(result, output, operands, inputs, options)
    # It makes a rank whose own pieces need no gradient take part in the others'.
    anchor = torch.empty(0, requires_grad=True)
    local = _Contraction.apply(backward, result, anchor, *(each._taken_apart()[0] for each in operands))
    return result._view(local, result.layout, result.shape)


class _Contraction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, backward: "_Backward", result: Array, anchor: Any, *tensors: Any) -> Any:
        context.backward_pass = backward
        context.save_for_backward(*(each if is_read else None for each, is_read in zip(tensors, backward.are_read)))
        return result._stored.detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("distgemm.torch has no second derivatives; leave out create_graph=True")
        return None, None, None, *context.backward_pass.gradients(gradient, context.saved_tensors)


class _Backward:
    def __init__(
        self, result: Array, output: str, operands: Sequence[Array], inputs: Sequence[Input], options: MatmulOptions
    ) -> None:
        letters = dict(zip(map(ord, dict.fromkeys(output + "".join(each.term for each in inputs))), ascii_letters))
        self._inputs = [each._replace(term=each.term.translate(letters)) for each in inputs]
        self._output, self._result = output.translate(letters), _place_of(result)
        self._places = [_place_of(each) for each in operands]
        self._comm, self._rank, self._ranks = result._comm, result._rank, result._ranks
        self._options = options
        wanted = [number for number, each in enumerate(inputs) if each.is_wanted]
        self.are_read = [any(number in self._partners(each) for each in wanted) for number in range(len(inputs))]

    def _partners(self, number: int) -> list[int]:
        """The operands by which this one is multiplied."""
        factors = [other for other, each in enumerate(self._inputs) if each.is_factor]
        return [other for other in factors if other != number] if number in factors else []

    def _array(self, tensor: Any, layout: Layout, shape: Shape) -> Array:
        return assembled(tensor, layout, shape, self._comm, self._rank, self._ranks)

    def gradients(self, gradient: Any, tensors: Sequence[Any]) -> list[Any]:
        """Collective. This rank's part of each operand's gradient, or None where no rank wants it."""
        upstream = self._array(gradient, self._result.gradient_layout, self._result.shape)
        found = []
        for number, (each, place) in enumerate(zip(self._inputs, self._places)):
            local = self._gradient(number, upstream, tensors) if each.is_wanted else None
            if local is not None and local.is_complex() and not place.dtype.is_complex:
                local = local.real
            found.append(None if local is None else local.to(place.device, place.dtype))
        return found

    def _gradient(self, number: int, upstream: Array, tensors: Sequence[Any]) -> Any:
        own, place, partners = self._inputs[number], self._places[number], self._partners(number)
        terms = [self._output, *(self._inputs[other].term for other in partners)]
        arrays = [upstream, *(self._array(tensors[other].conj(), *self._places[other][:2]) for other in partners)]
        weight, options = own.weight.conjugate(), self._options_for(partners)

        def contracted(term: str, layout: Layout) -> Any:
            if terms == [term]:
                return weight * upstream.to(layout).local
            layout = layout._sized(place.shape, self._ranks)
            return einsum(f"{','.join(terms)}->{term}", *arrays, alpha=weight, out_layout=layout, options=options).local

        # An axis that was broadcast is summed over. Along one that was summed alone, the gradient is constant.
        extents = index_extents(terms, [each.shape for each in arrays], own.term)
        varying = "".join(dict.fromkeys(index for index, n in zip(own.term, place.shape) if extents.get(index) == n))
        if varying == own.term:
            return contracted(varying, place.gradient_layout)
        target = self._array(None, place.gradient_layout, place.shape)
        return _spread(contracted(varying, Replicated()), varying, own.term, target)

    def _options_for(self, partners: Sequence[int]) -> MatmulOptions:
        """Those of the forward product that still apply. Its compute type may not suit a gradient of another type."""
        options, roundings = self._options, [self._inputs[other].rounded_to for other in partners]
        is_uniform = all(self._places[other].dtype == self._result.dtype for other in partners) and not any(roundings)
        return MatmulOptions(
            type_b=roundings[0] if len(partners) == 1 else None,
            compute_type=options.compute_type if partners and is_uniform else None,
            max_workspace_bytes=options.max_workspace_bytes,
            reproducible=options.reproducible,
        )


def _spread(values: Any, varying: str, term: str, target: Array) -> Any:
    """The target's local elements, from whole `values` with the axes `varying`. They are 0 off a diagonal of `term`."""
    lines = [torch.as_tensor(target.indices(axis), device=values.device) for axis in range(len(term))]
    grids = torch.meshgrid(*lines, indexing="ij")
    local = values[tuple(grids[term.index(index)] for index in varying)].expand(grids[0].shape)
    for axis, index in enumerate(term):
        if term.index(index) != axis:
            local = torch.where(grids[axis] == grids[term.index(index)], local, 0)
    return local
