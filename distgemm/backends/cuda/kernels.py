"""One plan's local operations, resolved to launches on the GPU."""

from collections.abc import Iterator

from nvmath.bindings.cublasLt import cuBLASLtError

from distgemm.backends.cuda import cublaslt, tuning
from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.cublaslt import Candidate, Descriptors, Signature
from distgemm.backends.cuda.elementwise import bind_copy, bind_finish, in_turn
from distgemm.backends.cuda.staging import HostLink
from distgemm.backends.host import array_maker
from distgemm.model import elements as el
from distgemm.model.elements import ElementType
from distgemm.model.operations import Copy, Finish, Multiply, Queue, Ref
from distgemm.model.options import GemmAlgo
from distgemm.model.rules import CublasRules, Packing, Rules
from distgemm.runtime.protocols import KERNEL_BUFFER, Brief, Frame, Launch

# Some of cuBLAS's kernels map the batch to a grid dimension of 16 bits.
_LARGEST_BATCH = 65280
# A persistent kernel that counts on every SM would wait for those that a collective holds.
SMS_FOR_TRANSFERS = 8


class CudaKernels:
    def __init__(self, card: Card, handle: cublaslt.Handle, link: HostLink, brief: Brief) -> None:
        self._card, self._handle, self._link, self._brief = card, handle, link, brief
        self._descriptors: dict[Signature, Descriptors | None] = {}
        self._chosen: dict[Signature, Candidate] = {}
        self.names: list[str] = []
        self.notes: list[str] = []
        self.buffer_bytes = self.transient_bytes = 0
        self.rules: Rules = self
        self.staging_cap = CublasRules.staging_cap
        if brief.precision:
            self._cublas = CublasRules(brief.precision, card.capabilities, brief.alignments)

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        packing = self._cublas.packing(a, b)
        for given, used in ((a, packing.a), (b, packing.b)):
            note = f"{given} is widened exactly to {used}: the card has no kernel for it in this product"
            if given is not used and given.size < el.FLOAT32.size and note not in self.notes:
                self.notes.append(note)
        return packing

    def accepts(self, product: Multiply) -> bool:
        return self._cublas.accepts(product) and all(each and each.candidates for each, _ in self._batches(product))

    def bind(self, operation: Copy | Finish | Multiply, queue: Queue, is_crowded: bool = False) -> Launch:
        if isinstance(operation, Multiply):
            self.names = ["cublaslt"]
            sms = self._card.sm_count
            sm_target = max(sms - SMS_FOR_TRANSFERS, sms // 2) * is_crowded
            return in_turn([self._bind_batches(operation, *each) for each in self._batches(operation, sm_target)])
        if isinstance(operation, Copy):
            if operation.source.on_host or operation.target.on_host:
                return self._link.bind(operation, queue)
            return bind_copy(operation, queue, self._card)
        if operation.target.on_host:
            return _clear_on_host(operation.target)
        return bind_finish(operation, self._brief.precision, queue, self._card)

    def _batches(
        self, product: Multiply, sm_target: int = 0
    ) -> Iterator[tuple[Descriptors | None, list[list[tuple[str, int]]]]]:
        """Descriptors, each with the buffers and byte offsets of the calls that use it.

        cuBLASLt walks the longest batch axis, and the host walks any others.
        """
        call = self._cublas.call(product)
        assert call is not None
        batch = product.extents[:-3]
        axis = batch.index(max(batch))
        others = [other for other in range(len(batch)) if other != axis]
        refs = cublaslt.operand_refs(product, call)
        present = [ref or product.target for ref in refs]
        calls: dict[int, list[list[tuple[str, int]]]] = {}
        for offsets in zip(*(ref.view.permute(others).offsets() for ref in present)):
            for first in range(0, batch[axis], _LARGEST_BATCH):
                places = [
                    (ref.buffer, (offset + first * ref.view.strides[axis]) * ref.type.size)
                    for ref, offset in zip(present, offsets)
                ]
                calls.setdefault(min(_LARGEST_BATCH, batch[axis] - first), []).append(
                    places if any(refs[4:]) else places[:4]
                )
        for count, all_places in calls.items():
            key = cublaslt.signature(product, call, self._cublas, axis, count, self._brief, sm_target)
            if key not in self._descriptors:
                try:
                    self._descriptors[key] = Descriptors(self._handle, key)
                except cuBLASLtError:  # an attribute that this version of the library lacks
                    self._descriptors[key] = None
            yield self._descriptors[key], all_places

    def _choose(self, descriptors: Descriptors) -> Candidate:
        algo, key = GemmAlgo(self._brief.options.algo), descriptors.signature
        if key not in self._chosen and algo is GemmAlgo.AUTOTUNE:
            scope = f"{self._card.name}, {self._card.sm_count} SMs, cuBLASLt {self._handle.version}:"
            self._chosen[key] = tuning.tuned_candidate(descriptors, scope, self._brief.limit, self.notes)
        elif key not in self._chosen:
            self._chosen[key] = tuning.numbered_candidate(descriptors.candidates, algo)
        return self._chosen[key]

    def _bind_batches(
        self, product: Multiply, descriptors: Descriptors | None, calls: list[list[tuple[str, int]]]
    ) -> Launch:
        assert descriptors is not None
        candidate = self._choose(descriptors)
        self.buffer_bytes = max(self.buffer_bytes, candidate.workspace)
        run, scalars, algo, workspace = (
            descriptors.run,
            descriptors.scalars,
            candidate.algo.ctypes.data,
            candidate.workspace,
        )
        is_scaled, has_c, accumulates = (product.epilogue.scaled, product.epilogue.c is not None, product.accumulate)

        def launch(frame: Frame) -> None:
            addresses, stream = frame.addresses, frame.streams[Queue.COMPUTE]
            scalars[0] = frame.alpha if is_scaled else 1
            scalars[1] = frame.beta if has_c else accumulates
            for places in calls:
                pointers = [addresses[buffer] + offset for buffer, offset in places]
                run(algo, addresses[KERNEL_BUFFER] if workspace else 0, workspace, pointers, stream)

        return launch


def _clear_on_host(target: Ref) -> Launch:
    make = array_maker(target.view, target.type)
    return lambda frame: make(frame.addresses[target.buffer]).fill(0)
