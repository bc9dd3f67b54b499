"""What a caller gets who sets no option on large operands, and the narrowest types at their largest."""

import numpy as np
import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row, race, wall_seconds

N = 8192


def _blocking(a, b, d, rounds):
    """Wall times, with the guard, and with the allocation and release of the residues."""
    contenders = {"distgemm": lambda: dg.matmul(a, b, out=d), "PyTorch": gpu.blocking(lambda: torch.mm(a, b, out=d))}
    race(contenders, wall_seconds, 1)
    times = race(contenders, wall_seconds, rounds)
    return times["distgemm"], "PyTorch", times["PyTorch"]


def default():
    goals = {torch.float32: 3, torch.complex64: 5.5, torch.float64: 1.4, torch.complex128: 2.6}
    for dtype, n, goal in [*((dtype, N, goal) for dtype, goal in goals.items()), (torch.float64, 2 * N, 1.4)]:
        a, b, d = gpu.random((n, n), dtype), gpu.random((n, n), dtype), gpu.poisoned((n, n), dtype)
        exact = a[:16].cpu().numpy().astype(np.clongdouble) @ b[:, :64].cpu().numpy()
        gpu.check(dg.matmul(a, b, out=d), a, b)
        own, native = (np.linalg.norm(x[:16, :64].cpu().numpy() - exact) / np.linalg.norm(exact) for x in (d, a @ b))
        assert own <= native, (own, native)
        name = f"{gpu.name_of(dtype)} {n:,}³"
        yield Row(
            "default", f"{name}: error {own:.1e}, native {native:.1e}", *_blocking(a, b, d, 9 if n == N else 3), goal
        )
        if n == N:
            gpu.check(dg.matmul(a.mH, a, out=d.fill_(float("nan"))), a.mH, a)
            yield Row("default-gram", f"{gpu.name_of(dtype)} AᴴA of {n:,} × {n:,}", *_blocking(a.mH, a, d, 5), goal)
            a[1, 2] = float("nan")
            yield Row("not-covered", f"{name} with a NaN", *_blocking(a, b, d, 9), 0.95)


def large_int8(n=2 * N):
    a, b, d = gpu.random((n, n), torch.int8), gpu.random((n, n), torch.int8), gpu.poisoned((n, n), torch.int32)
    with dg.plan(a, b.T, out=d, options=gpu.queued()) as plan:
        gpu.check(plan(a, b.T, out=d), a, b.T, 1e-13)
        seconds = gpu.race_on_device({"distgemm": lambda: plan(a, b.T, out=d)}, 5, 0.3)["distgemm"]
    problem = f"{n:,}³, sustained: {2 * n**3 / seconds / 1e12:,.0f} TOP/s"
    yield Row("large-int8", problem, seconds, "1,200 TOP/s", 2 * n**3 / 1200e12, 1)


def block_scales():
    """A scale for each row's 128 terms of A, and for each 128 × 128 block of B, laid out as PyTorch demands."""
    a, b = gpu.random((N, N), torch.float8_e4m3fn), gpu.random((N, N), torch.float8_e4m3fn).T
    rows, blocks = torch.rand((N // 128, N), device="cuda").T + 0.5, torch.rand((N // 128,) * 2, device="cuda").T + 0.5
    d, scales = gpu.poisoned((N, N), torch.bfloat16), {"a_scale": rows, "b_scale": blocks}
    with dg.plan(a, b, out=d, options=gpu.queued(), **scales) as plan:
        factors = (
            a.float() * rows.repeat_interleave(128, 1),
            b.float() * torch.kron(blocks.contiguous(), rows.new_ones(128, 128)),
        )
        gpu.check(plan(a, b, out=d, **scales), *factors, 4e-3)
        contenders = {
            "distgemm": lambda: plan(a, b, out=d, **scales),
            "peer": lambda: torch._scaled_mm(a, b, rows, blocks, out_dtype=d.dtype, out=d),
        }
        times = gpu.race_on_device(contenders, 25)
    yield Row("block-scales", f"fp8 {N:,}³", times["distgemm"], "`torch._scaled_mm`", times["peer"], 0.97)


ROWS = {"default": default, "large-int8": large_int8, "block-scales": block_scales}
