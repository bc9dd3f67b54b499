"""The picture of a dry run: who multiplies which part, and how the time is predicted to scale."""

from pathlib import Path
from typing import Any

import numpy as np

from distgemm.compiler.dry_run import DryRun
from distgemm.compiler.explain import format_grid
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.distribution import Distribution

_PIXELS = 512
_MOST_LABELS = 32


def draw(runs: list[DryRun], path: Path) -> None:
    """The partition is that of the largest rank count."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnsupportedError("--plot needs matplotlib; install distgemm's `plot` extra") from None
    run = runs[-1]
    figure = Figure(figsize=(15, 4.2), layout="constrained")
    *maps, scaling = figure.subplots(1, 4)
    tiles, problem = run.choice.schedule.tiles, run.problem
    faces = ("op(A)", problem.a, "mk"), ("op(B)", problem.b, "kn"), ("D", problem.d, "mn")
    for axes, (name, operand, labels) in zip(maps, faces):
        _draw_parts(axes, operand.wanted_by(tiles))
        axes.locator_params(nbins=5)
        axes.set(title=name, ylabel=labels[0], xlabel=labels[1])
    figure.suptitle(f"{problem.ranks} ranks, grid {format_grid(run.stats.split)}: the ranks that work on each part")

    counts, seconds = np.array([[each.problem.ranks, each.choice.cost.seconds or np.nan] for each in runs]).T
    scaling.loglog(counts, seconds, "o-", label="modelled")
    scaling.loglog(counts, seconds[0] * counts[0] / counts, "--", color="grey", label="ideal")
    scaling.set_xticks(counts, [f"{count:.0f}" for count in counts])
    scaling.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    scaling.set(title=run.target.machine.name, xlabel="ranks", ylabel="seconds")
    scaling.legend()
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot write {path}: {error}") from None


def _draw_parts(axes: Any, parts: Distribution) -> None:
    # Of a cyclic axis only the first rounds are drawn, since all of it would be a blur.
    rows, columns = (
        min([max(extent, 1), *(part.edges[4] for part in axis.parts if len(part.edges) > 4)])
        for extent, axis in zip(parts.shape[-2:], parts.axes[-2:])
    )
    centres = [(np.arange(_PIXELS) + 0.5) * extent / _PIXELS for extent in (rows, columns)]
    picture = np.full((_PIXELS, _PIXELS), np.nan)
    in_first = [
        rank for rank in np.unique(parts.groups[parts.sizes > 0]) if not any(i.first for i in parts.region(rank)[:-2])
    ]
    for number, leader in enumerate(in_first):
        region = parts.region(leader)[-2:]
        inside = [np.searchsorted(indices.edges, points, "right") % 2 == 1 for indices, points in zip(region, centres)]
        picture[np.ix_(*inside)] = number * 0.618 % 1  # the golden ratio keeps neighbours' colours apart
        if len(in_first) <= _MOST_LABELS:
            members = [str(rank) for rank in np.flatnonzero(parts.groups == leader)]
            y, x = (sum(indices.edges[:2]) / 2 for indices in region)
            rotation = 90 * (region[1].edges[1] - region[1].first < columns / 5)
            axes.text(
                x,
                y,
                ",".join(members[:3] + ["…"] * (len(members) > 3)),
                ha="center",
                va="center",
                fontsize=8,
                rotation=rotation,
            )
    axes.imshow(picture, "Set3", vmin=0, vmax=1, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest")
