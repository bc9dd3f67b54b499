"""What distgemm does, and leaves alone, in the process that hosts it."""

import pytest
from support.jobs import distgemm, python

from distgemm.backends.cpu.engine import available_host_bytes

HEAVY = "[name for name in ('mpi4py.MPI', 'cupy', 'torch', 'nccl', 'nvmath') if name in sys.modules]"


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["plan", "--ranks=64", "--m=999", "--n=999", "--k=999"]]
)
def test_import_help_and_dry_run_start_neither_mpi_nor_a_gpu(arguments):
    code = (
        f"import atexit, sys, distgemm.quda, distgemm.cli\natexit.register(lambda: print({HEAVY}))\ndistgemm.cli.main()"
    )
    assert python("-c", code, *arguments).stdout.endswith("\n[]\n")


def test_a_kept_context_is_quiet_after_the_host_finalises_mpi():
    code = """
import mpi4py
mpi4py.rc.initialize = mpi4py.rc.finalize = False
from mpi4py import MPI
import numpy as np, distgemm as dg
MPI.Init()
a = np.ones((4, 4))
with dg.Context() as closed:
    dg.matmul(a, a, comm=closed)
assert not MPI.Is_finalized()
kept = dg.Context()
assert (dg.matmul(a, a, split="k", comm=kept) == 4).all() and (dg.matmul(a, a, comm=MPI.COMM_SELF) == 4).all()
MPI.Finalize()
"""
    errors = python("-c", code, ranks=2).stderr
    assert [line for line in errors.splitlines() if "ranks share" not in line] == []


def test_a_lone_process_needs_no_mpi_library():
    code = "import numpy as np, distgemm as dg; print(dg.matmul(np.ones((1, 3)), np.ones((3, 1))))"
    assert python("-c", code, environment={"MPI4PY_LIBMPI": "/no/such/libmpi.so"}).stdout == "[[3.]]\n"


def test_separate_one_rank_jobs_are_refused():
    done = distgemm("info", environment={"SLURM_STEP_NUM_TASKS": "4"}, status=1)
    assert "--mpi=pmi2" in done.stderr and not done.stdout


def test_blas_threads_are_shared_out_and_restored():
    code = """
import os, numpy as np, distgemm as dg, threadpoolctl
threads = lambda: max(each["num_threads"] for each in threadpoolctl.threadpool_info())
before, seen, matmul = threads(), [], np.matmul
np.matmul = lambda *arrays, out: (seen.append(threads()), matmul(*arrays, out=out))
dg.matmul(np.ones((9, 9)), np.ones((9, 9)), split="m")
assert threads() == before and 0 < max(seen) <= max(1, os.cpu_count() // 2)
"""
    python("-c", code, ranks=2, environment={"DISTGEMM_BACKEND": "cpu", "DISTGEMM_TRANSPORT": "mpi"})


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_use_mpi_and_say_so_once():
    code = "import distgemm as dg; assert [dg.Context(device=0).transport for _ in range(2)] == ['mpi'] * 2"
    assert python("-c", code, ranks=2, environment={"DISTGEMM_TRANSPORT": ""}).stderr.count("share 1 GPU") == 1


@pytest.mark.gpu
def test_a_gpu_that_cannot_be_used_is_reported():
    code = "import sys; sys.modules['cupy'] = None; import distgemm; distgemm.Context()"
    assert "cannot use them" in python("-c", code, environment={"DISTGEMM_BACKEND": ""}, status=1).stderr


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "900", "job/memory.stat": "anon 150\nfile 700\nshmem 50"}
            | {"job/step/memory.max": "max", "job/step/memory.stat": "anon 10"},
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/",
            {"memory/slurm/job/memory.stat": "hierarchical_memory_limit 900\ntotal_rss 200\ntotal_cache 700"},
        ),
        ("4:memory:/docker/1f2e", {"memory/memory.stat": "hierarchical_memory_limit 900\ntotal_rss 200"}),
    ],
)
def test_planning_keeps_within_the_control_groups_that_would_kill_the_rank(tmp_path, groups, files):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    write("proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 2 kB\nHugePages_Total: 0")
    write("proc/self/cgroup", groups)
    assert available_host_bytes(tmp_path) == 2048
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert available_host_bytes(tmp_path) == 700


def test_the_first_calls_come_from_a_pool_of_threads():
    code = """
import numpy as np, distgemm as dg
from concurrent.futures import ThreadPoolExecutor
results = ThreadPoolExecutor(4).map(lambda n: dg.matmul(np.full((1, 3), float(n)), np.ones((3, 1))).item(), range(16))
assert list(results) == [3 * n for n in range(16)]
"""
    python("-c", code)


def test_ranks_of_a_launcher_that_knows_no_mpi():
    code = """
import numpy as np, distgemm as dg, pytest
from mpi4py import MPI
a, b, stripes = np.ones((1, 4)), np.ones((4, 1)), {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}
assert dg.matmul(a, b) == dg.matmul(a, b, **stripes, comm=MPI.COMM_SELF) == 4
for call in (
    lambda: dg.matmul(a, b, **stripes),
    lambda: dg.plan(a, b, out_layout=dg.Partial(), comm=dg.Context(MPI.COMM_WORLD.Dup())),
    lambda: dg.redistribute(a, dg.Sharded(0), dg.Replicated()),
):
    with pytest.raises(dg.DistGemmError, match="2 processes were launched .* mpirun"):
        call()
"""
    python("-c", code, environment={"WORLD_SIZE": "2", "RANK": "1"})


def test_contexts_that_are_never_closed():
    code = """
import numpy as np, distgemm as dg
from mpi4py import MPI
contexts = []
try:
    while len(contexts) < 2100:
        contexts.append(dg.Context(backend="cpu", transport="mpi"))
        contexts += [MPI.COMM_WORLD.Dup() for _ in range(40 * (len(contexts) < 1990))]  # quicker ways to the limit
    assert "MPICH" not in MPI.Get_library_version()
except dg.DistGemmError as error:
    assert "close contexts" in str(error)
    assert dg.matmul(np.ones((1, 4)), np.ones((4, 1)), split="k", comm=contexts[0]) == 4
"""
    python("-c", code, ranks=2)


def test_bits_are_equal_in_a_fresh_process_with_an_empty_kernel_cache(tmp_path):
    code = """
import hashlib, sys, numpy as np, distgemm as dg
def digest(*extents):
    *batch, m, k, n = extents
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(*batch, *each)).astype(np.float32) for each in ((m, k), (k, n)))
    return hashlib.sha256(dg.matmul(a, b, alpha=0.3)).hexdigest()
for extents in (3000, 5, 7, 6), (37, 3001, 29), (9, 20, 9000, 11):
    for other in range(int(sys.argv[1])):
        digest(*(extent + other for extent in extents))
    print(digest(*extents))
"""
    fresh, used = (python("-c", code, count, environment={"XDG_CACHE_HOME": str(tmp_path)}).stdout for count in (0, 3))
    assert fresh == used and len(set(fresh.split())) == 3
