"""Large products on one GPU, where cuBLAS is near the limit and distgemm has to keep up."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row, against_best_peer

N = 8192


def square():
    for dtype in (*gpu.BLAS_TYPES, torch.float16, torch.bfloat16):
        a, b, d = gpu.random((N, N), dtype), gpu.random((N, N), dtype), gpu.poisoned((N, N), dtype)
        with dg.plan(a, b, out=d, options=gpu.queued()) as plan:
            facts = {
                "error": gpu.check(plan(a, b, out=d), a, b),
                "workspace": plan.stats.peak_workspace_bytes,
                "type": gpu.name_of(dtype),
            }
            contenders = {"distgemm": lambda: plan(a, b, out=d), **gpu.usual_peers(a, b, d)}
            times = gpu.race_on_device(contenders, 15 if dtype.itemsize > 2 else 31)
        yield against_best_peer(
            "square", f"{gpu.name_of(dtype)} 8192³", times, 0.97, flops=gpu.flops(dtype, N, N, N), facts=facts
        )


def emulated():
    """The guard is part of each call."""
    goals = {torch.float32: 2.5, torch.complex64: 3.5, torch.float64: 1.2, torch.complex128: 1.8}
    for dtype, goal in goals.items():
        a, b, d = gpu.random((N, N), dtype), gpu.random((N, N), dtype), gpu.poisoned((N, N), dtype)
        exact = a[:16].cpu().numpy().astype(np.clongdouble) @ b[:, :64].cpu().numpy()

        def error(result):
            return np.linalg.norm(result[:16, :64].cpu().numpy() - exact) / np.linalg.norm(exact)

        for option, value, target in (("compute_type", "emulated", goal), ("reproducible", True, 1.0)):
            with dg.plan(a, b, out=d, options=gpu.queued(**{option: value})) as plan:
                gpu.check(plan(a, b, out=d), a, b)
                own, native = error(d), error(a @ b)
                assert plan.stats.kernel == "emulated" and own <= native, (plan.stats.kernel, own, native)
                times = gpu.race_on_device({"distgemm": lambda: plan(a, b, out=d), **gpu.usual_peers(a, b, d)})
            problem = f"{gpu.name_of(dtype)} 8192³, {option}={value}: error {own:.1e}, native {native:.1e}"
            yield against_best_peer("emulated", problem, times, target, flops=gpu.flops(dtype, N, N, N))


def _with_tf32(call):
    def run():
        torch.backends.cuda.matmul.allow_tf32 = True
        call()
        torch.backends.cuda.matmul.allow_tf32 = False

    return run


def _narrow(label, dtype, result, tolerance, options, peers_for):
    a, stored, d = gpu.random((N, N), dtype), gpu.random((N, N), dtype), gpu.poisoned((N, N), result)
    bias = gpu.random((N,), result) if "epilog" in options else None
    peers = {
        "cuBLASLt": gpu.direct_lt(a, stored, d, "compute_type" in options, bias),
        "PyTorch": peers_for(a, stored.T, d, bias),
    }
    variants = [(label, stored.T, 0.97)] + [(f"{label}, both row-major", stored.T.contiguous(), 0.75)] * (
        dtype.itemsize == 1
    )
    for problem, b, target in variants:
        with dg.plan(a, b, out=d, bias=bias, options=gpu.queued(**options)) as plan:
            plan(a, b, out=d.zero_(), bias=bias)
            if bias is None:
                error = gpu.check(d, a, b, tolerance)
            else:
                due = torch.nn.functional.gelu(a[::61].double() @ b.double() + bias, approximate="tanh")
                error = float((d[::61] - due).norm() / due.norm())
                assert error < tolerance
            times = gpu.race_on_device({"distgemm": lambda b=b, plan=plan: plan(a, b, out=d, bias=bias), **peers}, 25)
        yield against_best_peer("narrow", f"{problem}, 8192³", times, target, flops=2.0 * N**3, facts={"error": error})


def narrow():
    one = torch.ones((), device="cuda")

    def scaled_mm(a, b, d, _):
        return lambda: torch._scaled_mm(a, b, one, one, out_dtype=d.dtype, out=d)

    yield from _narrow("fp8", torch.float8_e4m3fn, torch.bfloat16, 4e-3, {}, scaled_mm)
    yield from _narrow(
        "int8", torch.int8, torch.int32, 1e-13, {}, lambda a, b, d, _: lambda: torch._int_mm(a, b, out=d)
    )
    options = {"compute_type": "32f_fast_tf32"}
    yield from _narrow(
        "TF32",
        torch.float32,
        torch.float32,
        2e-3,
        options,
        lambda a, b, d, _: _with_tf32(lambda: torch.mm(a, b, out=d)),
    )

    def fused(a, b, d, bias):
        return lambda: torch._addmm_activation(bias, a, b, use_gelu=True, out=d)

    yield from _narrow("bfloat16 with gelu_bias", torch.bfloat16, torch.bfloat16, 4e-3, {"epilog": "gelu_bias"}, fused)


_SECOND_PROCESS = """
import json, sys, cupy, distgemm as dg
for dtype, m, n, k in json.loads(sys.argv[1]):
    a, b, d = (cupy.empty(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    text = dg.plan(a, b, out=d, options=dg.MatmulOptions(algo="autotune")).explain()
    assert "from the cache" in text and "autotune timed" not in text, text
"""


def autotune():
    problems = [
        ("bfloat16", N, N, N),
        ("float16", 3000, 5000, 1000),
        ("float32", 2000, 3000, 4000),
        ("float64", 512, 512, 65536),
        ("bfloat16", 128, 8192, 8192),
    ]
    with tempfile.TemporaryDirectory() as folder:
        before = os.environ.get("XDG_CACHE_HOME", "")
        os.environ["XDG_CACHE_HOME"] = folder
        for name, m, n, k in problems:
            dtype = getattr(torch, name)
            a, b, d = gpu.random((m, k), dtype), gpu.random((k, n), dtype), gpu.poisoned((m, n), dtype)
            tuned, default = (dg.plan(a, b, out=d, options=gpu.queued(algo=algo)) for algo in ("autotune", "default"))
            gpu.check(tuned(a, b, out=d), a, b)
            times = gpu.race_on_device(
                {"tuned": lambda: tuned(a, b, out=d), "default": lambda: default(a, b, out=d)}, 21
            )
            yield Row(
                "autotune",
                f"{name} {m} × {n} × {k}",
                times["tuned"],
                "algo='default'",
                times["default"],
                0.97,
                2.0 * m * n * k,
            )
        subprocess.run([sys.executable, "-c", _SECOND_PROCESS, json.dumps(problems)], check=True)
        os.environ["XDG_CACHE_HOME"] = before


ROWS = {"square": square, "narrow": narrow, "autotune": autotune, "emulated": emulated}
