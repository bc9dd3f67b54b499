"""Lists of matrices as tables. One matrix of each list stands for it in the call, and the others lie at offsets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.protocols import Engine
from distgemm.errors import ArgumentError, DistGemmError, UnsupportedError
from distgemm.grouped.forms import Listed
from distgemm.grouped.overlap import overlapping_pair
from distgemm.grouped.tables import Blocks, Column
from distgemm.layout.overlap import overlaps_itself
from distgemm.problem.call import ArraySpec
from distgemm.problem.elements import FLOAT64
from distgemm.problem.options import MatmulOptions, transposes
from distgemm.problem.refs import Ref
from distgemm.runtime.adapters import ADAPTERS
from distgemm.runtime.adapters.base import NeedsCopy
from distgemm.runtime.arguments import regular_copy


class _List(NamedTuple):
    blocks: Blocks
    first: Any  # the matrix from which the offsets count
    spans: tuple[Column, Column]  # the addresses of the matrices that are not empty
    owners: list[Any]


def read_lists(
    a: Any, b: Any, out: Any, options: MatmulOptions, stream: Any, engine: Engine
) -> tuple[Listed, list[Any], list[Any]]:
    """The form, the arrays that stand for a, b and out, and what keeps all addresses valid."""
    given = {"a": a, "b": b} | ({} if out is None else {"out": out})
    for role, matrices in given.items():
        if not isinstance(matrices, list | tuple):
            raise ArgumentError(f"{role} is a {type(matrices).__name__}; pass lists of matrices, or arrays and sizes")
        if len(matrices) != len(a):
            raise ArgumentError(
                f"a has {len(a)} matrices, but {role} has {len(matrices)}, so product {min(len(a), len(matrices))} "
                "lacks one"
            )
    lists = [_read_list(matrices, role, stream, engine) for role, matrices in given.items()]
    left, right = (x.blocks.transposed if transposes(options, role) else x.blocks for x, role in zip(lists, "ab"))
    for i in np.flatnonzero(left.columns != right.rows)[:1]:
        raise ArgumentError(f"product {i}: k is {left.columns[i]} in a but {right.rows[i]} in b; check transposes")
    form = Listed(left, right, None, False)
    if out is not None:
        _check_results(lists[2].blocks, left.rows, right.columns)
        # Two maps of one file share memory at any addresses.
        is_borrowed = any(ADAPTERS[type(each)].borrowed_memory(each) is not None for each in out)
        form = Listed(left, right, lists[2].blocks, is_borrowed or any(_meet(x, lists[2]) for x in lists[:2]))
    return form, [*(each.first for each in lists), None][:3], [each.owners for each in lists]


def _read_matrix(matrix: Any, role: str, stream: Any, engine: Engine) -> tuple[ArraySpec, int, Any, Any]:
    """Its spec, address and owner, and an array that has that address whenever it is read."""
    try:
        spec, address, owner = ADAPTERS[type(matrix)].read(matrix)
    except NeedsCopy as irregular:
        if role == "out":
            raise UnsupportedError("it is byte-swapped, misaligned or lazily negated; pass a plain array") from None
        spec, address, owner = regular_copy(irregular, stream, engine)
        matrix = owner
    if len(spec.view.shape) != 2:
        raise ArgumentError(f"it has shape {spec.view.shape}, but must be a matrix")
    if role == "out" and spec.view.size and (not spec.writable or overlaps_itself(spec.view)):
        raise ArgumentError("it is read-only, or overlaps itself; pass a writable matrix")
    return spec, address, owner, owner if isinstance(matrix, list | tuple) else matrix


def _read_list(matrices: Sequence[Any], role: str, stream: Any, engine: Engine) -> _List:
    readings = []
    try:
        for matrix in matrices or [np.empty((0, 0))]:
            readings.append(_read_matrix(matrix, role, stream, engine))
    except DistGemmError as error:
        raise type(error)(f"product {len(readings)}: {role}: {error}") from None
    specs, addresses, owners, arrays = zip(*readings)
    table = np.array([(*spec.view.shape, *spec.view.strides) for spec in specs], np.int64)[: len(matrices)]
    rows, columns, down, across = np.ascontiguousarray(table.T)
    kept = np.flatnonzero(rows * columns)
    first = int(kept[0]) if len(kept) else 0
    like, kinds = specs[first], [(spec.dtype, spec.library, spec.device, spec.conjugated) for spec in specs]
    for i in (i for i, kind in enumerate(kinds) if kind != kinds[first]):
        raise ArgumentError(
            f"product {i}: {role} is {_kind(specs[i])}, but that of product {first} is {_kind(like)}; the matrices of "
            "one list must be alike"
        )
    offset, rest = np.divmod(np.array(addresses[: len(matrices)], np.int64) - addresses[first], like.itemsize)
    for i in kept[rest[kept] != 0][:1]:
        raise UnsupportedError(
            f"product {i}: {role} does not lie a whole number of elements from that of product {first}; pass copies"
        )
    blocks = Blocks(offset, rows, columns, down, across, Ref(role, FLOAT64, like.view))
    low, high = (addresses[first] + side * like.itemsize for side in blocks.take(kept).spans)
    return _List(blocks, arrays[first], (low, high), list(owners))


def _kind(spec: ArraySpec) -> str:
    where = "the host" if spec.device is None else f"GPU {spec.device}"
    return f"a {'lazily conjugated ' * spec.conjugated}{spec.library} array of {spec.dtype} on {where}"


def _check_results(out: Blocks, m: Column, n: Column) -> None:
    for i in np.flatnonzero((out.rows != m) | (out.columns != n))[:1]:
        raise ArgumentError(f"product {i}: out is {out.rows[i]} x {out.columns[i]}, but the result is {m[i]} x {n[i]}")
    kept = np.flatnonzero(out.sizes)
    if pair := overlapping_pair(out.take(kept), kept):
        raise ArgumentError(f"the outputs of product {pair[0]} and product {pair[1]} overlap; give each its own")


def _meet(inputs: _List, outputs: _List) -> bool:
    """Whether any two span a common address."""
    (low, high), (starts, stops) = inputs.spans, outputs.spans
    return bool((np.searchsorted(np.sort(low), stops) > np.searchsorted(np.sort(high), starts, "right")).any())
