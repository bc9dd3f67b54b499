"""Private memory and time of `run --verify` on 4 CPU ranks under a 256 MiB limit, as the data grows tenfold.

    python -m benchmarks.files [--json] [CASE ...]

It needs 1.3 GB in the temporary folder.
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from math import prod
from pathlib import Path

import numpy as np

from distgemm.cli import main as command
from distgemm.cli.report import table

# Batch, m, n and k, before and after.
CASES = {
    "square": ((1, 2300, 2300, 2300), (1, 7273, 7273, 7273)),
    "long-k": ((1, 64, 64, 100_000), (1, 64, 64, 1_000_000)),
    "tall": ((1, 100_000, 64, 64), (1, 1_000_000, 64, 64)),
    "large-result": ((1, 3000, 3000, 16), (1, 9550, 9550, 16)),
    "batched": ((5000, 32, 32, 32), (50_000, 32, 32, 32)),
    "compressed": ((1, 100_000, 64, 64), (1, 1_000_000, 64, 64)),
}


def on_a_rank(arguments):
    """Private memory is what no file backs. Pages of mapped inputs belong to the kernel's cache."""
    from mpi4py import MPI

    peak = 0

    def sample():
        nonlocal peak
        while True:
            peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10)
            time.sleep(0.005)

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        status = command(arguments)
    seconds, peak = time.perf_counter() - start, MPI.COMM_WORLD.allreduce(peak, MPI.MAX)
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps({"seconds": seconds, "private_bytes": peak}))
    return status


def measure(sizes, is_compressed):
    batch, m, n, k = sizes
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        a, b = Path(folder, "A.h5" if is_compressed else "A.npy"), Path(folder, "B.npy")
        np.save(b, random.random((batch, k, n)))
        if is_compressed:
            import h5py

            with h5py.File(a, "w") as file:
                values = random.integers(-9, 9, (batch, m, k), np.int16)
                file.create_dataset("A", data=values, chunks=(1, 4096, k), compression="gzip", compression_opts=1)
        else:
            np.save(a, random.random((batch, m, k)))
        flags = ["--backend", "cpu", "--memory-limit", "256MiB", "--verify", "--progress", "none"]
        job = ["mpirun", "-n", "4", sys.executable, "-m", "benchmarks.files", "run", a, b, "-o", f"{folder}/D.npy"]
        done = subprocess.run([*job, *flags], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) | {"data_bytes": 8 * batch * (m * k + k * n + m * n), "work": prod(sizes)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    found = {name: [measure(sizes, name == "compressed") for sizes in CASES[name]] for name in options.cases or CASES}
    rows = [["case", "data, MB", "private MiB", "seconds", "time grew", "work grew"]]
    for name, (small, large) in found.items():
        units = ("data_bytes", 1e6, 0), ("private_bytes", 2**20, 0), ("seconds", 1, 2)
        pairs = [f"{small[key] / unit:.{digits}f} -> {large[key] / unit:.{digits}f}" for key, unit, digits in units]
        rows.append([name, *pairs, *(f"{large[key] / small[key]:.1f}x" for key in ("seconds", "work"))])
    print(json.dumps(found) if options.json else table(rows))


if __name__ == "__main__":
    sys.exit(on_a_rank(sys.argv[1:]) if sys.argv[1:2] == ["run"] else main())
