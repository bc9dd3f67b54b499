"""Times and verifies a generated product through the public calls."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from distgemm.api import plan
from distgemm.api.settings import is_absent, keywords_of
from distgemm.backends.host import Array
from distgemm.comm.team import Team
from distgemm.diagnostics.generated import GeneratedProduct
from distgemm.errors import MemoryLimitError
from distgemm.layout.indices import lengths
from distgemm.layout.layouts import AXIS_NAMES
from distgemm.problem import elements as el
from distgemm.problem.call import Settings, Split
from distgemm.quantities import format_bytes
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources, problem_of
from distgemm.verify import Outcome, verify
from distgemm.verify.projection import Shard


def to_device(array: Array, device: int) -> Any:
    """A CuPy copy of a host array. CuPy holds fp8 as bytes, and int4 as int8."""
    import cupy

    type_ = el.element_type(array.dtype)
    cupy.cuda.Device(device).use()
    return cupy.asarray(
        array.view(np.uint8) if type_ in el.FP8 else array.astype(np.int8) if type_ is el.INT4 else array
    )


def time_calls(team: Team, call: Callable[[], object], repeats: int, phase: str) -> list[list[float]]:
    """Each rank's seconds for each of `repeats` calls, which the ranks start together. Collective."""
    times = []
    for _ in range(repeats):
        team.allgather_checked(lambda: None, phase)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return team.allgather_checked(lambda: times, phase)


def check_host_memory(context: Context, product: GeneratedProduct) -> None:
    """Refuses a product that the hosts cannot hold, since its inputs are drawn and its result is verified there."""
    if (need := product.host_bytes(context.size)) > (room := Resources(context).host_bytes()):
        raise MemoryLimitError(
            f"a rank's inputs and result take {format_bytes(need)}, but its share of the host's free memory is "
            f"{format_bytes(room)}; use smaller sizes, or layouts that divide them"
        )


def draw_inputs(context: Context, product: GeneratedProduct) -> dict[str, Shard]:
    """This rank's shards of random inputs. Collective, so that a failure anywhere is raised everywhere."""
    inputs: dict[str, Shard] = {}
    Resources(context).team.allgather_checked(
        lambda: inputs.update(product.random_inputs(context.rank, context.size)), "generating the inputs"
    )
    return inputs


def run_product(context: Context, product: GeneratedProduct, inputs: Mapping[str, Shard], repeats: int) -> Outcome:
    """The median time of the slowest rank over `repeats` calls after a warm-up, and the verdict on the last."""
    team, settings = Resources(context).team, product.settings
    held: dict[str, Any] = {role: shard.array for role, shard in inputs.items()}
    # The types are declared, because CuPy has none for fp8.
    types: dict[str, Any] = {"type_d": product.result_type}
    if product.on_device and (device := context.device) is not None:
        team.allgather_checked(lambda: held.update({role: to_device(array, device) for role, array in held.items()}))
        types |= {f"type_{role}": inputs[role].array.dtype for role in "abc" if role in inputs}
    arrays: dict[str, Any] = {role: None if is_absent(settings, role, team.rank) else held[role] for role in held}
    keywords = keywords_of(replace(settings, options=replace(settings.options, **types)))

    with plan(**arrays, **product.scalars, **keywords, comm=context) as planned:
        out = planned(**arrays)
        seconds = median(map(max, zip(*time_calls(team, lambda: planned(**arrays, out=out), repeats, "timing"))))
        problem, stats = problem_of(planned), planned.stats
    shape, dtype = lengths(problem.d.distribution.region(team.rank)), problem.precision.d.dtype
    if out is None:
        out = np.empty(shape, dtype)
    elif not isinstance(out, np.ndarray):
        out = out.get().view(dtype)
    verdict = verify(team, problem, inputs, Shard(out.reshape(shape), problem.d.distribution), product.scalars)
    return Outcome(stats, problem.extents, seconds, problem.flops / seconds / 1e12, verdict)


def run_each_split(context: Context, grid: tuple[int, int]) -> dict[str, Outcome]:
    """The outcomes of one batched float32 product split along each axis, over a grid of m by k, and as planned."""
    resources = Resources(context)
    own_n = 384 if context.backend != "cuda" else 2048 if resources.sharers == 1 else 1024
    n = min(resources.team.allgather_checked(lambda: own_n))
    product = GeneratedProduct((8, n, n, n), el.FLOAT32)
    splits: dict[str, Split] = {name: name for name in AXIS_NAMES}
    if grid[0] > 1:
        splits["grid"] = 1, grid[0], 1, grid[1]
    splits["auto"] = "auto"
    inputs = draw_inputs(context, product)
    return {
        name: run_product(context, replace(product, settings=Settings(split=split)), inputs, repeats=3)
        for name, split in splits.items()
    }
