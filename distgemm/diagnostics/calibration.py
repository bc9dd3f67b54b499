"""The figures of the machine model, measured through the public calls on all ranks at once."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from distgemm.api import plan, redistribute
from distgemm.backends.host import store
from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.transfers import transfer_seconds
from distgemm.diagnostics.benchmark import time_calls, to_device
from distgemm.errors import UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Layout, Partial, Replicated, Sharded
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import native_compute_type
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

_RATE_TYPES = {type_.name: type_ for type_ in (*el.BLAS_TYPES, el.FLOAT16, el.INT8)} | {
    "tf32": el.FLOAT32,
    "fp8": el.E4M3,
}
_OWN = Sharded(0)
_SWITCH_GAIN = 0.9  # an all-reduce in at most this share of a ring's time has been summed by the switch


class LinkTimes(NamedTuple):
    """What the calls of a group of ranks take beyond one that moves nothing."""

    ranks: int
    nbytes: int
    tiny: float  # an all-gather of next to nothing
    gather: float  # an all-gather of `nbytes`
    total: float | None  # an all-reduce of `nbytes`, where a switch might do it


class _Meter:
    """Times products and collectives in one context."""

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

    def link(self) -> LinkTimes:
        size = self.context.size
        is_fast = self.context.transport == "nccl" and self.resources.sharers == 1
        is_fast = all(self.team.allgather_checked(lambda: is_fast))
        count = ((256 if is_fast else 16) << 18) // size

        def moving(elements: int, source: Layout, dest: Layout, repeats: int) -> float:
            array = self.array((elements,), el.FLOAT32)
            return self.seconds(lambda: redistribute(array, source, dest, comm=self.context), repeats)

        idle = moving(1, _OWN, _OWN, 9)

        def net(seconds: float) -> float:
            return max(seconds - idle, seconds / 10)

        tiny, gather = net(moving(1, _OWN, Replicated(), 9)), net(moving(count, _OWN, Replicated(), 3))
        may_switch = is_fast and size > 2 and not self.resources.nodes.any()
        total = net(moving(count * size, Partial(), Replicated(), 3)) if may_switch else None
        return LinkTimes(size, 4 * count * size, tiny, gather, total)


def measure_machine(context: Context) -> tuple[Machine, list[str]]:
    """The model with every figure that this job can measure, and the names of those that stay nominal."""
    meter, resources = _Meter(context), Resources(context)
    nominal, has_device = resources.machine, context.backend == "cuda"
    overhead, n = meter.product(el.FLOAT32, 8, 8, 8), 4096 if has_device else 512

    def net(seconds: float) -> float:
        return max(seconds - overhead, seconds / 2)

    rates = dict(nominal.gemm_rates)
    for key, type_ in _RATE_TYPES.items():
        native = native_compute_type(type_)
        try:
            seconds = meter.product(type_, n, n, n, compute_type="32f_fast_tf32" if key == "tf32" else native)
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
    name = f"{resources.engine.description} (measured)"
    machine = replace(nominal, name=name, gemm_rates=rates, transport=context.transport, **figures)
    unmeasured = []
    if machine.ranks_per_node > 1:
        machine = with_link(machine, _link_among(context, meter, int(nodes[rank])))
    else:
        unmeasured.append("link")
    if nodes.any():
        machine = with_network(machine, _link_among(context, meter, place))
    else:
        unmeasured.append("network")
    return machine, unmeasured


def with_link(machine: Machine, times: LinkTimes) -> Machine:
    """The machine whose model gives these times inside a node."""
    latency, overhead = times.tiny, 0.0
    if machine.uses_nccl:  # queueing takes the host far longer than the link's latency, which stays nominal
        latency = min(latency, transfer_seconds(machine, "all_gather", 0, times.ranks))
        overhead = float(times.tiny - latency)
    machine = _with_level(replace(machine, transfer_overhead=overhead, switch_bandwidth=0), "link", times, latency, 1)
    if times.total is None:
        return machine
    # The addends are copied before they are summed.
    seconds = max(times.total - overhead - 2 * times.nbytes / machine.memory_bandwidth, times.total / 2)
    if seconds > _SWITCH_GAIN * transfer_seconds(machine, "all_reduce", times.nbytes, times.ranks):
        return machine
    return _solved(machine, "switch_bandwidth", seconds, "all_reduce", times.nbytes, times.ranks, 1)


def with_network(machine: Machine, times: LinkTimes) -> Machine:
    """The machine whose model gives these times between ranks that are each on another node."""
    latency = max(times.tiny - machine.transfer_overhead, times.tiny / 20)
    machine = _with_level(machine, "network", times, latency, times.ranks)
    return replace(machine, network_latency=max(machine.network_latency, machine.link_latency))


def _with_level(machine: Machine, level: str, times: LinkTimes, latency: float, nodes: int) -> Machine:
    machine = _solved(machine, f"{level}_latency", latency, "all_gather", 0, times.ranks, nodes)
    seconds = transfer_seconds(machine, "all_gather", 0, times.ranks, nodes)
    seconds += max(times.gather - times.tiny, times.gather / 10)
    return _solved(machine, f"{level}_bandwidth", seconds, "all_gather", times.nbytes, times.ranks, nodes)


def _solved(machine: Machine, field: str, seconds: float, *transfer: Any) -> Machine:
    """The machine with the latency or bandwidth at which the transfer takes `seconds`, found by bisection."""
    fast, slow = (1e-7, 10.0) if field.endswith("latency") else (1e14, 1e4)
    for _ in range(40):
        middle: Any = (fast * slow) ** 0.5
        machine = replace(machine, **{field: middle})
        fast, slow = (middle, slow) if transfer_seconds(machine, *transfer) < seconds else (fast, middle)
    return machine


def _link_among(context: Context, meter: _Meter, colour: int) -> LinkTimes:
    """The times of the median one among the largest groups of ranks with one colour. All groups run at once."""
    if len(set(meter.team.allgather_checked(lambda: colour))) == 1:
        return meter.link()
    comm, found = meter.team.comm.Split(colour), None
    if comm.size > 1:
        same: dict[str, Any] = {name: getattr(context, name) for name in ("backend", "transport", "device")}
        with Context(comm, **same, timeout=meter.team.timeout) as group:
            found = _Meter(group).link()
    comm.Free()
    groups = [*filter(None, meter.team.allgather_checked(lambda: found, "measuring"))]
    most = max(each.ranks for each in groups)
    largest = sorted((each for each in groups if each.ranks == most), key=lambda each: each.gather)
    return largest[len(largest) // 2]
