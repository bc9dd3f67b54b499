"""The bare command: one batched product, verified under each split."""

import argparse
from dataclasses import replace
from math import isqrt

from distgemm.cli import flags
from distgemm.cli.bench import random_inputs
from distgemm.cli.report import Report, table
from distgemm.diagnostics.benchmark import headline, run_product
from distgemm.problem.call import Settings, Split
from distgemm.problem.elements import FLOAT32

_BATCH = 8


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        planner = context._dispatcher.planner
        has_own_gpu = context.backend == "cuda" and planner.sharers == 1
        n = min(
            planner.team.allgather_checked(lambda: 2048 if has_own_gpu else 1024 if context.backend == "cuda" else 384)
        )
        splits: dict[str, Split] = {name: name for name in ("batch", "m", "n", "k")}
        rows = max(divisor for divisor in range(1, isqrt(context.size) + 1) if context.size % divisor == 0)
        if rows > 1:
            splits["grid"] = 1, rows, 1, context.size // rows
        splits["auto"] = "auto"

        inputs = random_inputs(context, dict.fromkeys("ab", ((_BATCH, n, n), FLOAT32)), Settings())
        outcomes = {
            name: run_product(context, inputs, replace(Settings(), split=split), {}, on_device=True, repeats=3)
            for name, split in splits.items()
        }
        lines = [["split", *outcomes["auto"].columns()]]
        lines += [[name, *outcome.columns().values()] for name, outcome in outcomes.items()]
        facts = {
            **outcomes["auto"].facts(context),
            "splits": {name: each.facts(context) for name, each in outcomes.items()},
        }
        failure = next((f"split {name}: {each.failure}" for name, each in outcomes.items() if each.failure), None)
        return Report(facts, f"{headline(context, outcomes['auto'], FLOAT32)}\n\n{table(lines)}", failure)
