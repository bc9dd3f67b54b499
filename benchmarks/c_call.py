"""A planned call from C, beside the same call from Python. The two take turns in one process."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from mpi4py import MPI

import distgemm as dg
from benchmarks.harness import Row, Unavailable, race, wall_seconds
from distgemm.capi.build import build
from distgemm.runtime.adapters.pointers import pointer_to

N, CALLS, ALLOWANCE = 8, 200, 10e-6


def _caller():
    with tempfile.TemporaryDirectory() as folder:
        try:
            compiler = build(Path(folder), fortran_compiler="none").c_compiler
        except dg.UnsupportedError as error:
            raise Unavailable(error) from None
        source, paths = Path(__file__).with_suffix(".c"), ["-Iinclude", "-Llib", f"-Wl,-rpath,{folder}/lib"]
        command = [*compiler, "-O2", "-shared", "-fPIC", source, "-o", "caller.so", *paths, "-ldistgemm"]
        subprocess.run(command, check=True, cwd=folder)
        return ctypes.CDLL(f"{folder}/caller.so")


def _operands(context, *arrays):
    """The arrays where the back end computes, and their addresses."""
    if context.device is None:
        return arrays, [array.ctypes.data for array in arrays]
    import cupy

    cupy.cuda.Device(context.device).use()
    arrays = [*map(cupy.asarray, arrays)]
    return arrays, [array.data.ptr for array in arrays]


def c_call():
    caller, desc = _caller(), dg.GemmDesc(N, N, N)
    a, b = np.random.default_rng(0).integers(-9, 10, (2, N, N)).astype(np.float32)
    with dg.Context(MPI.COMM_SELF) as context:
        arrays, addresses = _operands(context, a, b, np.empty_like(a))
        raw = [*map(ctypes.c_void_p, addresses)]
        # NumPy's arrays take longer to read than pointers do, which would hide the cost of crossing from C.
        pointers = [pointer_to(each, -1 if context.device is None else context.device, "float32") for each in addresses]

        def from_python(operands):
            plan = dg.plan_gemm(desc, *operands, comm=context)

            def repeat():
                for _ in range(CALLS):
                    plan(*operands)

            return repeat

        def from_c():
            assert caller.repeat(CALLS, *raw) == 0

        assert caller.prepare(N, *raw) == 0
        peers = {"Python, on arrays": from_python(arrays), "Python, on ready addresses": from_python(pointers)}
        for call in (from_c, *peers.values()):
            arrays[2].fill(np.nan)
            call()
            assert arrays[2].tolist() == (a @ b).tolist()
        times = race({"C": from_c} | peers, lambda call: wall_seconds(call) / CALLS, 101)
        assert caller.finish() == 0
    for peer in peers:
        problem = f"a planned float32 {N}³ from C, {context.backend} back end; the goal is 10 µs more at most"
        yield Row("c-call", problem, times["C"], peer, times[peer], times[peer] / (times[peer] + ALLOWANCE))


ROWS = {"c-call": c_call}
