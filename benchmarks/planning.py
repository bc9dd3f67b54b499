"""The dry run of a very large job."""

import json
import subprocess
import sys
import time

from benchmarks.harness import Row


def cube():
    layouts = [f"--{role}-layout=block-cyclic:64x64:256x256" for role in ("a", "b", "out")]
    sizes = ["--ranks=4096", "--m=65536", "--n=65536", "--k=65536", "--dtype=float64"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "distgemm", "plan", *sizes, *layouts, "--json"], capture_output=True, check=True
    )
    seconds, plan = time.perf_counter() - start, json.loads(done.stdout)
    traffic = plan["bytes_received"] / plan["lower_bound_bytes"]
    assert traffic <= 1.25
    yield Row(
        "cube", f"planning float64 65,536³ on 4,096 ranks, to {traffic:.2f}× the lower bound", seconds, "the goal", 5, 1
    )


ROWS = {"cube": cube}
