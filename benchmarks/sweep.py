"""Seeded random problems of every kind, none of which may be much slower than cuBLAS."""

import numpy as np
import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.shapes import buffer_lengths, compile_ahead, described
from distgemm.quantities import round_up

PROBLEMS = 200
_RATES = dict.fromkeys(gpu.BLAS_TYPES, 50e12) | {torch.float16: 600e12, torch.bfloat16: 600e12}


def problem(seed):
    """Extents from 1 to 8,192, and a batch that makes it last 0.05 to 1 ms at the card's limits."""
    random = np.random.default_rng([2026, seed])
    dtype = list(_RATES)[random.integers(len(_RATES))]
    longest = random.choice([32, 256, 8192, 8192])
    m, n, k = np.exp(random.uniform(0, np.log(longest + 1), 3)).astype(int).tolist()
    if random.random() < 0.4:
        m, n, k = (extent if extent < 8 else extent // 8 * 8 for extent in (m, n, k))
    seconds = max(gpu.flops(dtype, m, n, k) / _RATES[dtype], (m * k + k * n + m * n) * dtype.itemsize / 3e12)
    batch = int(np.clip(np.exp(random.uniform(np.log(5e-5), np.log(4e-4))) / seconds, 1, 10**6))
    order, ops = (
        str(random.choice(["row", "col"])),
        random.choice(list("NTC" if dtype.is_complex else "NT"), 2).tolist(),
    )
    fields, is_tight, shared = {}, random.random() < 0.6, random.choice(["a", "b", *[""] * 6])
    for x, rows, columns, op in (("a", m, k, ops[0]), ("b", k, n, ops[1]), ("c", m, n, "N")):
        slow, fast = (rows, columns) if (order == "row") == (op == "N") else (columns, rows)
        pad, offset = (0, 0) if is_tight else random.choice([0, 0, 1, 3, 8, 16], 2).tolist()
        fields |= {f"ld{x}": fast + pad, f"{x}_offset": offset, f"{x}_stride": slow * (fast + pad) * (x != shared)}
    return dg.GemmDesc(m, n, k, trans_a=ops[0], trans_b=ops[1], order=order, batch_count=batch, **fields), dtype


def label(desc, dtype):
    places = f"ld {desc.lda}/{desc.ldb}/{desc.ldc}, offsets {desc.a_offset}/{desc.b_offset}/{desc.c_offset}"
    shared = ", A shared" * (not desc.a_stride) + ", B shared" * (not desc.b_stride)
    sizes = f"{desc.m} × {desc.n} × {desc.k}, batch {desc.batch_count}"
    return f"{gpu.name_of(dtype)} {sizes}, {desc.order} {desc.trans_a}{desc.trans_b}, {places}{shared}"


def sweep(seeds=range(PROBLEMS)):
    problems = [problem(seed) for seed in seeds]
    longest = [max(buffer_lengths(desc)[i] * dtype.itemsize for desc, dtype in problems) for i in range(3)]
    room = [torch.empty(round_up(nbytes, 16), dtype=torch.uint8, device="cuda") for nbytes in longest]
    compile_ahead(
        [lambda comm, d=d, t=t: dg.plan_gemm(d, *(each.view(t) for each in room), comm=comm) for d, t in problems]
    )
    for desc, dtype in problems:
        for name, blocks in (("sweep", False), ("sweep-default", True)):
            yield described(name, label(desc, dtype), desc, dtype, 0.95, rounds=5, seconds_a_turn=0.002, blocks=blocks)


ROWS = {"sweep": sweep}
