"""The shapes of scientific codes, on which cuBLAS is far from the limit."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row, against_best_peer, race
from distgemm.runtime.context import context_for

OPERAND_BYTES = 512 << 20


def call():
    a, b = (cupy.from_dlpack(gpu.random((64, 64), torch.float32)) for _ in range(2))
    d, options = cupy.full((64, 64), np.nan, np.float32), gpu.queued()
    outs = [cupy.empty_like(d) for _ in range(1000)]

    def host_seconds(contender):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(200):
            contender()
        return (time.perf_counter() - start) / 200

    def in_turn():
        while True:
            yield from outs

    fresh = in_turn()
    with dg.plan(a, b, out=d, options=options) as plan:
        gpu.check(*map(torch.from_dlpack, (plan(a, b, out=d), a, b)))
        contenders = {
            "planned": lambda: plan(a, b, out=d),
            "planned, on other memory each time": lambda: plan(a, b, out=next(fresh)),
            "matmul": lambda: dg.matmul(a, b, out=d, options=options),
            "CuPy": lambda: cupy.matmul(a, b, out=d),
            "CuPy, allocating": lambda: a @ b,
        }
        times = race(contenders, host_seconds, 15)
    peer = min(times["CuPy"], times["CuPy, allocating"])
    for name, target in zip(contenders, (1, 1, 1 / 3)):
        yield Row("call", f"float32 64³, host time, {name}", times[name], "CuPy", peer, target)


def compile_ahead(make_plans):
    """Plans everything once on many threads, each with a context of its own, since NVRTC takes a while."""

    def work(share):
        with dg.Context(device=context_for(None).device) as context:
            for make_plan in share:
                make_plan(context)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, [make_plans[start::12] for start in range(12)]))


def small(sizes=range(2, 33)):
    source, target = (
        torch.randn(3 * OPERAND_BYTES // 8, device="cuda"),
        torch.empty(3 * OPERAND_BYTES // 8, device="cuda"),
    )
    for dtype in gpu.BLAS_TYPES:
        flat = [gpu.random((OPERAND_BYTES // dtype.itemsize,), dtype) for _ in range(3)]
        cases = [[each[: len(each) // n**2 * n**2].view(-1, n, n) for each in flat] for n in sizes]
        compile_ahead([lambda comm, case=case: dg.plan(*case[:2], out=case[2], comm=comm) for case in cases])
        for n, (a, b, d) in zip(sizes, cases):
            with dg.plan(a, b, out=d, options=gpu.queued()) as plan:
                error = gpu.check(plan(a, b, out=d.fill_(float("nan"))), a, b)
                contenders = {"distgemm": lambda: plan(a, b, out=d), "copy": lambda: target.copy_(source)}
                times = gpu.race_on_device(contenders, 5, 0.002)
            # cuBLAS takes up to half a second here, so it is timed on a part of the batch and scaled.
            part = min(len(a), 1 << 18)
            library = (
                min(gpu.race_on_device(gpu.usual_peers(a[:part], b[:part], d[:part]), 1, 0).values()) * len(a) / part
            )
            facts = {"error": error, "cublas_seconds": library, "n": n, "type": gpu.name_of(dtype)}
            copying, problem = times["copy"] * a.nbytes / OPERAND_BYTES, f"{gpu.name_of(dtype)} {n}³"
            work = gpu.flops(dtype, len(a), n, n, n)
            yield Row(
                "small", problem, times["distgemm"], "a copy of as many bytes", copying, 0.8, work, 3 * a.nbytes, facts
            )


def views_of(desc, a, b, c):
    """op(A), op(B) and C as PyTorch views of the flat buffers."""

    def view(buffer, x, rows, columns, op="N"):
        ld, stride, offset = (getattr(desc, name) for name in (f"ld{x}", f"{x}_stride", f"{x}_offset"))
        strides = (ld, 1) if (desc.order == "row") == (op == "N") else (1, ld)
        matrices = buffer.as_strided((desc.batch_count, rows, columns), (stride, *strides), offset)
        return matrices.conj() if op == "C" else matrices

    return (
        view(a, "a", desc.m, desc.k, desc.trans_a),
        view(b, "b", desc.k, desc.n, desc.trans_b),
        view(c, "c", desc.m, desc.n),
    )


def buffer_lengths(desc):
    blank = torch.empty(2**62, dtype=torch.int8, device="meta")
    return [
        x.storage_offset() + 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride()))
        for x in views_of(desc, *[blank] * 3)
    ]


def modelled_seconds(plan):
    """The time in the `modelled` line of the plan's explanation."""
    number, unit = re.search(r"modelled\W+([\d.]+) (us|ms|s)\b", plan.explain()).groups()
    return float(number) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]


