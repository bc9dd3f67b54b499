"""Times and verifies a generated product."""

import argparse

from distgemm.cli import flags
from distgemm.cli.report import Report, columns_of, facts_of, headline, table
from distgemm.diagnostics.benchmark import check_host_memory, draw_inputs, run_product
from distgemm.quantities import parse_scalar


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_size_flags(parser)
    parser.add_argument("--repeats", type=flags.count(1), default=5, help="timed calls after a warm-up (default: 5)")
    flags.add_product_flags(parser, "replicated", parse_scalar)
    flags.add_context_flags(parser)


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        product = flags.generated_product(options, context.size)
        check_host_memory(context, product)
        outcome = run_product(context, product, draw_inputs(context, product), options.repeats)
        text = f"{headline(context, outcome, product.arrays['a'][1])}\n{table(list(columns_of(outcome).items()))}"
        return Report(facts_of(context, outcome), text, outcome.failure)
