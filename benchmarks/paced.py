"""Modelled timing for 8 GPUs on one: a rank's real program runs, and each transfer becomes a wait.

A wait is a kernel that spins on the transfer's stream for latency + bytes / bandwidth. No data arrives,
so these products cannot be verified; the test suite verifies the same programs over real transports.
"""

from dataclasses import replace
from statistics import median

import cupy
import numpy as np
import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row, race, wall_seconds
from distgemm.compiler import pipeline
from distgemm.compiler.dry_run import imagined_calls
from distgemm.compiler.explain import format_grid
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.ir.operations import Exchange, received_bytes
from distgemm.problem.call import ScalarKinds, checked_settings
from distgemm.problem.elements import BFLOAT16
from distgemm.problem.product import build_problem
from distgemm.runtime.context import context_for
from distgemm.runtime.executor import Executor

RANKS, LATENCY, BANDWIDTHS = 8, 10e-6, (50e9, 400e9)
_SETTLING_SECONDS = 0.015
_SPIN = r"""
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
}
"""


class PacedTransport:
    def __init__(self, rank, bandwidth):
        self.rank, self.bandwidth, self.spin = rank, bandwidth, cupy.RawKernel(_SPIN, "spin").kernel

    def nbytes(self, transfer):
        """The busier direction of the rank's link."""
        if isinstance(transfer, Exchange):
            sent = sum(ref.nbytes for _, ref in transfer.sends)
        else:
            sent = transfer.send.nbytes if transfer.kind in ("broadcast", "reduce") and transfer.send else 0
        return max(sent, received_bytes(transfer, self.rank))

    def bind(self, transfer, queue):
        argument = np.array(round(1e9 * (LATENCY + self.nbytes(transfer) / self.bandwidth)), np.uint64)
        pointers = np.array(argument.ctypes.data, np.uint64)
        head, parameters = (self.spin.ptr, 1, 1, 1, 1, 1, 1, 0), pointers.ctypes.data

        def launch(frame, keep=(argument, pointers)):
            cupy.cuda.driver.launchKernel(*head, frame.streams[queue], parameters, 0)

        return launch


class PacedRank:
    """Rank 0 of a bfloat16 product. It is a rank with the largest tile."""

    def __init__(self, shapes, layouts, bandwidth, split="auto"):
        self.engine = engine = context_for(None)._dispatcher.engine
        settings = checked_settings(layouts[0], layouts[1], None, layouts[2], dg.MatmulOptions(), split)
        arrays = {role: (shape, BFLOAT16) for role, shape in zip("ab", shapes)}
        self.problem = problem = build_problem(imagined_calls(arrays, settings, ScalarKinds(), RANKS, True), True)
        # A wait has none of NCCL's rings, pipelines and host time, and neither has the engine's own machine.
        target = Target(
            replace(engine.machine, link_latency=LATENCY, link_bandwidth=bandwidth), np.zeros(RANKS, int), 16 << 30
        )
        self.choice = choose(problem, target)
        self.kernels = engine.kernels(pipeline.kernel_config(problem, target, {}))
        program = pipeline.compile(problem, target, 0, self.choice.schedule, {}, lambda _: self.kernels.rules).program
        transport = PacedTransport(0, bandwidth)
        self.executor = Executor(program, engine, self.kernels, transport)
        self.transfers_alone = LATENCY + sum(map(transport.nbytes, program.transfers)) / bandwidth
        # Received data is whatever the workspace holds, which must be random for the card to draw real power.
        counts = {
            each.name: each.refs[0].view.size if each.refs[0] else 0 for each in (problem.a, problem.b, problem.d)
        }
        counts["workspace"] = self.executor.workspace_bytes // 2
        self.memory = {name: gpu.random((count,), torch.bfloat16) for name, count in counts.items()}
        self.executor.frame.addresses.update((name, each.data_ptr()) for name, each in self.memory.items())
        self.executor.place_buffers(self.memory["workspace"].data_ptr())

    def __call__(self):
        frame = self.executor.frame
        self.engine.begin(frame, [0], has_host_operands=False)
        for launch in self.executor.launches:
            launch(frame)

    def __str__(self):
        schedule = self.choice.schedule
        return f"grid {format_grid(schedule.split)}, steps {format_grid(schedule.axes.named(schedule.steps))}"


def _overlap(name, extents, layouts, tile):
    (m, n, k), dtype = extents, torch.bfloat16
    a, b, d = (
        gpu.random((tile[0], tile[2]), dtype),
        gpu.random((tile[2], tile[1]), dtype),
        gpu.poisoned(tile[:2], dtype),
    )
    for bandwidth in BANDWIDTHS:
        rank = PacedRank(((m, k), (k, n)), layouts, bandwidth)
        times = gpu.race_on_device({"paced": rank, "compute": lambda: torch.mm(a, b, out=d)}, 21)
        peer, longer = max(
            ("compute alone", times["compute"]), ("transfers alone", rank.transfers_alone), key=lambda x: x[1]
        )
        problem = f"bfloat16 {m} × {n} × {k}, 8 ranks, modelled at {bandwidth / 1e9:.0f} GB/s"
        yield Row(name, problem, times["paced"], peer, longer, 1 / 1.25, facts={"plan": str(rank)})


def gather_gemm():
    yield from _overlap("gather-gemm", (4096, 49152, 12288), [dg.Sharded(x) for x in "mnn"], (4096, 6144, 12288))


def gemm_scatter():
    yield from _overlap("gemm-scatter", (4096, 12288, 49152), [dg.Sharded(x) for x in "kkm"], (4096, 12288, 6144))


SHAPES = {
    "square": ((), 8192, 8192, 8192),
    "tall": ((), 262144, 1024, 1024),
    "wide": ((), 1024, 131072, 1024),
    "deep": ((), 1024, 1024, 262144),
    "batched": ((256,), 512, 512, 512),
    "tiny": ((), 64, 64, 64),
}


def _blocking_seconds(rank):
    """A call's time depends on how hot its predecessor left the card, so it follows calls of its own."""
    times = []
    while len(times) < 6 or sum(times) < _SETTLING_SECONDS:
        times.append(wall_seconds(lambda: (rank(), torch.cuda.synchronize())))
    return median(times[len(times) // 2 :])


def auto_paced():
    for label, (batch, m, n, k) in SHAPES.items():
        for bandwidth in BANDWIDTHS:
            splits = ["auto", "m", "n", "k", {"m": 2, "n": 2, "k": 2}, {"m": 4, "n": 2}, *["batch"] * len(batch)]
            shapes = (*batch, m, k), (*batch, k, n)
            ranks = {str(split): PacedRank(shapes, [dg.Sharded(0)] * 3, bandwidth, split) for split in splits}
            times = race(ranks, _blocking_seconds, 11)
            best = min(list(times)[1:], key=times.get)
            facts = {
                "plan": str(ranks["auto"]),
                "all": {name: (times[name], ranks[name].choice.cost.seconds) for name in ranks},
            }
            problem = f"{label}, 8 ranks, modelled at {bandwidth / 1e9:.0f} GB/s"
            yield Row("auto-paced", problem, times["auto"], f"split={best}", times[best], 1 / 1.15, facts=facts)


ROWS = {"gather-gemm": gather_gemm, "gemm-scatter": gemm_scatter, "auto-paced": auto_paced}