def described(name, problem, desc, dtype, target, rounds=9, seconds_a_turn=0.01, blocks=False):
    """A GemmDesc with all its fields set, against the fastest way to have cuBLAS do it.

    If it `blocks`, it has the default options, and the peers wait for their results too.
    """
    lengths = buffer_lengths(desc)
    a, b, c = gpu.random(lengths[:1], dtype), gpu.random(lengths[1:2], dtype), gpu.poisoned(lengths[2:], dtype)
    x, y, z = views_of(desc, a, b, c)
    with dg.plan_gemm(desc, a, b, c, options=dg.MatmulOptions() if blocks else gpu.queued()) as plan:
        plan(a, b, c)
        facts = {"error": gpu.check(z, x, y), "kernel": plan.stats.kernel, "type": gpu.name_of(dtype)}
        facts["modelled_seconds"] = modelled_seconds(plan)
        peers = {"cuBLAS": gpu.strided_batched(desc, a, b, c), "PyTorch": lambda: torch.bmm(x, y, out=z)}
        if blocks:
            peers = {peer: gpu.blocking(call) for peer, call in peers.items()}
        times = gpu.race_on_device({"distgemm": lambda: plan(a, b, c), **peers}, rounds, seconds_a_turn)
    nbytes = sum(each[: None if each.stride(0) else 1].numel() for each in (x, y, z)) * dtype.itemsize
    work = gpu.flops(dtype, desc.batch_count, desc.m, desc.n, desc.k)
    return against_best_peer(name, problem, times, target, flops=work, nbytes=nbytes, facts=facts)


def _desc(m, n, k, ops, leading, strides, batch=1, order="row", a_offset=0):
    fields = dict(zip(("lda", "ldb", "ldc", "a_stride", "b_stride", "c_stride"), (*leading, *strides)))
    return dg.GemmDesc(
        m, n, k, trans_a=ops[0], trans_b=ops[1], batch_count=batch, order=order, a_offset=a_offset, **fields
    )


def spectral():
    desc = _desc(8, 8, 8, "NN", (8, 8, 8), (64, 0, 64), 115200, "col")
    yield described("spectral", "float64 8³, batch 115,200, B shared", desc, torch.float64, 5)


def baryon():
    for side, slices, batch, target in ((24, 4, 256, 3), (32, 8, 64, 1.8), (48, 2, 32, 9)):
        volume = side**3
        desc = _desc(40, slices, volume, "NT", (volume, volume, batch * slices), (0, volume * slices, slices), batch)
        yield described("baryon", f"complex128 40 × {slices} × {side}³, batch {batch}", desc, torch.complex128, target)


def elemental():
    n, k = 70, 12288
    for dtype in (torch.complex128, torch.complex64):
        desc = _desc(n, n, k, "NC", (k, k, n), (n * k, n * k, n * n), 64)
        yield described("elemental", f"{gpu.name_of(dtype)} 70 × 70 × 12,288, batch 64", desc, dtype, 1.3)


def odd():
    for n, offset, problem in ((8191, 0, "bfloat16 8191³"), (8192, 1, "bfloat16 8192³, A at offset 1")):
        yield described(
            "odd", problem, _desc(n, n, n, "NN", [n] * 3, [n * n] * 3, a_offset=offset), torch.bfloat16, 3.5
        )


ROWS = {"call": call, "small": small, "spectral": spectral, "baryon": baryon, "elemental": elemental, "odd": odd}
