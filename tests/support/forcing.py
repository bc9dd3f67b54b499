"""Gives small products to the kernels that only large ones get."""

from distgemm.backends import kernel_list

_LOOSEST_LIMITS = {
    "small.FEWEST_MATRICES": 1,
    "deep.SHORTEST_K": 128,
    "deep.LEAST_WORK": 0,
    "deep.SMALLEST_SIDE": 1,
    "mid.FEWEST_MATRICES": 1,
    "mid.SHORTEST_SIDE": 1,
    "skinny.SHORTEST_K": 1,
    "tall.FEWEST_ROWS": 65,
    "tall.LONGEST_FLOAT64_SIDE": 64,
    "tall.BYTES_LIMIT": 16 << 10,
    "wgmma.SHORTEST_SIDE": 1,
    "emulated.SHORTEST_SIDE": 1,
    "emulated.SHORTEST_K": 1,
}


def force(monkeypatch, kernel):
    """Leaves one kernel beside cuBLASLt, at no cost and for any amount of work."""
    own = [entry for entry in kernel_list.OWN_KERNELS if entry.name == kernel]
    monkeypatch.setattr(kernel_list, "OWN_KERNELS", own)
    for entry in own:
        monkeypatch.setattr(entry, "seconds", lambda self, work, machine: 0.0)
    for name, value in _LOOSEST_LIMITS.items():
        monkeypatch.setattr(f"distgemm.backends.cuda.entries.{name}", value)
    if kernel == "realigned":
        monkeypatch.setattr("distgemm.backends.cuda.cublaslt.rules.repays_realignment", lambda *figures: True)


def emulate_everything(monkeypatch, reduces):
    """By default. If `reduces`, Hopper's residues go through the warpgroup kernel."""
    force(monkeypatch, "emulated")
    if reduces:
        monkeypatch.setattr("distgemm.emulation.tiling.SHORTEST_REDUCED_SIDE", 0)
        monkeypatch.setattr("distgemm.emulation.gram.SHORTEST_SIDE", 64)
        monkeypatch.setattr("distgemm.emulation.gram.SHORTEST_K", 512)
