"""A product that is described by its sizes alone: its arrays, random inputs for it, and its dry run."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from distgemm.api.settings import SCALES
from distgemm.backends.host import store
from distgemm.cluster.machine import Machine
from distgemm.compiler.dry_run import DryRun, distribution_of, dry_run, imagined_calls
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import Shape, lengths
from distgemm.layout.layouts import Partial
from distgemm.problem.call import ScalarKinds, Settings
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.options import transposes
from distgemm.problem.precision import resolve_precision
from distgemm.verify.projection import Shard

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class GeneratedProduct:
    """The extents, type and arguments of a product whose inputs distgemm makes up."""

    extents: Shape  # the batch if there is one, m, n and k
    type: ElementType  # of A and B, unless the options name another
    settings: Settings = field(default_factory=Settings)
    scalars: Mapping[str, Any] = field(default_factory=dict)  # alpha, beta and the scales
    on_device: bool = True  # whether a GPU's operands lie in its own memory

    def _type(self, role: str, default: ElementType) -> ElementType:
        declared = getattr(self.settings.options, f"type_{role}")
        return default if declared is None else element_type(declared)

    @property
    def result_type(self) -> ElementType:
        a, b = (self._type(role, self.type) for role in "ab")
        is_partial = isinstance(self.settings.out_layout, Partial)
        return resolve_precision(a, b, None, self.settings.options, partial_result=is_partial, needs_fractions=True).d

    @property
    def arrays(self) -> dict[str, tuple[Shape, ElementType]]:
        """The global shape, as stored, and the type of each input."""
        (*batch, m, n, k), options, result = self.extents, self.settings.options, self.result_type
        a = (k, m) if transposes(options, "a") else (m, k)
        b = (n, k) if transposes(options, "b") else (k, n)
        arrays = {"a": ((*batch, *a), self._type("a", self.type)), "b": ((*batch, *b), self._type("b", self.type))}
        if self.scalars.get("beta"):
            arrays["c"] = (*batch, m, n), self._type("c", result)
        if "bias" in options.epilog:
            arrays["bias"] = (n,), result
        return arrays

    def host_bytes(self, ranks: int) -> int:
        """The memory that the inputs and the result take on the busiest rank."""
        arrays = self.arrays | {"out": (self.extents[:-1], self.result_type)}
        return sum(
            int(distribution_of(role, shape, self.settings, ranks).sizes.max()) * type_.size
            for role, (shape, type_) in arrays.items()
        )

    def random_inputs(self, rank: int, ranks: int) -> dict[str, Shard]:
        """This rank's shards of normally distributed inputs. Replicas get the same values."""
        shards = {}
        for role, (whole, type_) in self.arrays.items():
            distribution = distribution_of(role, whole, self.settings, ranks)
            shape, seed = lengths(distribution.region(rank)), 0 if distribution.holding is Holding.REPLICAS else rank
            random, flat = np.random.default_rng([zlib.crc32(role.encode()), seed]), np.empty(prod(shape), type_.dtype)
            reals = flat.view(type_.real.dtype)
            deviation = min(type_.largest / 3, 40) if type_.is_integer else 1
            for start in range(0, len(reals), _BLOCK_ELEMENTS):
                block = reals[start : start + _BLOCK_ELEMENTS]
                store(block, type_.real, deviation * random.standard_normal(len(block)))
            shards[role] = Shard(flat.reshape(shape), distribution)
        return shards

    def dry_run(self, ranks: int, machine: Machine, memory_limit: int | None) -> DryRun:
        given = {name: value for name, value in self.scalars.items() if value is not None}
        alpha = given.get("alpha", 1) * given.get("a_scale", 1) * given.get("b_scale", 1)
        has_scales = any(map(given.get, SCALES))
        kinds = ScalarKinds(alpha == 0, alpha == 1, not given.get("beta"), given.get("d_scale", 1) == 1, has_scales)
        calls = imagined_calls(self.arrays, self.settings, kinds, ranks, machine.has_device and self.on_device)
        return dry_run(calls, machine, memory_limit)
