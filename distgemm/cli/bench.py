"""Times and verifies a generated product."""

import argparse
import zlib
from collections.abc import Mapping
from math import prod

import numpy as np

from distgemm.backends.host import store
from distgemm.cli import flags
from distgemm.cli.report import Report, table
from distgemm.compiler.dry_run import distribution_of
from distgemm.diagnostics.benchmark import headline, host_bytes_each, precision_of, run_product
from distgemm.errors import MemoryLimitError
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import Shape, lengths
from distgemm.problem.call import Settings
from distgemm.problem.elements import ElementType
from distgemm.quantities import format_bytes, parse_scalar
from distgemm.runtime.context import Context
from distgemm.verify.freivalds import Shard

_BLOCK_ELEMENTS = 1 << 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_size_flags(parser)
    parser.add_argument("--repeats", type=flags.count(1), default=5, help="timed calls after a warm-up (default: 5)")
    flags.add_product_flags(parser, "replicated", parse_scalar)
    flags.add_context_flags(parser)


def random_inputs(
    context: Context, arrays: Mapping[str, tuple[Shape, ElementType]], settings: Settings
) -> dict[str, Shard]:
    """Each rank draws only its own piece. Replicas draw the same one."""
    pieces: dict[str, Shard] = {}
    distributions = {role: distribution_of(role, shape, settings, context.size) for role, (shape, _) in arrays.items()}
    shapes = {role: lengths(each.region(context.rank)) for role, each in distributions.items()}

    def draw() -> None:
        for role, (_, type_) in arrays.items():
            is_shared = distributions[role].holding is Holding.REPLICAS
            random = np.random.default_rng([zlib.crc32(role.encode()), 0 if is_shared else context.rank])
            flat = np.empty(prod(shapes[role]), type_.dtype)
            reals = flat.view(type_.real.dtype)
            spread = min(type_.largest / 3, 40) if type_.is_integer else 1
            for start in range(0, len(reals), _BLOCK_ELEMENTS):
                block = reals[start : start + _BLOCK_ELEMENTS]
                store(block, type_.real, spread * random.standard_normal(len(block)))
            pieces[role] = Shard(flat.reshape(shapes[role]), distributions[role])

    context._dispatcher.team.allgather_checked(draw, "generating the inputs")
    return pieces


def _check_room(context: Context, arrays: Mapping[str, tuple[Shape, ElementType]], settings: Settings) -> None:
    """Inputs are drawn on the host, and the result is verified there."""
    need = sum(
        int(distribution_of(role, shape, settings, context.size).sizes.max()) * type_.size
        for role, (shape, type_) in arrays.items()
    )
    if need > (room := host_bytes_each(context)):
        raise MemoryLimitError(
            f"a rank's inputs and result take {format_bytes(need)}, but its share of the host's free memory is "
            f"{format_bytes(room)}; use smaller sizes, or layouts that divide them"
        )


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        settings = flags.settings_of(options, context.size)
        result = precision_of(options.dtype, options.dtype, settings).d
        arrays = flags.generated_arrays(options, result)
        _check_room(context, {**arrays, "out": ((*arrays["a"][0][:-2], options.m, options.n), result)}, settings)
        scalars = {name: getattr(options, name) for name in ("alpha", "beta", *flags.SCALES)}
        inputs, on_device = random_inputs(context, arrays, settings), options.operands == "device"
        outcome = run_product(context, inputs, settings, scalars, on_device=on_device, repeats=options.repeats)
        text = f"{headline(context, outcome, arrays['a'][1])}\n{table(list(outcome.columns().items()))}"
        return Report(outcome.facts(context), text, outcome.failure)
