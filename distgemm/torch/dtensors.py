"""DTensors as Arrays, and results as DTensors."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from distgemm.api.arrays import Array, assembled
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Box, Layout, Partial, Replicated, Sharded
from distgemm.quantities import ceil_div

# For each dimension of a mesh, the axis that it shards, or how all ranks hold the whole.
Sharding = tuple[int, ...] | Replicated | Partial


class MeshRanks(NamedTuple):
    """What one rank knows of a call's mesh. Ranks are those of torch.distributed."""

    shape: Shape
    members: tuple[int, ...]  # row by row
    own: int


def _library() -> Any:
    """A program that has a DTensor has imported it, and others are spared the time."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: Any) -> bool:
    return _library() is not None and isinstance(value, _library().DTensor)


def mesh_ranks(dtensors: Sequence[Any]) -> MeshRanks:
    mesh = dtensors[0].device_mesh
    if any(each.device_mesh != mesh for each in dtensors):
        raise ArgumentError("the DTensors have different meshes; put them all on one")
    if mesh.ndim > 2:
        raise UnsupportedError(f"the mesh has {mesh.ndim} dimensions; use one of one or two")
    for placement in (placement for each in dtensors for placement in each.placements):
        if not (type(placement) is _library().Shard or placement.is_replicate() or placement.is_partial()):
            raise UnsupportedError(f"a DTensor has the placement {placement!r}; use Shard, Replicate or Partial")
    members, own = tuple(mesh.mesh.flatten().tolist()), torch.distributed.get_rank()
    for each in dtensors if own in members else ():
        _check_piece(each, members.index(own))
    return MeshRanks(tuple(mesh.shape), members, own)


def _check_piece(dtensor: Any, place: int) -> None:
    shape, piece = tuple(dtensor.shape), tuple(dtensor._local_tensor.shape)
    axes = [each.dim if each.is_shard() else None for each in dtensor.placements]
    due = tuple(_box(axes, tuple(dtensor.device_mesh.shape), shape, place)[1])
    if piece != due and not (0 in piece and 0 in due):
        raise ArgumentError(
            f"a DTensor of shape {shape} has a local shape of {piece} where {due} is due; cut uneven shards as "
            "torch.chunk does, and give DTensor.from_local their `shape` and `stride`"
        )


def check_mesh(everyone: Sequence[MeshRanks]) -> None:
    """Refuses a mesh unless its ranks, row by row, are the communicator's in their order."""
    processes = tuple(each.own for each in everyone)
    for each in everyone:
        if each.members != processes or each.shape != everyone[0].shape:
            raise ArgumentError(
                f"the mesh has PyTorch's ranks {each.members}, but the communicator has its ranks {processes}; pass a "
                "`comm` of the mesh's ranks in the mesh's order, such as one from MPI.COMM_WORLD.Split"
            )


def sharding_of(dtensor: Any) -> Sharding:
    """The DTensor's own sharding, or the nearest one that a layout can describe."""
    placements, sizes = dtensor.placements, dtensor.device_mesh.shape
    axes = [each.dim % dtensor.ndim if each.is_shard() and size > 1 else None for each, size in zip(placements, sizes)]
    if any(axis is not None for axis in axes):
        return completed_sharding(axes, tuple(dtensor.shape))
    dividing = [each for each, size in zip(placements, sizes) if size > 1] or placements
    if all(type(each) is _library().Partial and each.reduce_op == "sum" for each in dividing):
        return Partial()
    return (placements[0].dim % dtensor.ndim,) if len(sizes) == 1 and placements[0].is_shard() else Replicated()


def completed_sharding(axes: Sequence[int | None], shape: Shape) -> Sharding:
    """No layout has replicas or addends of a shard, so a mesh dimension without an axis gets the longest free one."""
    if all(axis is None for axis in axes):
        return Replicated()
    spare = max(range(len(shape)), key=lambda axis: (axis not in axes, shape[axis]))
    return tuple(spare if axis is None else axis for axis in axes)


def _placements(sharding: Sharding, mesh: Any) -> list[Any]:
    if isinstance(sharding, tuple):
        return [_library().Shard(axis) for axis in sharding]
    return [_library().Partial() if isinstance(sharding, Partial) else _library().Replicate()] * int(mesh.ndim)


def layout_of(sharding: Sharding, mesh: Any, shape: Shape, rank: int) -> Layout:
    if not isinstance(sharding, tuple):
        return sharding
    counts = tuple(mesh.shape)
    axes = {axis for axis, count in zip(sharding, counts) if count > 1} or {sharding[0]}
    if len(axes) > 1:
        return Box(shape, *_box(sharding, counts, shape, rank))
    axis = axes.pop()
    return Sharded(axis, [_box(sharding, counts, shape, each)[1][axis] for each in range(mesh.size())])


def _box(axes: Sequence[int | None], counts: Shape, shape: Shape, rank: int) -> tuple[list[int], list[int]]:
    """The start and the extents of a rank's piece. Each mesh dimension in turn cuts as `torch.chunk` does."""
    start, extents = [0] * len(shape), list(shape)
    for axis, count, place in zip(axes, counts, divmod(rank, counts[1]) if len(counts) == 2 else [rank]):
        if axis is None:
            continue
        chunk = ceil_div(extents[axis], count)
        skipped = min(place * chunk, extents[axis])
        start[axis], extents[axis] = start[axis] + skipped, min(chunk, extents[axis] - skipped)
    return start, extents


def as_array(dtensor: Any, comm: Any, rank: int) -> Array:
    """Collective. PyTorch brings the DTensor to its nearest sharding, and its gradient back."""
    mesh, shape, sharding = dtensor.device_mesh, tuple(dtensor.shape), sharding_of(dtensor)
    # Along a mesh dimension of one rank all placements are alike, but PyTorch refuses to turn some into others.
    choices = zip(dtensor.placements, _placements(sharding, mesh), mesh.shape)
    placements = [own if size == 1 else wanted for own, wanted, size in choices]
    if list(dtensor.placements) != placements:
        dtensor = dtensor.redistribute(placements=placements)
    of_gradient = [_library().Replicate() if each.is_partial() else each for each in placements]
    local = dtensor.to_local(grad_placements=tuple(of_gradient))
    layout = layout_of(sharding, mesh, shape, rank)
    due = layout._held_below(shape, shape, rank, mesh.size())
    return assembled(local.reshape(due), layout, shape, comm, rank, mesh.size())


def stated_sharding(layout: Layout, mesh: Any, shape: Shape, rank: int) -> Sharding:
    """That of a result whose `out_layout` is this, with its axis numbered."""
    if isinstance(layout, Replicated | Partial):
        return layout
    if isinstance(layout, Sharded):
        sharding = (int(layout.axis),) * int(mesh.ndim)
        if layout.sizes is None or layout == layout_of(sharding, mesh, shape, rank):
            return sharding
    raise UnsupportedError(
        f"out_layout is {layout}, which no DTensor has; use Replicated(), Partial() or Sharded(axis)"
    )


def as_dtensor(result: Array, sharding: Sharding, mesh: Any) -> Any:
    shape, strides = torch.Size(result.shape), torch.empty(result.shape, device="meta").stride()
    placements = _placements(sharding, mesh)
    dtensor = _library().DTensor.from_local(
        result.local, mesh, placements, run_check=False, shape=shape, stride=strides
    )
    if sharding == Partial() and dtensor.requires_grad:  # each addend needs the whole gradient
        dtensor.register_hook(lambda gradient: gradient.redistribute(placements=_placements(Replicated(), mesh)))
    return dtensor
