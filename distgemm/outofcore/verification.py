"""Verifies a result as its file holds it, so that the check covers writing and resuming too."""

from dataclasses import replace
from math import prod

from distgemm.compiler.dry_run import distribution_of
from distgemm.layout.indices import Shape
from distgemm.layout.view import blocks, boxes
from distgemm.outofcore.files.arrays import Array, slices
from distgemm.outofcore.product import FileProduct, file_order_layout, local_shard
from distgemm.outofcore.supervisor import Supervisor
from distgemm.problem.call import Settings
from distgemm.verify import Verdict, verify
from distgemm.verify.projection import Shard

_AT_ONCE = 1 << 14


def _steps(extents: Shape) -> Shape:
    """The extents checked at once, which bound the check's vectors. One as long as the others reads little twice."""
    *batch, m, n, k = extents
    rows, columns, terms = (
        max(1, min(own, max(_AT_ONCE, min(others)))) for own, *others in ((m, n, k), (n, m, k), (k, m, n))
    )
    matrices = next(blocks(tuple(max(extent, 1) for extent in batch), _AT_ONCE // max(rows, terms)))[1]
    return *matrices, rows, columns, terms


def verify_file(product: FileProduct, arrays: dict[str, Array], result: Array, supervisor: Supervisor) -> Verdict:
    """The verdict of Freivalds' check on one window of the result after another. Collective."""
    team, problem = supervisor.team, product.problem
    *step, k_step = _steps(problem.extents)
    error, done, result = 0.0, 0, result.reshape(problem.extents[:-1], order="A")
    with supervisor.progress("verifying", result.size) as show:
        for starts, shape in boxes(result.shape, tuple(step)):
            windows = product.windows(arrays, (starts[-len(product.shape) :], shape[-len(product.shape) :]))
            inputs = {
                role: Shard(array, distribution_of(role, array.shape, Settings(), team.size))
                for role, array in windows.items()
            }
            layout = file_order_layout(shape, team.size, result.flags.fnc)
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
