"""Runs every rank's program in one process, with the queues in any order that the waits allow.

Synchronous NumPy would hide a missing wait, and this does not. It tests the partitioner, not a back end:
products are done by `einsum`, and transfers by copying.
"""

from collections import defaultdict, deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

import distgemm as dg
from distgemm.backends.cpu.kernels import CpuKernels
from distgemm.backends.host import array_maker
from distgemm.backends.protocols import Frame, KernelConfig
from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.pipeline import compile
from distgemm.compiler.target import Target
from distgemm.emulation.kernels.binder import bind_emulating
from distgemm.emulation.preparation import prepare
from distgemm.emulation.problem import EmulatedProblem
from distgemm.ir.operations import ApplyEpilog, Collective, Copy, CustomOperation, Exchange, Multiply, Queue, accesses
from distgemm.layout.view import View
from distgemm.problem.call import ROLES, ByRole
from distgemm.problem.product import build_problem
from distgemm.problem.refs import Ref
from distgemm.runtime.arguments import Arguments, Keywords
from distgemm.runtime.cached_call import CachedCall, settings_of
from support.memory import poisoned
from support.scenarios import exact

HOPPER = dg.TensorCoreCapabilities.for_compute_capability(9, 0)
NO_LIMIT = 1 << 40


def read_calls(everyone, random=None):
    """Each rank's arguments. With `random`, some arrays are declared to be in a device's memory."""
    found = []
    for rank, given in enumerate(everyone):
        layouts = [given.get(f"{role}_layout", None if role == "c" else dg.Replicated()) for role in ROLES[:4]]
        keywords = Keywords(*layouts, given.get("options", dg.MatmulOptions()), given.get("split", "auto"))
        keywords = keywords._replace(contraction=given.get("contraction"))
        arrays, host = [given.get(role) for role in ROLES], SimpleNamespace(device=None)
        scalars = given.get("alpha", 1), given.get("beta")
        arguments = Arguments(arrays, *scalars, None, host, keywords.options)
        team = SimpleNamespace(rank=rank, size=len(everyone))
        cached = CachedCall(keywords, settings_of(keywords), arguments, host, team, is_planned=True)
        overlapping, c_is_out, shares_factors = cached.aliasing(arguments.addresses)
        call = cached.call._replace(overlapping=overlapping, c_is_out=c_is_out, shares_factors=shares_factors)
        if random:
            places = {id(array): 0 if random.random() < 0.6 else None for array in arrays}
            forms = [form and form._replace(device=places[id(array)]) for form, array in zip(call.specs, arrays)]
            call = call._replace(specs=ByRole(*forms))
        found.append((call, arguments))
    return found


class Rank:
    def __init__(self, problem, schedule, rank, arguments, target):
        self.rank, self.frame, self.memory = rank, Frame(), [arguments]
        self.frame.alpha, self.frame.beta, self.frame.gain = arguments.scalars
        addresses = self.frame.addresses
        addresses.update(zip(ROLES, arguments.addresses))
        self.result = None
        if form := problem.result.new_arrays[rank]:
            self.result = poisoned(form.view.shape, form.dtype)
            addresses["out"] = self.result.ctypes.data
        alignments = {role: (address | 256) & -(address | 256) for role, address in addresses.items()}
        compiled = compile(problem, target, rank, schedule, alignments)
        self.rules, self.program, self.config = compiled.rules, compiled.program, compiled.config
        # Only a memory limit excuses a kernel that packing would beat.
        self.takes = self.rules.accepts if target.memory_limit == NO_LIMIT else self.rules.can_run
        self.moving_bytes = compiled.lowered.workspace_bytes
        self.sizes = {name: buffer.nbytes for name, buffer in self.program.buffers.items()}
        for name, size in self.sizes.items():
            self.memory.append(poisoned((size,), np.uint8))
            addresses[name] = self.memory[-1].ctypes.data
        for number, norms in enumerate(each for each in (*problem.a.scales, *problem.b.scales) if not each.block):
            # Any bound will do for small integers, and unequal ones show a norm that is read for the wrong line.
            self.memory.append(np.random.default_rng(number).integers(20, 23, norms.distribution.shape).astype(float))
            addresses[norms.name], self.sizes[norms.name] = self.memory[-1].ctypes.data, self.memory[-1].nbytes
        self.kernels = CpuKernels(KernelConfig(problem.precision, problem.options, {}, 1 << 20), None)
        self.queues = defaultdict(deque)
        for number, instruction in enumerate(self.program.instructions):
            self.queues[instruction.queue].append((number, instruction))
        self.done = set()

    def array(self, ref):
        return array_maker(ref.view, ref.type)(self.frame.addresses[ref.buffer])

    def ready(self):
        heads = (queue[0][1] for queue in self.queues.values() if queue)
        return [instruction for instruction in heads if self.done.issuperset(instruction.waits)]

    def retire(self, instruction):
        self.done.add(self.queues[instruction.queue].popleft()[0])
        for refs in accesses(instruction.operation) if instruction.operation else ():
            for ref in refs:
                low, high = ref.view.span
                assert ref.buffer in ROLES or 0 <= low < high <= self.sizes[ref.buffer] // ref.type.size
                may_be_on_host = isinstance(instruction.operation, Copy) or instruction.phase == "prepare"
                assert may_be_on_host or not ref.on_host

    def run(self, operation):
        if isinstance(operation, Copy) and operation.source.on_host != operation.dest.on_host:
            source, target = operation.source, operation.dest
            device, picks = (target, operation.dest_indices) if source.on_host else (source, operation.source_indices)
            assert source.type is target.type and picks is None and device.view.is_dense(device.view.order)
        if isinstance(operation, Multiply):
            assert self.takes(operation)
            a, b = (exact(self.array(ref)) for ref in (operation.a, operation.b))
            a, b = (x.conj() if ref.conjugated else x for x, ref in ((a, operation.a), (b, operation.b)))
            sums_type = self.rules.packing(operation.a.type, operation.b.type).sums
            sums = np.ascontiguousarray(np.einsum("...ik,...kj->...ij", a, b).astype(sums_type.dtype))
            self.frame.addresses["product"] = sums.ctypes.data
            ref = Ref("product", sums_type, View.dense(sums.shape))
            operation = ApplyEpilog(ref, operation.dest, operation.epilog, operation.accumulate)
        elif isinstance(operation, ApplyEpilog) and operation.parts > 1:
            sums = operation.sums
            stack = View(
                sums.view.offset, (operation.parts, *sums.view.shape), (operation.part_stride, *sums.view.strides)
            )
            self.array(sums)[...] = self.array(sums.seen_as(stack)).sum(axis=0)
            operation = replace(operation, parts=1)
        if isinstance(operation, CustomOperation):
            bind_emulating(None, 0, self.kernels, self.config._replace(workspace=1 << 20), operation, None)(self.frame)
        elif operation is not None:
            self.kernels.bind(operation, Queue.COMPUTE)(self.frame)


