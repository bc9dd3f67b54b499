"""Products on 2 CPU ranks of one thread each, beside hand-written mpi4py and ScaLAPACK."""

import ctypes
import ctypes.util
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
from mpi4py import MPI
from threadpoolctl import threadpool_info, threadpool_limits

import distgemm as dg
from benchmarks.harness import Row, Unavailable, race, wall_seconds
from distgemm.cluster.machine import CPU_CORES

COMM = MPI.COMM_WORLD


def race_on_ranks(contenders, rounds):
    def slowest(call):
        COMM.Barrier()
        return COMM.allreduce(wall_seconds(call), MPI.MAX)

    with threadpool_limits(1):
        race(contenders, slowest, 1)
        return race(contenders, slowest, rounds)


def random(shape, seed):
    return np.random.default_rng([seed, COMM.rank]).standard_normal(shape)


def agree(ours, theirs):
    assert np.linalg.norm(ours - theirs) <= 1e-13 * np.linalg.norm(theirs)


def _stripes(context, m, n, k):
    a, b = random((m, k // COMM.size), 1), random((k // COMM.size, n), 2)
    d, by_hand, addend = np.full((m // COMM.size, n), np.nan), np.empty((m // COMM.size, n)), np.empty((m, n))
    layouts = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k"), "out_layout": dg.Sharded("m")}
    with dg.plan(a, b, out=d, comm=context, **layouts) as plan:
        contenders = {
            "distgemm": lambda: plan(a, b, out=d),
            "peer": lambda: COMM.Reduce_scatter_block(np.matmul(a, b, out=addend), by_hand),
        }
        times = race_on_ranks(contenders, 9)
    agree(d, by_hand)
    return Row(
        "cpu",
        f"float64 {m} × {n} × {k}",
        times["distgemm"],
        "hand-written mpi4py",
        times["peer"],
        0.95,
        2.0 * m * n * k,
    )


def cpu():
    with dg.Context(backend="cpu") as context:
        yield _stripes(context, 3072, 3072, 3072)
        yield _stripes(context, 512, 512, 131072)


def basis_cpu(rows=5000, fewest=8, most=200):
    v, w = random((most, rows), 1).T, random((most, rows), 2).T
    counts, layout, last = range(fewest, most + 1, 4), dg.Sharded("k"), {}

    def ours():
        context = contexts.pop()  # a new one, whose caches are empty
        for count in counts:
            last["ours"] = dg.matmul(v[:, :count].T, w[:, :count], a_layout=layout, b_layout=layout, comm=context)

    def by_hand():
        for count in counts:
            last["theirs"] = v[:, :count].T @ w[:, :count]
            COMM.Allreduce(MPI.IN_PLACE, last["theirs"])

    with ExitStack() as stack:
        contexts = [stack.enter_context(dg.Context(backend="cpu")) for _ in range(10)]
        times = race_on_ranks({"distgemm": ours, "peer": by_hand}, 9)
    agree(last["ours"], last["theirs"])
    problem = f"float64 VᵀW, {rows:,} rows a rank, growing by 4 columns from {fewest} to {most}"
    yield Row("basis-cpu", problem, times["distgemm"], "hand-written mpi4py", times["peer"], 0.75)


def replicas(size=256):
    """What comparing the replicas adds to a call without a plan."""
    a = np.random.default_rng(0).standard_normal((size, size))
    with dg.Context(backend="cpu") as checked, dg.Context(backend="cpu", check_replicas="never") as unchecked:
        contenders = {
            context: lambda context=context: dg.matmul(a, a, comm=context) for context in (checked, unchecked)
        }
        times = race_on_ranks(contenders, 301)
        agree(contenders[checked](), a @ a)
    goal = times[unchecked] / (times[unchecked] + 2e-4)
    yield Row("replicas", f"float64 {size}³, replicas compared", times[checked], "not compared", times[unchecked], goal)


def syrk_cpu(n=3072):
    """AᴴA beside the same call with a copy of A as its second factor."""
    with dg.Context(backend="cpu") as context:
        for dtype, fill in ((float, "lower"), (complex, "full")):
            a = random((n // COMM.size, n // 2 if dtype is complex else n), 1).astype(dtype)
            copy, outs = a.copy(), np.zeros((2, a.shape[1], a.shape[1]), dtype)
            keywords = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k"), "comm": context}
            halved, whole = (dg.MatmulOptions(conjugate_transpose_a=True, fill=each) for each in (fill, "full"))
            with (
                dg.plan(a, a, out=outs[0], options=halved, **keywords) as ours,
                dg.plan(a, copy, out=outs[1], options=whole, **keywords) as gemm,
            ):
                calls = {"distgemm": partial(ours, a, a, out=outs[0]), "peer": partial(gemm, a, copy, out=outs[1])}
                times = race_on_ranks(calls, 7)
            agree(outs[0], np.tril(outs[1]) if fill == "lower" else outs[1])
            problem = f"{a.dtype} AᴴA of {n:,} × {a.shape[1]:,}, sharded on k, fill `{fill}`"
            yield Row("syrk-cpu", problem, times["distgemm"], "distgemm's whole GEMM", times["peer"], 1)


def _grouped(context, label, count, extents):
    """Each rank has products of its own. The call plans them too."""
    m, n, k = np.random.default_rng(0).choice(extents, (3, count))
    a, b, c, by_hand = random(m @ k, 1), random(k @ n, 2), np.empty(m @ n), np.empty(m @ n)

    def loop():
        i = j = at = 0
        for x, y, z in zip(m.tolist(), n.tolist(), k.tolist()):
            into = by_hand[at : (at := at + x * y)].reshape(x, y)
            np.matmul(a[i : (i := i + x * z)].reshape(x, z), b[j : (j := j + z * y)].reshape(z, y), out=into)

    times = race_on_ranks(
        {"distgemm": lambda: dg.gemm(dg.GroupedDesc(m, n, k), a, b, c, comm=context), "peer": loop}, 3
    )
    agree(c, by_hand)
    problem = f"float64, {count:,} products on each rank, extents {label}, planning included"
    return Row("grouped-cpu", problem, times["distgemm"], "a loop over `numpy.matmul`", times["peer"], 1)


def grouped_cpu():
    with dg.Context(MPI.COMM_SELF, backend="cpu") as context:
        yield _grouped(context, "1 to 4", 1_000_000, range(1, 5))
        yield _grouped(context, "5, 13 and 23", 200_000, (5, 13, 23))
        yield _grouped(context, "1 to 32", 100_000, range(1, 33))
        yield _grouped(context, "1 to 128", 10_000, range(1, 129))


class ScaLapack:
    """The system's library, which must be built for the MPI that mpi4py has loaded."""

    def __init__(self):
        flavour = "openmpi" if MPI.get_vendor()[0] == "Open MPI" else "mpich"
        path = ctypes.util.find_library(f"scalapack-{flavour}") or ctypes.util.find_library("scalapack")
        if not path:
            raise Unavailable(
                f"the pdgemm row needs ScaLAPACK for {flavour}, such as Debian's libscalapack-{flavour}-dev"
            )
        self.library = ctypes.CDLL(path)

    def pdgemm(self, grid, block, n, a, b, c):
        context = ctypes.c_int()
        self.library.Cblacs_get(-1, 0, ctypes.byref(context))
        self.library.Cblacs_gridinit(ctypes.byref(context), b"Row", *grid)
        descriptor = (ctypes.c_int * 9)(1, context.value, n, n, block, block, 0, 0, a.shape[0])
        size, first, one, zero = map(
            ctypes.byref, (ctypes.c_int(n), ctypes.c_int(1), ctypes.c_double(1), ctypes.c_double(0))
        )
        x, y, z = ((ctypes.c_void_p(each.ctypes.data), first, first, descriptor) for each in (a, b, c))
        return lambda: self.library.pdgemm_(b"N", b"N", size, size, size, one, *x, *y, zero, *z)


def _cyclic(context, scalapack, grid, block, n=3072):
    shape, layout = (n // grid[0], n // grid[1]), dg.BlockCyclic(grid, (block, block))
    a, b, d, theirs = (np.asfortranarray(random(shape, seed)) for seed in range(4))
    with dg.plan(a, b, out=d, a_layout=layout, b_layout=layout, out_layout=layout, comm=context) as plan:
        times = race_on_ranks(
            {"distgemm": lambda: plan(a, b, out=d), "peer": scalapack.pdgemm(grid, block, n, a, b, theirs)}, 7
        )
    agree(d, theirs)
    problem = f"float64 3072³, grid {grid[0]} × {grid[1]}, blocks of {block}"
    kernels = [f"{each['internal_api']} {each['version']} {each.get('architecture')}" for each in threadpool_info()]
    return Row("pdgemm", problem, times["distgemm"], "pdgemm", times["peer"], 1, 2.0 * n**3, facts={"blas": kernels})


def pdgemm():
    with dg.Context(backend="cpu") as context:
        for grid in ((1, COMM.size), (COMM.size, 1)):
            yield from (_cyclic(context, ScaLapack(), grid, block) for block in (32, 64, 256))


SHAPES = {
    "square": ((), 1536, 1536, 1536),
    "tall": ((), 65536, 128, 128),
    "wide": ((), 128, 65536, 128),
    "deep": ((), 128, 128, 65536),
    "batched": ((512,), 64, 64, 64),
    "tiny": ((), 8, 8, 8),
}


def _beside_forced(context, chooser, goal, label, batch, m, n, k):
    rows = dg.Sharded(0)
    a, b = (np.array_split(random(shape, 1), COMM.size)[COMM.rank].copy() for shape in ((*batch, m, k), (*batch, k, n)))
    splits = [chooser, "m", "n", "k", *["batch"] * len(batch)]
    plans = {
        split: dg.plan(a, b, a_layout=rows, b_layout=rows, out_layout=rows, split=split, comm=context)
        for split in splits
    }
    results = {split: plan(a, b) for split, plan in plans.items()}
    times = race_on_ranks(
        {s: lambda s=s: plans[s](a, b, out=results[s]) for s in splits}, 201 if label == "tiny" else 15
    )
    best = min(splits[1:], key=times.get)
    agree(results[chooser], results["k"])
    facts = {"split": plans[chooser].stats.split, "all": times}
    return Row(f"{chooser}-cpu", f"{label}, 2 ranks", times[chooser], f"split={best}", times[best], goal, facts=facts)


def auto_cpu():
    with dg.Context(backend="cpu") as context:
        yield from (_beside_forced(context, "auto", 1 / 1.15, label, *shape) for label, shape in SHAPES.items())


WRONG_MACHINES = {
    "links 1,000 times too slow": replace(CPU_CORES, link_latency=20e-3, link_bandwidth=5e6),
    "cores 1,000 times too slow": CPU_CORES.scaled("slow cores", 1e-3),
}


def tune_cpu():
    for fault, machine in WRONG_MACHINES.items():
        with tempfile.NamedTemporaryFile("w") as file:
            print(machine.to_json(), file=file, flush=True)
            with dg.Context(backend="cpu", machine=file.name) as context, threadpool_limits(1):
                for label, shape in SHAPES.items():
                    yield _beside_forced(context, "tune", 1 / 1.1, f"{label}, a machine file with {fault}", *shape)


ROWS = {
    "cpu": cpu,
    "basis-cpu": basis_cpu,
    "replicas": replicas,
    "syrk-cpu": syrk_cpu,
    "grouped-cpu": grouped_cpu,
    "pdgemm": pdgemm,
    "auto-cpu": auto_cpu,
    "tune-cpu": tune_cpu,
}
