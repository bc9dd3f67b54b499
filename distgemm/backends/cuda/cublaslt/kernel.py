"""cuBLASLt as an entry in the engine's list of kernels."""

from collections.abc import Iterator
from math import prod

from nvmath.bindings.cublasLt import cuBLASLtError

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.cublaslt import descriptors as cublaslt
from distgemm.backends.cuda.cublaslt import tuning
from distgemm.backends.cuda.cublaslt.descriptors import Candidate, Descriptors, Signature
from distgemm.backends.cuda.kernels.elementwise import in_turn
from distgemm.backends.protocols import KERNEL_BUFFER, Frame, KernelConfig, Launch
from distgemm.backends.rules import CublasRules
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem.options import GemmAlgo
from distgemm.quantities import ceil_div

# Some of cuBLAS's kernels map the batch to a grid dimension of 16 bits.
_LARGEST_BATCH = 65280
# A persistent kernel that counts on every SM would wait for those that a collective holds.
SMS_FOR_TRANSFERS = 4
_TILE = 128
Calls = list[list[tuple[str, int]]]  # for each call, the operands' buffers and byte offsets


class LibraryKernel:
    name = "cublaslt"

    def __init__(
        self, card: Card, handle: cublaslt.Handle, rules: CublasRules, config: KernelConfig, notes: list[str]
    ) -> None:
        self._card, self._handle, self._rules, self._config, self._notes = card, handle, rules, config, notes
        self._descriptors: dict[Signature, Descriptors | None] = {}
        self._chosen: dict[Signature, Candidate] = {}
        self.workspace_bytes = 0

    def applies(self, product: Multiply) -> bool:
        return self._rules.accepts(product) and all(each and each.candidates for each, _ in self._batches(product))

    def k_parts(self, product: Multiply) -> int | None:
        """Where cuBLASLt would split k with an algorithm that is not trusted, distgemm splits it instead."""
        *batch, m, n, _ = product.extents
        is_starved = 2 * ceil_div(m, _TILE) * ceil_div(n, _TILE) <= self._card.sm_count
        if prod(batch) > 1 or not is_starved or not self._rules.accepts(product):
            return None
        descriptors, _ = next(self._batches(product))
        return descriptors.avoided_split if descriptors else None

    def bind(self, product: Multiply, overlaps_comm: bool) -> Launch:
        sms = self._card.sm_count
        batches = list(self._batches(product, max(sms - SMS_FOR_TRANSFERS, sms // 2) * overlaps_comm))
        if not all(each and each.candidates for each, _ in batches):
            batches = list(self._batches(product))
        return in_turn([self._bind_calls(product, *each) for each in batches])

    def _batches(self, product: Multiply, sm_target: int = 0) -> Iterator[tuple[Descriptors | None, Calls]]:
        """cuBLASLt walks the longest batch axis, and the host walks any others."""
        call = self._rules.call(product)
        assert call is not None
        batch = product.extents[:-3]
        axis = batch.index(max(batch))
        others = [other for other in range(len(batch)) if other != axis]
        refs = cublaslt.operand_refs(product, call)
        present = [ref or product.dest for ref in refs][: None if any(refs[4:]) else 4]
        calls: dict[int, Calls] = {}
        for offsets in zip(*(ref.view.permute(others).offsets() for ref in present)):
            for first in range(0, batch[axis], _LARGEST_BATCH):
                starts = (offset + first * ref.view.strides[axis] for ref, offset in zip(present, offsets))
                places = [(ref.buffer, start * ref.type.size) for ref, start in zip(present, starts)]
                calls.setdefault(min(_LARGEST_BATCH, batch[axis] - first), []).append(places)
        for count, each in calls.items():
            key = cublaslt.signature(product, call, self._rules, axis, count, self._config, sm_target)
            if key not in self._descriptors:
                try:
                    self._descriptors[key] = Descriptors(self._handle, key)
                except cuBLASLtError:  # an attribute that this version of the library lacks
                    self._descriptors[key] = None
            yield self._descriptors[key], each

    def _choose(self, descriptors: Descriptors) -> Candidate:
        algo, key = GemmAlgo(self._config.options.algo), descriptors.signature
        if key not in self._chosen:
            chosen = tuning.untimed_candidate(descriptors, algo, self._card.sm_count)
            if algo is GemmAlgo.AUTOTUNE:
                scope = f"{self._card.name}, {self._card.sm_count} SMs, cuBLASLt {self._handle.version}:"
                chosen = tuning.tuned_candidate(descriptors, chosen, scope, self._config.limit, self._notes)
            self._chosen[key] = chosen
        return self._chosen[key]

    def _bind_calls(self, product: Multiply, descriptors: Descriptors | None, calls: Calls) -> Launch:
        assert descriptors is not None
        candidate = self._choose(descriptors)
        run, scalars, queue = descriptors.runner(candidate), descriptors.scalars, Queue.COMPUTE
        is_scaled, has_c, accumulates = product.epilog.scaled, product.epilog.c is not None, int(product.accumulate)
        self.workspace_bytes = max(self.workspace_bytes, candidate.workspace)
        needs_workspace = candidate.workspace > 0

        def launch(frame: Frame) -> None:
            at = frame.addresses
            stream, workspace = frame.streams[queue], at[KERNEL_BUFFER] if needs_workspace else 0
            wanted = frame.alpha if is_scaled else 1, frame.beta if has_c else accumulates
            if wanted != descriptors.scalars_set:
                scalars[:] = descriptors.scalars_set = wanted
            for (a, i), (b, j), (c, p), (d, q), *vectors in calls:
                more = [at[buffer] + offset for buffer, offset in vectors] if vectors else vectors
                run(stream, workspace, at[a] + i, at[b] + j, at[c] + p, at[d] + q, *more)

        return launch