def _run_collective(ranks, operations):
    first = operations[0]
    assert all(replace(each, send=None, receive=None) == replace(first, send=None, receive=None) for each in operations)
    sent = [rank.array(each.send).copy() for rank, each in zip(ranks, operations) if each.send]
    whole = np.concatenate(sent) if first.kind in ("all_gather", "broadcast") else sum(sent[1:], sent[0])
    for place, (rank, each) in enumerate(zip(ranks, operations)):
        if each.receive:
            arriving = np.split(whole, len(ranks))[place] if first.kind == "reduce_scatter" else whole
            assert rank.array(each.receive).shape == arriving.shape
            rank.array(each.receive)[:] = arriving


def run_all(ranks, random):
    """Messages are matched without buffering, as NCCL matches them, so a deadlock shows."""
    eager = dict(zip(Queue, random.random(len(Queue)) ** 4 + 1e-6))
    progress = [set() for _ in ranks]
    while any(queue for rank in ranks for queue in rank.queues.values()):
        ready = [(rank, instruction) for rank in ranks for instruction in rank.ready()]
        transfers = {rank.rank: each for rank, each in ready if isinstance(each.operation, Collective | Exchange)}
        keys = random.exponential(size=len(ready)) / [eager[instruction.queue] for _, instruction in ready]
        for rank, instruction in (ready[index] for index in np.argsort(keys)):
            if _try(ranks, rank, instruction, transfers, progress):
                break
        else:
            raise AssertionError("the ranks' programs deadlock")


def _try(ranks, rank, instruction, transfers, progress):
    operation = instruction.operation
    if isinstance(operation, Collective):
        partners = [transfers.get(member) for member in operation.members]
        if not all(each and getattr(each.operation, "members", None) == operation.members for each in partners):
            return False
        members = [ranks[member] for member in operation.members]
        with np.errstate(all="ignore"):
            _run_collective(members, [each.operation for each in partners])
        for member, each in zip(members, partners):
            member.retire(each)
        return True
    if isinstance(operation, Exchange):
        mine = progress[rank.rank]
        for peer, ref in operation.receives:
            theirs = dict(getattr(getattr(transfers.get(peer), "operation", None), "sends", ()))
            if ("from", peer) not in mine and rank.rank in theirs and ("to", rank.rank) not in progress[peer]:
                assert ref.nbytes == theirs[rank.rank].nbytes
                rank.array(ref)[:] = ranks[peer].array(theirs[rank.rank])
                mine.add(("from", peer))
                progress[peer].add(("to", rank.rank))
                return True
        if len(mine) < len(operation.sends) + len(operation.receives):
            return False
        mine.clear()
    else:
        with np.errstate(all="ignore"):
            rank.run(operation)
    rank.retire(instruction)
    return True


def simulate(everyone, make_schedule, random, has_device, limit=None, build=build_problem):
    """Returns the problem, the schedule, and the ranks after they have run. The guard does not run."""
    calls, arguments = zip(*read_calls(everyone, random if has_device else None))
    problem = build(calls, has_device)
    target = Target(H100_NODES if has_device else CPU_CORES, np.zeros(len(calls), int), limit or NO_LIMIT)
    if problem.precision.is_emulated:
        problem = EmulatedProblem.of(problem, prepare(problem, target).usual.exactness)
    schedule = make_schedule(problem)
    ranks = [Rank(problem, schedule, rank, each, target) for rank, each in enumerate(arguments)]
    run_all(ranks, random)
    return problem, schedule, ranks
