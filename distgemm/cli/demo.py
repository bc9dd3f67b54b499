"""The bare command: one batched product, verified under each split."""

import argparse

from distgemm.cli import flags
from distgemm.cli.report import Report, columns_of, facts_of, headline, table
from distgemm.diagnostics.benchmark import run_each_split
from distgemm.problem.elements import FLOAT32


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        outcomes = run_each_split(context, flags.squarest_grid(context.size))
        lines = [["split", *columns_of(outcomes["auto"])]]
        lines += [[name, *columns_of(outcome).values()] for name, outcome in outcomes.items()]
        facts = {name: facts_of(context, each) for name, each in outcomes.items()}
        failure = next((f"split {name}: {each.failure}" for name, each in outcomes.items() if each.failure), None)
        text = f"{headline(context, outcomes['auto'], FLOAT32)}\n\n{table(lines)}"
        return Report({**facts["auto"], "splits": facts}, text, failure)
