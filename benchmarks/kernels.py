"""Mid-size batches, tall-skinny products and Gram products."""

import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row, against_best_peer
from benchmarks.shapes import OPERAND_BYTES, compile_ahead, described


def mid(sizes=range(33, 97)):
    for dtype in gpu.BLAS_TYPES:
        name, descs = gpu.name_of(dtype), []
        for n in sizes:
            fields = dict.fromkeys(("lda", "ldb", "ldc"), n) | {f"{x}_stride": n * n for x in "abc"}
            descs.append(dg.GemmDesc(n, n, n, batch_count=OPERAND_BYTES // 2 // dtype.itemsize // n**2, **fields))
        room = torch.empty((3, OPERAND_BYTES // dtype.itemsize), dtype=dtype, device="cuda")
        compile_ahead([lambda comm, desc=desc: dg.plan_gemm(desc, *room, comm=comm) for desc in descs])
        for desc in descs:
            yield described("mid", f"{name} {desc.m}³", desc, dtype, 1.3, rounds=3, seconds_a_turn=0.002)


def skinny_cases(flat, width):
    """VᴴW and V·X in both orders, as A, B and D."""
    rows = len(flat[0]) // width
    small = gpu.random((width, width), flat[0].dtype)
    for order in ("row", "col"):
        v, w, y = (
            x[: rows * width].view(-1, width) if order == "row" else x[: rows * width].view(width, -1).T for x in flat
        )
        yield f"VᴴW, width {width}, {order}-major", v.mH, w, torch.empty_like(small)
        yield f"V·X, width {width}, {order}-major", v, small, y


def skinny(widths=range(1, 17)):
    for dtype in gpu.BLAS_TYPES:
        flat = [gpu.random((OPERAND_BYTES // dtype.itemsize,), dtype) for _ in range(3)]
        cases = [case for width in widths for case in skinny_cases(flat, width)]
        compile_ahead([lambda comm, case=case: dg.plan(*case[1:3], out=case[3], comm=comm) for case in cases])
        for label, a, b, d in cases:
            with dg.plan(a, b, out=d, options=gpu.queued()) as plan:
                gpu.check(plan(a, b, out=d.fill_(float("nan"))), a, b)
                contenders = {"distgemm": lambda: plan(a, b, out=d), "copy": lambda: flat[2].copy_(flat[0])}
                times = gpu.race_on_device(contenders, 3, 0.002)
            facts = {"kernel": plan.stats.kernel}
            problem, peer = f"{gpu.name_of(dtype)} {label}", "a copy of as many bytes"
            yield Row("skinny", problem, times["distgemm"], peer, times["copy"], 0.85, facts=facts)


def syrk():
    """Natively, so that the gain is that of halving alone."""
    for dtype, k, n, target in (
        (torch.float64, 8192, 8192, 1.85),
        (torch.complex128, 32768, 4096, 2),
        (torch.float64, 500_000, 1024, 1.6),
        (torch.float64, 2_000_000, 256, 1.4),
    ):
        a, d = gpu.random((k, n), dtype), gpu.poisoned((n, n), dtype)
        with dg.plan(a.mH, a, out=d, options=gpu.queued()) as plan:
            gpu.check(plan(a.mH, a, out=d), a.mH, a)
            contenders = {"distgemm": lambda: plan(a.mH, a, out=d), "PyTorch's GEMM": lambda: torch.mm(a.mH, a, out=d)}
            times = gpu.race_on_device(contenders | {"triangle": gpu.rank_k_update(a, d)}, 7)
        gain = times["PyTorch's GEMM"] / times.pop("triangle")
        problem = f"{gpu.name_of(dtype)} AᴴA of {k:,} × {n:,}; cuBLAS's own triangle is {gain:.2f}×"
        yield against_best_peer("syrk", problem, times, target)


ROWS = {"mid": mid, "skinny": skinny, "syrk": syrk}
