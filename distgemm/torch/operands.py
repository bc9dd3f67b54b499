"""The operands of a call from PyTorch, as all ranks know them, and its result in their kind."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from distgemm.api.array_calls import UNSTATED, comm_and_context
from distgemm.api.arrays import Array, array_of_pieces
from distgemm.api.communicators import refusing
from distgemm.errors import ArgumentError
from distgemm.layout.layouts import Layout, Replicated
from distgemm.problem.call import ArraySpec, checked_layout
from distgemm.problem.operands import about, unanimous
from distgemm.problem.subscripts import index_extents
from distgemm.runtime.adapters import spec_of_array
from distgemm.runtime.adapters.torch_tensors import on_stream
from distgemm.torch import dtensors

Names = Callable[[int], Mapping[str, int]]  # the axes that names stand for, given an array's number of axes


class _Piece(NamedTuple):
    """What one rank says of an operand."""

    kind: str | None  # None if it passed none
    requires_grad: bool = False
    spec: ArraySpec | None = None  # this and the rest are a plain tensor's
    ndim: int | None = None
    layout: Layout | None = None


def requires_grad(value: Any) -> bool:
    tensor = value._stored if type(value) is Array else value
    return bool(torch.is_grad_enabled() and getattr(tensor, "requires_grad", False))


class Operands:
    """Collective. `values` and `layouts` are by the operands' names; only a plain operand's layout is read."""

    def __init__(self, values: Mapping[str, Any], layouts: Mapping[str, Any], comm: Any) -> None:
        self.values = dict(values)
        own = [each._local_tensor if dtensors.is_dtensor(each) else each for each in values.values()]
        self.comm, self.context = comm_and_context([*own, None], comm)
        sharded = [each for each in values.values() if dtensors.is_dtensor(each)]

        def describe() -> tuple[list[_Piece], dtensors.MeshRanks | None]:
            pieces = [self._piece(name, layouts.get(name, UNSTATED)) for name in values]
            return pieces, dtensors.mesh_ranks(sharded) if sharded else None

        pieces, meshes = zip(*self.context._dispatcher.together(describe))
        self._pieces: dict[str, tuple[_Piece, ...]] = dict(zip(values, zip(*pieces)))
        for name, everyone in self._pieces.items():
            if unanimous([each.kind for each in everyone], f"what {name} is") not in (None, "a tensor"):
                unanimous([each.kind for each in everyone], f"what {name} is", absent_counts=True)
        self.wanted = {name for name, everyone in self._pieces.items() if any(each.requires_grad for each in everyone)}
        self.mesh = sharded[0].device_mesh if sharded else None
        if sharded:
            dtensors.check_mesh(meshes)
        self._sharding: dtensors.Sharding = Replicated()  # of the result

    def _piece(self, name: str, layout: Any) -> _Piece:
        value = self.values[name]
        if dtensors.is_dtensor(value):
            return _Piece("a DTensor", requires_grad(value))
        with about(name):
            if type(value) is Array:
                if not torch.is_tensor(value._stored):
                    raise ArgumentError("its `local` is no tensor; make the Array from a torch.Tensor")
                return _Piece("an Array", requires_grad(value))
            layout = checked_layout(layout, "its layout")
            if value is None:
                return _Piece(None, layout=layout)
            if not torch.is_tensor(value):
                value = self.values[name] = _as_tensor(value)
            return _Piece("a tensor", requires_grad(value), spec_of_array(value), value.ndim, layout)

    def is_passed(self, name: str) -> bool:
        return any(each.kind for each in self._pieces[name])

    def is_plain(self, name: str) -> bool:
        return all(each.kind in (None, "a tensor") for each in self._pieces[name])

    def array(self, name: str, names: Names = lambda ndim: {}) -> Array:
        """Collective. The operand as an Array whose elements are the caller's in autograd's graph."""
        value, everyone = self.values[name], self._pieces[name]
        if type(value) is Array:
            return value
        if dtensors.is_dtensor(value):
            return dtensors.as_array(value, self.comm, self.context.rank)
        _, _, specs, ndims, layouts = zip(*everyone)
        with about(name):
            return array_of_pieces(value, specs, ndims, layouts, self.comm, self.context.rank, names)

    def following(self, stream: Any) -> Any:
        """Makes `stream` PyTorch's current one. Autograd then runs the backward pass on it as well."""
        if stream is None or self.context.device is None or not torch.cuda.is_initialized():
            return nullcontext()
        with refusing(self.comm):
            return on_stream(self.context._dispatcher.engine.stream_handle(stream))

    def dtensor_layout(
        self, stated: Any, names: Mapping[str, int], terms: Mapping[str, str], arrays: Mapping[str, Array], output: str
    ) -> Layout:
        """The layout of a result that becomes a DTensor. `terms` has the subscripts of the factors and of any c.

        Unless it is stated, each dimension of the mesh keeps the axis that it shards in c, or in the largest factor.
        """
        with refusing(self.comm):
            shapes = [arrays[name].shape for name in terms]
            extents = index_extents(list(terms.values()), shapes, f"{','.join(terms.values())}->{output}")
            shape = tuple(extents[index] for index in output)
            if stated is not None:
                layout = checked_layout(stated, "out_layout")._numbered(len(shape), names)
                self._sharding = dtensors.stated_sharding(layout, self.mesh, shape, self.context.rank)
            else:
                order = sorted(terms, key=lambda name: (name != "c", -prod(arrays[name].shape)))
                sources = [(self.values[name], terms[name]) for name in order]
                self._sharding = dtensors.completed_sharding(_kept_axes(sources, output, self.mesh), shape)
        return dtensors.layout_of(self._sharding, self.mesh, shape, self.context.rank)

    def returned(self, result: Array, factors: Sequence[str]) -> Any:
        """The result as a DTensor if an operand is one, as an Array if a factor is one, and else as a tensor."""
        if self.mesh is not None:
            return dtensors.as_dtensor(result, self._sharding, self.mesh)
        return result.local if all(map(self.is_plain, factors)) else result


def _kept_axes(sources: Sequence[tuple[Any, str]], output: str, mesh: Any) -> list[int | None]:
    """For each dimension of the mesh, the first axis of the result that it shards in one of these operands."""
    axes: list[int | None] = [None] * mesh.ndim
    for value, term in reversed(sources):
        for dimension, placement in enumerate(value.placements if dtensors.is_dtensor(value) else ()):
            if placement.is_shard() and term[placement.dim] in output:
                axes[dimension] = output.index(term[placement.dim])
    return axes


def _as_tensor(value: Any) -> Any:
    """A constant of another library, or a number."""
    if isinstance(value, int | float | complex | np.generic):
        return torch.as_tensor(np.asarray(float(value) if isinstance(value, int) else value))
    spec_of_array(value)  # refuses what would lose its meaning
    return (
        torch.as_tensor(np.array(value)) if isinstance(value, list | tuple | np.ndarray) else torch.from_dlpack(value)
    )
