"""One plan's products as calls of cuBLASLt."""

from nvmath.bindings.cublasLt import cuBLASLtError

from distgemm.backends.blas import BlasCall
from distgemm.backends.cuda.cublaslt import tuning
from distgemm.backends.cuda.cublaslt.descriptors import Candidate, Descriptors, Handle
from distgemm.backends.cuda.cublaslt.gelu_repair import bind_repair
from distgemm.backends.cuda.cublaslt.rules import CublasRules
from distgemm.backends.cuda.cublaslt.signature import Signature, operand_refs, signature
from distgemm.backends.cuda.kernels.elementwise import in_turn
from distgemm.backends.protocols import KERNEL_BUFFER, SMS_FOR_TRANSFERS, Frame, KernelConfig, Launch
from distgemm.cluster.cards import CardSpec
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem.options import GemmAlgo
from distgemm.problem.refs import Ref

# Some of cuBLAS's kernels map the batch to a grid dimension of 16 bits.
_LARGEST_BATCH = 65280
Calls = list[list[tuple[str, int]]]  # for each call, the operands' buffers and byte offsets


class Library:
    """cuBLASLt for one plan, whose products share descriptors and choices where their signatures are equal."""

    def __init__(self, card: CardSpec, handle: Handle, config: KernelConfig, notes: list[str]) -> None:
        self.card, self.handle, self.config, self._notes = card, handle, config, notes
        self._descriptors: dict[Signature, Descriptors | None] = {}
        self._chosen: dict[Descriptors, Candidate] = {}
        self.workspace_bytes = 0  # the most that a chosen candidate needs

    def describe(self, product: Multiply, call: BlasCall, rules: CublasRules) -> "LibraryProduct":
        return LibraryProduct(self, product, call, rules)

    def descriptors(self, key: Signature) -> Descriptors | None:
        if key in self._descriptors:
            return self._descriptors[key]
        try:
            found = Descriptors(self.handle, key)
        except cuBLASLtError:  # an attribute that this version of the library lacks
            found = None
        self._descriptors[key] = found
        return found

    def choose(self, descriptors: Descriptors) -> Candidate:
        """The candidate that the options ask for."""
        if descriptors not in self._chosen:
            algo = self.config.options.algo
            chosen = tuning.untimed_candidate(descriptors, algo, self.card.sm_count)
            if algo is GemmAlgo.AUTOTUNE:
                key = descriptors.signature.tuning_key(self.card, self.handle.version)
                chosen = tuning.tuned_candidate(descriptors, chosen, key, self.config.limit, self._notes)
            self._chosen[descriptors] = chosen
            self.workspace_bytes = max(self.workspace_bytes, chosen.workspace)
        return self._chosen[descriptors]


class LibraryProduct:
    """A product that the rules allow. cuBLASLt walks its longest batch axis, and the host walks any others."""

    def __init__(self, library: Library, product: Multiply, call: BlasCall, rules: CublasRules) -> None:
        self._library, self._product, self._call, self._rules = library, product, call, rules
        self._refs, batch = operand_refs(product, call), product.dest.view.shape[:-2]
        self._length = max(batch)
        self._axis = batch.index(self._length)
        self.avoided_split = 1  # the parts of k in the library's first choice, if that is not trusted
        self._by_count = self._describe(sm_target=0)
        self.has_kernels = bool(self._by_count)

    def _describe(self, sm_target: int) -> dict[int, Descriptors]:
        """The descriptors for each batch count that is called. Empty unless all have a candidate."""
        library, by_count = self._library, {}
        for count in (min(self._length, _LARGEST_BATCH), self._length % _LARGEST_BATCH):
            if count and count not in by_count:
                key = signature(self._product, self._call, self._rules, self._axis, count, library.config, sm_target)
                if (descriptors := library.descriptors(key)) is None:
                    return {}
                self.avoided_split = descriptors.avoided_split
                if descriptors.first is None:
                    return {}
                by_count[count] = descriptors
        return by_count

    def bind(self, device: int, overlaps_comm: bool) -> Launch:
        by_count, sms = self._by_count, self._library.card.sm_count
        if overlaps_comm:
            by_count = self._describe(max(sms - SMS_FOR_TRANSFERS, sms // 2)) or by_count
        launches = [self._launch(by_count[count], calls) for count, calls in self._calls().items()]
        if self._product.epilog.activation == "gelu":
            launches.append(bind_repair(self._product, self._call.swapped, device))
        return in_turn(launches)

    def _calls(self) -> dict[int, Calls]:
        """The calls for each batch count."""
        dest, axis = self._product.dest, self._axis
        refs: list[Ref] = [ref or dest for ref in (self._refs if any(self._refs[4:]) else self._refs[:4])]
        if dest.view.shape[:-2] == (1,):
            return {1: [[(ref.buffer, ref.byte_offset) for ref in refs]]}
        others = [other for other in range(len(dest.view.shape) - 2) if other != axis]
        calls: dict[int, Calls] = {}
        for offsets in zip(*(ref.view.permute(others).offsets() for ref in refs)):
            for first in range(0, self._length, _LARGEST_BATCH):
                places = [
                    (ref.buffer, (offset + first * ref.view.strides[axis]) * ref.type.size)
                    for ref, offset in zip(refs, offsets)
                ]
                calls.setdefault(min(_LARGEST_BATCH, self._length - first), []).append(places)
        return calls

    def _launch(self, descriptors: Descriptors, calls: Calls) -> Launch:
        product, candidate = self._product, self._library.choose(descriptors)
        run, queue, needs_workspace = descriptors.runner(candidate), Queue.COMPUTE, candidate.workspace > 0
        is_scaled, has_c, accumulates = product.epilog.scaled, product.epilog.c is not None, int(product.accumulate)

        places = [(*a, *b, *c, *d, vectors) for a, b, c, d, *vectors in calls]

        def launch(frame: Frame) -> None:
            at = frame.addresses
            stream, workspace = frame.streams[queue], at[KERNEL_BUFFER] if needs_workspace else 0
            wanted = frame.alpha if is_scaled else 1, frame.beta if has_c else accumulates
            if wanted != descriptors.scalars:
                descriptors.set_scalars(*wanted)
            for a, i, b, j, c, p, d, q, vectors in places:
                more = [at[buffer] + offset for buffer, offset in vectors] if vectors else ()
                run(stream, workspace, at[a] + i, at[b] + j, at[c] + p, at[d] + q, more)

        return launch
