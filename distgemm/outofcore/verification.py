"""Verifies a result as its file holds it, so that the check covers writing and resuming too."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from distgemm.compiler.dry_run import distribution_of
from distgemm.layout.indices import Shape
from distgemm.layout.view import blocks, boxes
from distgemm.outofcore.files.arrays import Array, Window, slices
from distgemm.outofcore.product import FileProduct, file_order_layout, local_shard
from distgemm.outofcore.supervisor import Supervisor
from distgemm.problem.call import Settings
from distgemm.problem.elements import element_type
from distgemm.problem.problem import Problem
from distgemm.problem.subscripts import Contraction, index_extents
from distgemm.verify import Verdict, verify
from distgemm.verify.projection import Shard
from distgemm.verify.unfolding import Unfolded, index_groups

_AT_ONCE = 1 << 14


def _steps(extents: Shape) -> Shape:
    """The extents checked at once, which bound the check's vectors. One as long as the others reads little twice."""
    *batch, m, n, k = extents
    rows, columns, terms = (
        max(1, min(own, max(_AT_ONCE, min(others)))) for own, *others in ((m, n, k), (n, m, k), (k, m, n))
    )
    matrices = next(blocks(tuple(max(extent, 1) for extent in batch), _AT_ONCE // max(rows, terms)))[1]
    return *matrices, rows, columns, terms


class _Matrices(NamedTuple):
    """A job as a batch of matrix products."""

    problem: Problem
    result: Any
    is_fortran: bool
    windows: Callable[[Window], dict[str, Any]]  # of the inputs, for one of the result


def _matrices(product: FileProduct, arrays: dict[str, Array], result: Array) -> _Matrices:
    result, ndim = result.reshape(product.problem.extents[:-1], order="A"), len(product.shape)

    def windows(window: Window) -> dict[str, Any]:
        return product.windows(arrays, (window[0][-ndim:], window[1][-ndim:]))

    return _Matrices(product.problem, result, result.flags.fnc, windows)


def _unfolded(product: FileProduct, contraction: Contraction, arrays: dict[str, Array], result: Array) -> _Matrices:
    a, b, out = contraction.a, contraction.b or "", contraction.out
    extents = index_extents((a, b), (arrays["a"].shape, arrays["b"].shape), contraction.text)
    batch, m, n, k = index_groups(a, b, out)
    forms = {"a": (a, (batch, m, k)), "b": (b, (batch, k, n)), "c": (out, (batch, m, n))}
    inputs = {role: Unfolded.of(array, *forms[role], extents) for role, array in arrays.items()}
    described = {role: (each.shape, element_type(each.array.dtype)) for role, each in inputs.items()}

    def windows(window: Window) -> dict[str, Any]:
        matrices, rows, columns = slices(*window)
        keys = {"a": (matrices, rows), "b": (matrices, slice(None), columns), "c": (matrices, rows, columns)}
        return {role: each[keys[role]] for role, each in inputs.items()}

    return _Matrices(product.problem_of(described, None), Unfolded.of(result, *forms["c"], extents), False, windows)


def verify_file(product: FileProduct, arrays: dict[str, Array], result: Array, supervisor: Supervisor) -> Verdict:
    """The verdict of Freivalds' check on one window of the result after another. Collective."""
    team, contraction = supervisor.team, product.contraction
    matrices = _unfolded(product, contraction, arrays, result) if contraction else _matrices(product, arrays, result)
    problem, result = matrices.problem, matrices.result
    *step, k_step = _steps(problem.extents)
    error, done = 0.0, 0
    with supervisor.progress("verifying", result.size) as show:
        for starts, shape in boxes(result.shape, tuple(step)):
            inputs = {
                role: Shard(array, distribution_of(role, array.shape, Settings(), team.size))
                for role, array in matrices.windows((starts, shape)).items()
            }
            layout = file_order_layout(shape, team.size, matrices.is_fortran)
            distribution = distribution_of("out", shape, Settings(out_layout=layout), team.size)
            shard = Shard(local_shard(result[slices(starts, shape)], distribution, team.rank), distribution)
            part = replace(problem, extents=(*shape, problem.extents[-1]))
            verdict = verify(team, part, inputs, shard, product.scalars, k_step)
            if verdict.failure:
                return verdict
            error = max(error, verdict.error)
            show(done := done + prod(shape))
            if done < result.size:
                supervisor.allgather_checked(lambda: None, "verification")
                supervisor.stop_if_asked()
    return Verdict(error, None)
