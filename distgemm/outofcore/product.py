"""A product of files, one part of the result at a time."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.api import Plan, plan, redistribute
from distgemm.api.contractions import plan_contraction
from distgemm.api.settings import SCALES, is_absent, keywords_of
from distgemm.backends.host import block_indices, store
from distgemm.compiler.cost.products import product_seconds
from distgemm.compiler.dry_run import distribution_of, imagined_calls
from distgemm.compiler.explain import Stats
from distgemm.errors import MemoryLimitError
from distgemm.layout.block_cyclic import BlockCyclic
from distgemm.layout.distribution import Distribution, Holding
from distgemm.layout.indices import Region, Shape, lengths
from distgemm.layout.layouts import Layout, Partial, Replicated, Root, Sharded
from distgemm.outofcore.files.arrays import BLOCK_ELEMENTS, Array, Block, Window, checked_shape, slices, writing
from distgemm.outofcore.inputs import Input
from distgemm.outofcore.parts import (
    Footprint,
    JobRates,
    axes_followed,
    economic_part,
    indices_followed,
    reproducible_contraction_part,
    reproducible_part,
)
from distgemm.outofcore.read_ahead import ReadAhead
from distgemm.outofcore.settings import JobSettings
from distgemm.outofcore.shared_file import reserve
from distgemm.outofcore.supervisor import Supervisor
from distgemm.problem.call import ScalarKinds, Settings
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import about
from distgemm.problem.precision import addend_type
from distgemm.problem.problem import Problem
from distgemm.problem.product import build_problem
from distgemm.problem.subscripts import Contraction, parse
from distgemm.quantities import ceil_div, format_bytes, round_up
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

_DISK_BANDWIDTH = 1e9  # of a node, for inputs that do not fit the page cache
_BLAS_EXTENT = 256  # from here on a core multiplies at about its full rate
_ALWAYS_IN_MEMORY = 1 << 18


def file_order_layout(shape: Shape, ranks: int, is_fortran: bool) -> Sharded:
    """The layout that gives each rank long runs of a file, in near-equal shards."""
    axes = sorted(range(len(shape)), reverse=is_fortran)
    return Sharded(next((i for i in axes if round_up(shape[i], ranks) <= 1.25 * shape[i]), shape.index(max(shape))))


def local_shard(whole: Array, distribution: Distribution, rank: int) -> Array:
    """A rank's shard: a view where the layout allows it, so that a map is read only as the product needs it."""
    region = distribution.region(rank)
    if distribution.holding is Holding.ADDENDS and rank:
        return np.zeros(lengths(region), whole.dtype)
    if all(indices.is_interval for indices in region):
        return whole[slices(_starts(region), lengths(region))]
    return whole[np.ix_(*(indices.members() for indices in region))]


def _starts(region: Region) -> Shape:
    return tuple(indices.first for indices in region)


def _contraction(job: JobSettings, inputs: dict[str, Input]) -> Contraction | None:
    """A file's scalar is a vector of one, so an operand without indices may be that."""
    if job.einsum is None:
        return None
    terms, shapes = job.einsum.partition("->")[0].split(","), [inputs[role].stored.shape for role in "ab"]
    ndims = tuple(len(shape) if term or shape != (1,) else 0 for term, shape in zip(terms, shapes))
    with about(f"{job.inputs['a']} and {job.inputs['b']}"):
        (a, b), output, text = parse(job.einsum, ndims)
    return Contraction(a, b, output, text)


