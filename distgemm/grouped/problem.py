"""A grouped call, checked. Each rank reads its own tables, and the ranks compare only checksums of them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgemm.comm.team import Team
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.grouped.forms import Form, RowGroups
from distgemm.grouped.tables import Blocks, Column, Products, bounds
from distgemm.layout.layouts import Replicated, Sharded
from distgemm.layout.overlap import overlaps_itself
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.call import ROLES, ArraySpec, Call
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.operands import about, numbered, read_distribution, unanimous
from distgemm.problem.options import ComputeType, MatmulOptions
from distgemm.problem.precision import Precision, resolve_precision
from distgemm.problem.product import common_options
from distgemm.problem.refs import Ref

_TYPES = *el.BLAS_TYPES, el.FLOAT16, el.BFLOAT16
_UNBUILT_OPTIONS = "type_a", "type_b", "type_c", "reduce_type", "epilog", "reproducible", "fill"
_COMPUTE_TYPES = None, ComputeType.COMPUTE_32F, ComputeType.COMPUTE_64F
_AXIS_NAMES = {"a": {"m": 0, "k": 1}, "b": {"batch": 0, "k": 1, "n": 2}}


class Routing(NamedTuple):
    """Rows that go to the ranks with their groups."""

    a: Ref
    b: Ref
    out: Ref
    sizes: Column  # by rank and group
    groups: Column  # each rank's first, and the end of the last


@dataclass(frozen=True)
class GroupedProblem:
    """What one rank knows of a grouped product."""

    name: str
    precision: Precision
    products: Products  # those that make this rank's result
    scaled: bool  # whether alpha may differ from 1
    new_arrays: tuple[ArraySpec | None, ...]  # what each rank allocates
    overlaps: bool  # on some rank the result may share memory with an input
    is_divided: bool  # all ranks want the same products, and share the work
    routing: Routing | None
    replicated: list[Blocks]  # the inputs that must be equal on all ranks


class _Summary(NamedTuple):
    """What a rank tells the others."""

    checksum: int
    new_array: ArraySpec | None
    overlaps: bool
    sizes: Column | None  # of its own rows' groups


def read_problem(call: Call, calls: Sequence[Call], team: Team, has_device: bool) -> GroupedProblem:
    """Collective."""
    unanimous([each.grouping or "a plain product" for each in calls], "the kind of call")
    form: Form = call.grouping
    options, precision = call.settings.options, _precision(calls, form, has_device)
    has_own_rows, groups = _read_layouts(calls, form)
    beta_is_zero = call.scalars.beta_is_zero
    reads_c = any(each.specs.c for each in calls) if beta_is_zero is None else not beta_is_zero
    refs: dict[str, Ref] = {}

    def summarise() -> _Summary:
        out, new_array = _result(call, form, precision.d)
        for role, spec in zip(ROLES, (*call.specs[:2], _addend(call, form, out) if reads_c else None, out)):
            if spec:
                refs[role] = Ref(role, element_type(spec.dtype), spec.view, spec.conjugated)
        checksum = zlib.crc32(np.array([*form.fields().values()]).data) if team.size > 1 else 0
        overlaps = form.overlaps or bool(refs.keys() & call.overlapping)
        return _Summary(checksum, new_array, overlaps, form.sizes if isinstance(form, RowGroups) else None)

    everyone = team.allgather_checked(summarise)
    if not has_own_rows and len({each.checksum for each in everyone}) > 1:
        _refuse_unequal(team.allgather_checked(form.fields))
    a, b, out, routing = refs["a"], refs["b"], refs["out"], None
    if groups is not None:
        sizes = _sizes_by_rank([each.sizes for each in everyone], int(groups[-1]))
        if len(groups) > 2 and a.view.shape[1] and not call.scalars.alpha_is_zero:
            routing = Routing(a, b, out, sizes, groups)
    products = form.products(a, b, out, options)
    if call.scalars.alpha_is_zero:
        products = products.without_terms()
    if "c" in refs:
        products = products._replace(c=products.dest if call.c_is_out else form.products(a, b, refs["c"], options).dest)
    replicated = [each for each in (products.a, products.b, products.c) if each] * (team.size > 1)
    if has_own_rows:
        is_whole = isinstance(call.settings.b_layout, Replicated) and not call.scalars.alpha_is_zero
        replicated = [Blocks.batch(b)] * (is_whole and team.size > 1)
    return GroupedProblem(
        form.name,
        precision,
        products,
        not call.scalars.alpha_is_one,
        tuple(each.new_array for each in everyone),
        any(each.overlaps for each in everyone),
        team.size > 1 and not has_own_rows,
        routing,
        replicated,
    )


def _precision(calls: Sequence[Call], form: Form, has_device: bool) -> Precision:
    options, plain = common_options(calls), MatmulOptions()
    unbuilt = [name for name in _UNBUILT_OPTIONS if getattr(options, name) != getattr(plain, name)]
    unbuilt += [f"compute_type={str(options.compute_type)!r}"] * (options.compute_type not in _COMPUTE_TYPES)
    unbuilt += [role for role in ROLES[4:] if any(call.spec(role) for call in calls)]
    unbuilt += ["a scale"] * any(call.scalars.has_scales for call in calls)
    unbuilt += ["split"] * any(call.settings.split != "auto" for call in calls)
    if unbuilt:
        raise UnsupportedError(f"grouped products do not take {unbuilt[0]}; leave it out, or use matmul")
    types: list[ElementType | None] = []
    for role, name in (("a", "a"), ("b", "b"), ("out", form.out_name)):
        specs = [call.spec(role) for call in calls]
        with about(name):
            if role != "out" and not all(specs):
                raise ArgumentError(f"rank {specs.index(None)} passed None; pass an array, which may be empty")
            if has_device and any(spec and spec.device is None and spec.view.size for spec in specs):
                raise UnsupportedError("it is on the host, but grouped products on a GPU need device arrays; copy it")
            dtype = unanimous([spec and spec.dtype for spec in specs], "the type")
            types.append(element_type(dtype, "its type") if dtype else None)
            if types[-1] and types[-1] not in _TYPES:
                raise UnsupportedError(f"it is {dtype}, but grouped products take {', '.join(map(str, _TYPES))}")
    a, b, out = types
    assert a and b
    precision = resolve_precision(a, b, out, options)
    if precision.d not in _TYPES:
        raise UnsupportedError(f"type_d is {precision.d}, but grouped products give {', '.join(map(str, _TYPES))}")
    return precision


def _read_layouts(calls: Sequence[Call], form: Form) -> tuple[bool, Column | None]:
    """Whether each rank has rows of its own, and for rows in groups, where the shards of B begin and end."""
    layouts = {role: [call.settings.layout(role) for call in calls] for role in ROLES[:4]}
    kinds = {role: unanimous([type(each).__name__ for each in own], f"{role}_layout") for role, own in layouts.items()}
    sharded = "".join(role for role, kind in kinds.items() if kind != Replicated.__name__)
    if not isinstance(form, RowGroups) and not sharded:
        return False, None
    extents = {}
    for role, names in _AXIS_NAMES.items() if isinstance(form, RowGroups) and sharded in ("", "a", "ab") else ():
        with about(role):
            specs = [call.spec(role) for call in calls]
            if shape := next((x.view.shape for x in specs if x and len(x.view.shape) != len(names)), None):
                raise ArgumentError(f"it has shape {shape}, but with sizes a is (rows, k) and b is (groups, k, n)")
            own = numbered(layouts[role], len(names), names)
            if isinstance(own[0], Replicated) or (isinstance(own[0], Sharded) and own[0].axis == 0):
                extents[role] = read_distribution(own, specs).lengths[0]
    if len(extents) < len(_AXIS_NAMES):
        raise UnsupportedError(
            "grouped products take Replicated operands, and with sizes also a_layout=Sharded(0), alone or with "
            "b_layout=Sharded(0); redistribute the operands first"
        )
    return bool(sharded), bounds(extents["b"] if sharded == "ab" else extents["b"][:1])


def _result(call: Call, form: Form, type_: ElementType) -> tuple[ArraySpec, ArraySpec | None]:
    """The array that stands for the result, and the same again if it has to be allocated."""
    a, b, _, out, *_ = call.specs
    assert a and b
    shape = form.result_shape(a.view, b.view, out and out.view, call.settings.options)
    if out is None:
        new = ArraySpec(type_.name, type_.size, View.dense(shape), a.library, a.device)
        return new, new
    with about(form.out_name):
        if out.view.shape != shape:
            raise ArgumentError(f"it has shape {out.view.shape}, but the result has {shape}")
        if out.view.size and (not out.writable or overlaps_itself(out.view)):
            raise ArgumentError("it is read-only, or overlaps itself; pass a writable array")
    return out, None


def _addend(call: Call, form: Form, out: ArraySpec) -> ArraySpec | None:
    """C, whose blocks lie in it as the result's do in theirs."""
    a, b, c, *_ = call.specs
    assert a and b
    form.result_shape(a.view, b.view, c and c.view, call.settings.options)
    if c and c.dtype != out.dtype:
        raise UnsupportedError(f"c is {c.dtype} and d is {out.dtype}, but grouped products need one type for both")
    return c


def _refuse_unequal(everyone: list[dict[str, Column]]) -> None:
    for name in everyone[0]:
        columns = [fields[name] for fields in everyone]
        unanimous([len(column) for column in columns], "the number of products")
        for product in np.flatnonzero((np.array(columns) != columns[0]).any(axis=0))[:1]:
            with about(f"product {product}"):
                unanimous([int(column[product]) for column in columns], name)


def _sizes_by_rank(everyone: Sequence[Column | None], groups: int) -> Column:
    for rank, sizes in enumerate(everyone):
        if sizes is not None and len(sizes) != groups:
            raise ArgumentError(
                f"sizes has {len(sizes)} entries{f' on rank {rank}' * (len(everyone) > 1)}, but b has {groups} groups "
                f"over all ranks, so product {min(len(sizes), groups)} lacks one; give a size for every group"
            )
    return np.array(everyone, np.int64)
