"""Results as the tables and the plot of docs/performance.md."""

import re
from dataclasses import replace
from statistics import geometric_mean

from distgemm.quantities import format_seconds

_HEADER = ["Row", "Problem", "distgemm", "Peer", "Peer's time", "Ratio", "Goal", "Of roofline"]


def _table(lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


class Roofline:
    """The limits of the card, from the same run: the best 8192³ rate of each type, and the rate of a plain copy."""

    def __init__(self, rows):
        squares = (row for row in rows if row.name == "square")
        self.rates = {row.facts["type"]: row.flops / min(row.seconds, row.peer_seconds) for row in squares}
        self.bandwidth = max((row.nbytes / row.peer_seconds for row in rows if row.name == "small"), default=None)

    def share(self, row):
        rate = self.rates.get(row.facts.get("type"))
        if rate and self.bandwidth:
            return f"{max(row.flops / rate, row.nbytes / self.bandwidth) / row.seconds:.0%}"
        return "100%" if row.name == "narrow" and row.ratio > 1 else f"{row.ratio:.0%}" if row.name == "narrow" else "–"


def _line(row, roofline, problem=None):
    goal = f"{row.target:.3g}×" + ", **missed**" * (row.ratio < row.target)
    times = format_seconds(row.seconds), row.peer, format_seconds(row.peer_seconds)
    return [row.name, problem or row.problem, *times, f"{row.ratio:.2f}×", goal, roofline.share(row)]


def _lines(rows, roofline):
    """The lines of the table. Of a row with many cases, the worst stand for all."""
    for name in dict.fromkeys(row.name for row in rows):
        cases = [row for row in rows if row.name == name]
        if name == "small":
            for type_ in dict.fromkeys(row.facts["type"] for row in cases):
                own = [row for row in cases if row.facts["type"] == type_]
                worst, mean = min(own, key=lambda row: row.ratio), geometric_mean(row.ratio for row in own)
                gain = geometric_mean(row.facts["cublas_seconds"] / row.seconds for row in own)
                summary = f"the worst of 2³ to 32³; their geometric mean is {mean:.2f}×, or {gain:.1f}× cuBLAS"
                yield _line(worst, roofline, f"{worst.problem}, {summary}")
        elif name == "mid":
            ours, theirs = (geometric_mean(each) for each in zip(*((row.seconds, row.peer_seconds) for row in cases)))
            worst = min(cases, key=lambda row: row.ratio)
            problem = f"33³ to 96³ in s, d, c, z: the geometric mean; the worst is {worst.problem}, {worst.ratio:.2f}×"
            yield _line(replace(worst, seconds=ours, peer="cuBLAS", peer_seconds=theirs, facts={}), roofline, problem)
        elif name in ("skinny", "sweep-default"):
            for form in ("VᴴW", "V·X") if name == "skinny" else [""]:
                own = [row for row in cases if form in row.problem]
                worst, mean = min(own, key=lambda row: row.ratio), geometric_mean(row.ratio for row in own)
                below = sum(row.ratio < row.target for row in own)
                summary = (
                    f"the worst of {len(own)}, of which {below} miss the goal; their geometric mean is {mean:.2f}×"
                )
                yield _line(worst, roofline, f"{worst.problem}: {summary}")
        elif name.startswith(("auto-", "tune-", "not-")):
            worst = min(cases, key=lambda row: row.ratio)
            yield _line(worst, roofline, f"{worst.problem}: the worst of {len(cases)} cases")
        elif name == "called-once":
            ours, theirs = (geometric_mean(each) for each in zip(*((row.seconds, row.peer_seconds) for row in cases)))
            problem = f"the sweep's shapes, each called once: the geometric mean of the {len(cases)} above 100 µs"
            yield _line(replace(cases[0], seconds=ours, peer_seconds=theirs), roofline, problem)
        elif name != "sweep":
            yield from (_line(row, roofline) for row in cases)


def _plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    small, sweep = figure.subplots(1, 2)
    for colour, type_ in enumerate(dict.fromkeys(row.facts["type"] for row in rows if row.name == "small")):
        own = [row for row in rows if row.name == "small" and row.facts["type"] == type_]
        sizes = [row.facts["n"] for row in own]
        small.plot(sizes, [row.nbytes / row.seconds / 1e9 for row in own], f"C{colour}", label=type_)
        small.plot(sizes, [row.nbytes / row.facts["cublas_seconds"] / 1e9 for row in own], f"C{colour}:")
    small.axhline(Roofline(rows).bandwidth / 1e9, color="grey", linewidth=0.8, label="a plain copy")
    small.set(title="Batches of n³ products (dotted: cuBLAS)", xlabel="n", ylabel="GB/s")
    small.legend(fontsize=8, loc="center left")
    sweep.semilogy(sorted(row.ratio for row in rows if row.name == "sweep"), ".")
    sweep.axhline(1, color="grey", linewidth=0.8)
    sweep.set(title="Random problems", xlabel="problems, sorted", ylabel="speed over cuBLAS's")
    figure.savefig(path, dpi=100)


def write(page, section, hardware, rows):
    """Replaces what stands between the section's two markers in the page."""
    roofline, columns = Roofline(rows), slice(None if section == "gpu" else -1)
    parts = [f"Measured on {hardware}.", _table([line[columns] for line in [_HEADER, *_lines(rows, roofline)]])]
    if sweep := sorted((row for row in rows if row.name == "sweep"), key=lambda row: row.ratio):
        mean = geometric_mean(row.ratio for row in sweep)
        close = sum(1 / 1.5 <= row.facts["modelled_seconds"] / row.seconds <= 1.5 for row in sweep)
        parts.append(
            f"The modelled time is within 1.5 times the measured one for {close} of the sweep's {len(sweep)} problems "
            f"(the goal is nine in ten{', **missed**' * (10 * close < 9 * len(sweep))})."
        )
        parts.append(
            f"Over the sweep's {len(sweep)} problems the geometric mean is {mean:.2f}× cuBLAS. The worst five:"
        )
        parts.append(_table([_HEADER[1:], *(_line(row, roofline)[1:] for row in sweep[:5])]))
    if sweep and roofline.bandwidth:
        _plot(rows, page.with_suffix(".png"))
        parts.append(f"![Small batches and the sweep, beside cuBLAS]({page.with_suffix('.png').name})")
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    text = "\n\n".join([start, *parts, end])
    page.write_text(re.sub(f"{start}.*{end}", lambda _: text, page.read_text(), flags=re.DOTALL))