class FileProduct:
    """Chooses the parts and layouts of a job, and multiplies a part at a time. Collective. Making one reads no data."""

    def __init__(
        self,
        context: Context,
        job: JobSettings,
        inputs: dict[str, Input],
        supervisor: Supervisor,
        scratch: Path,
    ) -> None:
        self._context, self._job, self._supervisor, self._scratch = context, job, supervisor, scratch
        self.scalars: dict[str, Any] = dict(job.scalars)
        self.contraction, beta = _contraction(job, inputs), job.scalars["beta"]
        self._kinds = ScalarKinds(
            alpha_is_zero=job.scalars["alpha"] == 0,
            beta_is_zero=None if beta is None else beta == 0,
            has_scales=any(job.scalars.get(name) is not None for name in SCALES),
        )
        arrays = {role: (each.stored.shape, each.type) for role, each in inputs.items()}
        with about(f"{job.inputs['a']} times {job.inputs['b']}"):
            self.problem = problem = self.problem_of(arrays, self.contraction)
        self.extents = problem.axes.by_group(problem.extents)
        self.shape = problem.result.shape or (1,)
        self.type = problem.precision.d
        checked_shape(self.shape, self.type.size, "the result")
        self._files = {
            role: Footprint(shape, self._axes_followed(role, shape), type_.size, inputs[role].stored.is_fortran)
            for role, (shape, type_) in arrays.items()
        }
        self._out = Footprint(self.shape, tuple(range(len(self.shape))), self.type.size, job.is_fortran)

        resources = Resources(context)
        self._machine, self._nodes = resources.machine, len(set(resources.nodes.tolist()))
        self.host_bytes, limit = resources.host_bytes(), resources.memory_limit
        self._room = min(self.host_bytes, limit or self.host_bytes) // 4  # for a rank's shard of a part
        self._plans: dict[Shape, Plan] = {}
        self._buffer = np.empty(0, np.uint8)
        self.stats = Stats(dict.fromkeys(("batch", "m", "n", "k"), 1), [], 0, 0, "none")
        self._reader, self._asked_for = ReadAhead(), dict[str, Window]()
        self.part = self._choose_part()
        # On the CPU the library's workspace and a part draw on the same memory, so they divide the limit.
        self._divides_limit, self._cleanup = bool(limit) and not self._machine.has_device, ExitStack()
        if limit and self._divides_limit:
            self._cleanup.enter_context(resources.limited_to(limit - min(sum(self._needs(self.part)), limit // 4)))

    def problem_of(self, arrays: Mapping[str, tuple[Shape, ElementType]], contraction: Contraction | None) -> Problem:
        """The job's product for arrays of these shapes and types, on one rank."""
        alone = Settings(options=self._job.for_library({}).options, contraction=contraction)
        return build_problem(imagined_calls(arrays, alone, self._kinds, 1, False), has_device=False)

    def _axes_followed(self, role: str, shape: Shape) -> tuple[int | None, ...]:
        if contraction := self.contraction:
            term = getattr(contraction, role, contraction.out)
            return indices_followed(term, shape, contraction.out, self.shape)
        return axes_followed(role, shape, self.shape, self._job.transposition(role) != "N")

    @property
    def spans_nodes(self) -> bool:
        return self._nodes > 1

    @property
    def _shares_cache(self) -> bool:
        """Whether the ranks are one node's cores, where the page cache gives each all of a file without a copy."""
        return self._nodes == 1 and not self._machine.has_device

    def _settings(self, part: Shape) -> Settings:
        ranks = self._context.size
        defaults: dict[str, Layout] = {"out": self._output_layout(part)}
        for role in self._files.keys() & {"a", "b", "c"}:
            file = self._files[role]
            is_broadcast = role == "c" and file.shape != self.shape
            sharded = file_order_layout(file.window_shape(part), ranks, file.is_fortran)
            defaults[role] = Replicated() if self._shares_cache or is_broadcast else sharded
        settings = self._job.for_library(defaults)
        if self.contraction:
            if not self.contraction.out:
                settings = replace(settings, c_layout=Replicated(), out_layout=Replicated())
            return replace(settings, contraction=self.contraction)
        is_default = settings.split == "auto" and all(settings.layout(role) == each for role, each in defaults.items())
        axis = int(self._output_layout(part).axis) - len(part)
        if self._shares_cache and is_default and axis >= -2 and part[axis] >= _BLAS_EXTENT * ranks:
            # Each rank multiplies what it writes, which takes neither messages nor workspace.
            return replace(settings, split="mn"[axis])
        return settings

    def _output_layout(self, part: Shape) -> Sharded:
        return file_order_layout(part, self._context.size, self._out.is_fortran)

    def _needs(self, part: Shape) -> tuple[int, int]:
        """The bytes that the busiest rank holds of the part, and of inputs that its layouts make it copy."""
        settings, ranks = self._settings(part), self._context.size

        def shard(role: str, shape: Shape) -> int:
            return int(distribution_of(role, shape, settings, ranks).sizes.max())

        result = shard("out", part) * self.type.size
        if isinstance(settings.out_layout, Partial | BlockCyclic):
            result = (shard("out", part) + ceil_div(prod(part), ranks)) * addend_type(self.problem.precision.sums).size
        copies = sum(
            shard(role, file.window_shape(part)) * file.itemsize
            for role, file in self._files.items()
            if isinstance(settings.layout(role), BlockCyclic)
        )
        return result, copies

    def _choose_part(self) -> Shape:
        machine, ranks, files = self._machine, self._context.size, [*self._files.values(), self._out]
        if not prod(self.shape):
            return tuple(max(extent, 1) for extent in self.shape)
        if self._job.options.reproducible and self.contraction:
            part = reproducible_contraction_part(self.shape)
        elif self._job.options.reproducible:
            part = reproducible_part(self.shape, self.problem.extents[-1])
        else:
            is_cached = sum(prod(file.shape) * file.itemsize for file in files[:-1]) < self.host_bytes * ranks / 2
            rates = JobRates(
                float(product_seconds(self.problem, machine, np.array(self.problem.extents)[:, None])[0]) / ranks,
                machine.host_bandwidth * ranks if is_cached else _DISK_BANDWIDTH * self._nodes,
                1 << 10 if is_cached and self._nodes == 1 else 16 << 10,
            )
            part = self._supervisor.on_first_rank(
                lambda: economic_part(self.shape, files, rates, lambda part: sum(self._needs(part)), self._room),
                "planning",
            )
        if (copies := self._needs(part)[1]) > self.host_bytes // 2:
            raise MemoryLimitError(
                f"block-cyclic inputs are copied, which takes {format_bytes(copies)} on a rank that has "
                f"{format_bytes(self.host_bytes)}; leave their layouts out, or use more nodes"
            )
        return part

    def _new_result(self, shape: Shape) -> Array:
        need = prod(shape) * self.type.size
        if len(self._buffer) < need <= max(self._room, _ALWAYS_IN_MEMORY):
            self._buffer = np.empty(need, np.uint8)
        elif len(self._buffer) < need:
            # The part was not cut to fit, as under --reproducible. The kernel pages a map out as memory demands.
            with writing(f"a scratch file in {self._scratch}"), tempfile.TemporaryFile(dir=self._scratch) as file:
                reserve(file.fileno(), need)
                self._buffer = np.memmap(file, np.uint8, "r+", shape=need)
        return np.ndarray(shape, self.type.dtype, self._buffer, order="F" if self._out.is_fortran else "C")

    def read_ahead(self, arrays: dict[str, Array], part: Window) -> None:
        """Prefetches the shards that the default layouts give this rank, if they fit its node's cache. Local."""
        for role, array in self.windows(arrays, part).items():
            window, ranks = self._files[role].window(part), self._context.size
            if self._asked_for.get(role) == window or role in self._job.layouts:
                continue
            self._asked_for[role], layout = window, file_order_layout(array.shape, ranks, self._files[role].is_fortran)
            shard = local_shard(array, layout._distribute(array.shape, [layout] * ranks), self._context.rank)
            if shard.nbytes < self.host_bytes // 8:
                self._reader.ask_for(shard)

    def multiply(self, arrays: dict[str, Array], part: Window) -> Block:
        """This rank's shard of a part, which is valid until the next call."""
        context, (origin, shape) = self._context, part
        settings, rank = self._settings(shape), context.rank
        is_partial = isinstance(settings.out_layout, Partial)
        distribution = distribution_of("out", shape, settings, context.size)

        def gather() -> dict[str, Any]:
            shards: dict[str, Any] = {}
            for role, array in self.windows(arrays, part).items():
                shard = local_shard(array, distribution_of(role, array.shape, settings, context.size), rank)
                shards[role] = None if is_absent(settings, role, rank) else shard
            if not (is_partial or is_absent(settings, "out", rank)):
                shards["out"] = self._new_result(lengths(distribution.region(rank)))
            return shards

        shards = self._supervisor.on_each_rank(gather, "reading the inputs")
        if shape not in self._plans:
            self._plans[shape] = self._plan(shards, settings)
        result = self._plans[shape](**shards)
        self._add_stats(self._plans[shape].stats)

        region = distribution_of("out", shape, Settings(out_layout=self._output_layout(shape)), context.size).region(
            rank
        )
        if isinstance(settings.out_layout, Replicated):
            result = result[slices(_starts(region), lengths(region))]
        elif isinstance(settings.out_layout, Root | Sharded):
            region = distribution.region(rank)
        else:
            result = self._narrowed(redistribute(result, settings.out_layout, self._output_layout(shape), comm=context))
        if result is None:
            result = np.empty(lengths(region), self.type.dtype)
        return tuple(map(sum, zip(origin, _starts(region)))), result

    def _plan(self, shards: dict[str, Any], settings: Settings) -> Plan:
        try:
            if settings.contraction:
                return plan_contraction(settings, shards, self.scalars["alpha"], self.scalars["beta"], self._context)
            return plan(**shards, **self.scalars, **keywords_of(settings), comm=self._context)
        except MemoryLimitError as error:
            if not self._divides_limit:
                raise
            raise MemoryLimitError(
                f"{error}. Up to a quarter of --memory-limit holds the result, so add a third"
            ) from None

    def _narrowed(self, sums: Array) -> Array:
        """A Partial result, which has the accumulator's type, in the output's."""
        if sums.dtype == self.type.dtype:
            return sums
        values = np.empty(sums.shape, self.type.dtype)
        with np.errstate(all="ignore"):
            for index in block_indices(sums.shape, BLOCK_ELEMENTS):
                store(values[index], self.type, sums[index])
        return values

    def windows(self, arrays: dict[str, Array], part: Window) -> dict[str, Array]:
        return {role: array[slices(*self._files[role].window(part))] for role, array in arrays.items()}

    def _add_stats(self, latest: Stats) -> None:
        total = self.stats
        self.stats = replace(
            latest,
            split=latest.split if total.kernel == "none" else total.split,
            collectives=list(dict.fromkeys(total.collectives + latest.collectives)),
            bytes_received=total.bytes_received + latest.bytes_received,
            peak_workspace_bytes=max(total.peak_workspace_bytes, latest.peak_workspace_bytes),
        )

    def close(self) -> None:
        self._cleanup.close()
        self._reader.close()
        for each in self._plans.values():
            each.close()
        self._buffer = np.empty(0, np.uint8)
