"""The machine model beside times that others have measured and published. It needs neither MPI nor a GPU.

published_times/ has the collectives of 1 MiB and more, from nccl-tests, and the products that were not overlapped.
Its clusters.csv names each source, and the rating that is assumed for each GPU's share of the network.
"""

import argparse
import csv
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import numpy as np

import distgemm as dg
from distgemm.cli.report import table
from distgemm.cluster.machine import NETWORK_EFFICIENCY, preset
from distgemm.compiler.cost.schedules import price
from distgemm.compiler.cost.transfers import transfer_seconds
from distgemm.compiler.dry_run import imagined_calls
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.problem.call import ScalarKinds, checked_settings
from distgemm.problem.elements import element_type
from distgemm.problem.product import build_problem
from distgemm.quantities import format_bytes, format_seconds

MOST_MEDIAN_ERROR, NEAR, LEAST_SHARE_NEAR = 0.15, 1.5, 0.9
LEFT_OUT = ("aic-l40s-x4", "aic-l40s-x8")  # one PCIe box of unknown topology
# Cards without a preset: the nearest one, and the ratios of their rated links and of their 16-bit peaks.
_VARIANTS = {"a800": ("a100", 200 / 300, 1), "h800": ("h100", 200 / 450, 1), "l20": ("l40s", 1, 119.5 / 362)}
# The sharded axes of A, B and D, and the split.
_PATTERNS = {"allgather_gemm": ("mnn", "n"), "gemm_reducescatter": ("kkm", "k")}


class Comparison(NamedTuple):
    cluster: str
    group: str
    what: str
    published: float
    modelled: float

    @property
    def ratio(self):
        return self.modelled / self.published


def _rows(name):
    with (Path(__file__).parent / "published_times" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def _machine(cluster):
    card, links, peak = _VARIANTS.get(cluster["card"], (cluster["card"], 1, 1))
    machine = preset(card).scaled(cluster["card"], peak)
    if rating := cluster["network_gb_per_s"]:
        machine = replace(machine, network_bandwidth=float(rating) * 1e9 * NETWORK_EFFICIENCY)
    return replace(machine, link_bandwidth=links * machine.link_bandwidth)


def _collective(row, machine):
    nbytes, ranks, nodes = (int(row[key]) for key in ("bytes", "ranks", "nodes"))
    group = "collectives across nodes" if nodes > 1 else "collectives inside a node"
    seconds = transfer_seconds(machine, row["kind"], nbytes, ranks, nodes)
    return group, f"{row['kind']} of {format_bytes(nbytes)} on {ranks}", float(seconds)


def _product(row, machine):
    """The planner's price in one step, with sums sent in 16 bits as the sources presumably do."""
    m, n, k, ranks = (int(row[key]) for key in ("m", "n", "k", "ranks"))
    type_, (axes, split) = element_type(row["dtype"]), _PATTERNS[row["kind"]]
    a, b, d = map(dg.Sharded, axes)
    settings = checked_settings(a, b, None, d, dg.MatmulOptions(reduce_type=type_.dtype), split)
    calls = imagined_calls({"a": ((m, k), type_), "b": ((k, n), type_)}, settings, ScalarKinds(), ranks, True)
    problem, target = build_problem(calls, True), Target(machine, np.zeros(ranks, np.int64), 1 << 40)
    schedule = replace(choose(problem, target).schedule, steps=(1,) * len(problem.axes), overlap=False)
    return "products", f"{row['kind']} {m} x {n} x {k} on {ranks}", price(problem, schedule, target).seconds


def comparisons():
    machines = {cluster["cluster"]: _machine(cluster) for cluster in _rows("clusters")}
    for name, model in (("collectives", _collective), ("products", _product)):
        for row in _rows(name):
            group, what, seconds = model(row, machines[row["cluster"]])
            group = "left out" if row["cluster"] in LEFT_OUT else group
            yield Comparison(row["cluster"], group, what, float(row["microseconds"]) / 1e6, seconds)


def accuracy(rows):
    """The median error, and the share of rows that are near."""
    return median(abs(row.ratio - 1) for row in rows), mean(1 / NEAR <= row.ratio <= NEAR for row in rows)


def _plot(groups, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhspan(1 / NEAR, NEAR, color="0.93")
    axes.axhline(1, color="grey", linewidth=0.8)
    for (name, rows), marker in zip(groups.items(), "os^"):
        axes.loglog([row.published for row in rows], [row.ratio for row in rows], marker, markersize=4, label=name)
    axes.set(xlabel="published time, s", ylabel="model over published", title=f"Shaded: within {NEAR} times")
    axes.set_yticks([0.25, 0.5, 1, 2], ["0.25", "0.5", "1", "2"])
    axes.set_yticks([], minor=True)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options, rows = parser.parse_args(), list(comparisons())
    lines = [["cluster", "what", "published", "model", "ratio"]]
    for row in rows:
        lines.append([row.cluster, row.what, *map(format_seconds, (row.published, row.modelled)), f"{row.ratio:.2f}"])

    counted = [row for row in rows if row.group != "left out"]
    groups = {row.group: [each for each in counted if each.group == row.group] for row in counted}
    summary = [["", "rows", "median error", f"within {NEAR} times"]]
    for name, own in {**groups, "all": counted, "left out": [row for row in rows if row not in counted]}.items():
        summary.append([name, str(len(own)), *(f"{figure:.1%}" for figure in accuracy(own))])
    print(table(lines), table(summary), sep="\n\n")
    if options.plot:
        _plot(groups, options.plot)
    error, share = accuracy(counted)
    return int(error > MOST_MEDIAN_ERROR or share < LEAST_SHARE_NEAR)


if __name__ == "__main__":
    sys.exit(main())
