"""The figures of the machine model, measured through the public calls on all ranks at once."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from distgemm.api import plan, redistribute
from distgemm.backends.host import store
from distgemm.cluster.machine import Machine
from distgemm.diagnostics.benchmark import time_calls, to_device
from distgemm.errors import UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Replicated, Sharded
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import MatmulOptions
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

_RATE_TYPES = {type_.name: type_ for type_ in (*el.BLAS_TYPES, el.FLOAT16, el.INT8)} | {
    "tf32": el.FLOAT32,
    "fp8": el.E4M3,
}
_OWN = Sharded(0)


class _Meter:
    """Times products and all-gathers in one context."""

    def __init__(self, context: Context) -> None:
        self.context, self.resources = context, Resources(context)
        self.team = self.resources.team

    def array(self, shape: Shape, type_: ElementType, on_host: bool = False) -> Any:
        pattern = np.empty(65521, type_.dtype)
        store(pattern, type_, 3 * np.random.default_rng(0).standard_normal(len(pattern)))
        array = np.resize(pattern, shape)
        return array if on_host or self.context.device is None else to_device(array, self.context.device)

    def seconds(self, call: Callable[[], object], repeats: int = 3) -> float:
        call()
        return median(map(median, time_calls(self.team, call, repeats, "measuring")))

    def product(self, type_: ElementType, m: int, n: int, k: int, on_host: bool = False, **options: Any) -> float:
        """The time of one product on each rank."""
        a, b = self.array((1, m, k), type_, on_host), self.array((1, n, k), type_)
        settings = MatmulOptions(transpose_b=True, type_a=type_, type_b=type_, **options)
        with plan(a, b, a_layout=_OWN, b_layout=_OWN, out_layout=_OWN, options=settings, comm=self.context) as product:
            out = product(a, b)
            return self.seconds(lambda: product(a, b, out=out))

    def link(self) -> tuple[float, float]:
        """Latency and bandwidth, from a tiny and a large all-gather."""
        size = self.context.size
        is_fast = self.context.transport == "nccl" and self.resources.sharers == 1
        count = ((256 if is_fast else 16) << 18) // size
        tiny, large = (self.array((n,), el.FLOAT32) for n in (1, count))
        latency = self.seconds(lambda: redistribute(tiny, _OWN, Replicated(), comm=self.context), 7)
        seconds = self.seconds(lambda: redistribute(large, _OWN, Replicated(), comm=self.context))
        return latency / (size - 1).bit_length(), 4 * count * (size - 1) / max(seconds - latency, seconds / 2)


def measure_machine(context: Context) -> tuple[Machine, list[str]]:
    """The model with every figure that this job can measure, and the names of those that stay nominal."""
    meter, resources = _Meter(context), Resources(context)
    nominal, has_device = resources.machine, context.backend == "cuda"
    overhead, n = meter.product(el.FLOAT32, 8, 8, 8), 4096 if has_device else 512

    def net(seconds: float) -> float:
        return max(seconds - overhead, seconds / 2)

    rates = dict(nominal.gemm_rates)
    for key, type_ in _RATE_TYPES.items():
        try:
            seconds = meter.product(type_, n, n, n, compute_type="32f_fast_tf32" if key == "tf32" else None)
            rates[key] = (8 if type_.is_complex else 2) * n**3 / net(seconds)
        except UnsupportedError:
            rates[key] = rates["float32"]

    rows = 32768 if has_device and resources.sharers == 1 else 2048
    rows = min(meter.team.allgather_checked(lambda: rows))
    nbytes = rows * 4096 * 4
    figures: dict[str, Any] = {"memory_bandwidth": nbytes / net(meter.product(el.FLOAT32, rows, 1, 4096))}
    if has_device:
        figures["host_bandwidth"] = nbytes / net(meter.product(el.FLOAT32, rows, 1, 4096, on_host=True))
    free = resources.engine.free_bytes() // resources.sharers + resources.engine.workspace_bytes
    figures["memory_bytes"] = min(meter.team.allgather_checked(lambda: free))

    nodes, rank = resources.nodes, context.rank
    place = int((nodes[:rank] == nodes[rank]).sum())
    figures["ranks_per_node"] = int(np.bincount(nodes).max())
    for name, colour, exists in (
        ("link", int(nodes[rank]), figures["ranks_per_node"] > 1),
        ("network", place, nodes.any()),
    ):
        if exists:
            figures[f"{name}_latency"], figures[f"{name}_bandwidth"] = _link_among(context, meter, colour)
    unmeasured = [name for name in ("link", "network") if f"{name}_latency" not in figures]
    return replace(nominal, name=f"{resources.engine.description} (measured)", gemm_rates=rates, **figures), unmeasured


def _link_among(context: Context, meter: _Meter, colour: int) -> tuple[float, float]:
    """The median over the groups of ranks with one colour."""
    if len(set(meter.team.allgather_checked(lambda: colour))) == 1:
        return meter.link()
    comm, found = meter.team.comm.Split(colour), None
    if comm.size > 1:
        same: dict[str, Any] = {name: getattr(context, name) for name in ("backend", "transport", "device")}
        with Context(comm, **same, timeout=meter.team.timeout) as group:
            found = _Meter(group).link()
    comm.Free()
    latencies, bandwidths = zip(*filter(None, meter.team.allgather_checked(lambda: found, "measuring")))
    return median(latencies), median(bandwidths)
