"""Turns the results of scaling.sbatch into table.txt and scaling.png: python slurm/scaling.py scaling-JOBID"""

import json
import sys
from pathlib import Path
from typing import Any

from distgemm.cli.report import table
from distgemm.compiler.explain import format_grid
from distgemm.quantities import format_bytes, format_seconds

Runs = dict[int, dict[str, Any] | None]  # by rank count; None for a run that failed


def read(folder: Path, kind: str) -> Runs:
    runs: Runs = {}
    for path in folder.glob(f"{kind}-[0-9]*.json"):
        try:
            facts = json.loads(path.read_text())
        except ValueError:
            facts = {}
        runs[int(path.stem.partition("-")[2])] = facts if facts.get("verified") else None
    return dict(sorted(runs.items()))


def rates(runs: Runs) -> tuple[dict[int, float], float]:
    """The TFLOP/s of the good runs, and what one rank did in the smallest of them."""
    good = {ranks: run["tflops"] for ranks, run in runs.items() if run}
    return good, good[min(good)] / min(good) if good else 0


def rows(kind: str, runs: Runs) -> list[tuple[str, ...]]:
    _, per_rank = rates(runs)

    def figures(ranks: int, run: dict[str, Any]) -> tuple[str, ...]:
        speed = format_seconds(run["seconds"]), f"{run['tflops']:.4g}", f"{run['tflops'] / ranks / per_rank:.0%}"
        path = f"{run['backend']}, {run['transport']}"
        return *speed, format_grid(run["split"]), format_bytes(run["bytes_received"]), path

    return [(kind, str(ranks), *(figures(ranks, run) if run else ("failed", *"-" * 5))) for ranks, run in runs.items()]


def draw(sweeps: dict[str, Runs], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit(f"the plot needs matplotlib; install distgemm's `plot` extra, then run: python {' '.join(sys.argv)}")
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (kind, runs) in zip(figure.subplots(1, 2), sweeps.items()):
        good, per_rank = rates(runs)
        axes.set(title=f"{kind} scaling", xlabel="ranks", ylabel="TFLOP/s")
        if good:
            axes.loglog(list(good), list(good.values()), "o-", label="measured")
            axes.loglog(list(good), [per_rank * ranks for ranks in good], "--", color="grey", label="ideal")
            axes.set_xticks(list(good), map(str, good))
            axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
            axes.legend()
    figure.savefig(path, dpi=110)


def main(folder: Path) -> None:
    sweeps = {kind: read(folder, kind) for kind in ("strong", "weak")}
    if not any(sweeps.values()):
        sys.exit(f"{folder} holds no results of scaling.sbatch")
    heading = "scaling", "ranks", "time", "TFLOP/s", "efficiency", "grid", "received", "back end"
    text = table([heading, *(row for kind, runs in sweeps.items() for row in rows(kind, runs))])
    print(text, flush=True)
    (folder / "table.txt").write_text(text + "\n")
    draw(sweeps, folder / "scaling.png")
    print(f"The table and the plot are in {folder}.")
    if failed := sum(run is None for runs in sweeps.values() for run in runs.values()):
        sys.exit(f"{failed} run(s) failed; the job's log says why")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
