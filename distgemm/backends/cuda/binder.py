"""One plan's local operations, resolved to launches on the GPU."""

from typing import Protocol

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.cublaslt import descriptors as cublaslt
from distgemm.backends.cuda.cublaslt.kernel import LibraryKernel
from distgemm.backends.cuda.entries.deep import DeepKernel
from distgemm.backends.cuda.entries.small import SmallKernel
from distgemm.backends.cuda.kernels.elementwise import bind_copy, bind_epilog
from distgemm.backends.cuda.staging import HostLink
from distgemm.backends.host import clearer
from distgemm.backends.protocols import KernelConfig, Launch
from distgemm.backends.rules import CublasRules, Packing, Rules, batch_strides
from distgemm.cluster.cublas_bugs import usable_capabilities
from distgemm.ir.operations import Copy, Local, Multiply, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import GemmAlgo
from distgemm.quantities import round_up

_TILE = 128


class ProductKernel(Protocol):
    name: str

    def applies(self, product: Multiply) -> bool:
        """Whether it takes the product as it lies, and is faster at it than the kernels after it in the list."""

    def k_parts(self, product: Multiply) -> int | None:
        """Into how many parts it wants k split. None leaves that to the kernels after it."""

    def bind(self, product: Multiply, overlaps_comm: bool) -> Launch: ...


class CudaKernels:
    """Also the plan's `Rules`: a product is accepted if a kernel in the list applies."""

    staging_cap = CublasRules.staging_cap
    transient_bytes = 0

    def __init__(self, card: Card, handle: cublaslt.Handle, link: HostLink, config: KernelConfig) -> None:
        self._card, self._link, self._config = card, link, config
        self.names: list[str] = []
        self.notes: list[str] = []
        self.buffer_bytes = 0
        self.rules: Rules = self
        if config.multiplied:
            capabilities = usable_capabilities(card.capabilities, handle.bugs, bool(config.residues))
            self._cublas = CublasRules(config.multiplied, capabilities, config.alignments)
            self._library = LibraryKernel(card, handle, self._cublas, config, self.notes)
            self._own: list[ProductKernel] = []
            # A numbered algorithm is one of cuBLASLt's.
            is_free = config.options.algo in (GemmAlgo.DEFAULT, GemmAlgo.DEFAULT_TENSOR_OP, GemmAlgo.AUTOTUNE)
            if is_free and not config.residues:
                self._own = [
                    SmallKernel(card, config.multiplied, config.alignments),
                    DeepKernel(card, config.multiplied),
                ]

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        packing = self._cublas.packing(a, b)
        for given, used in ((a, packing.a), (b, packing.b)):
            note = f"{given} is widened exactly to {used}: the card has no trusted kernel for it in this product"
            if given is not used and given.size < el.FLOAT32.size and note not in self.notes:
                self.notes.append(note)
        return packing

    def _kernel_for(self, product: Multiply) -> ProductKernel | None:
        return next((kernel for kernel in (*self._own, self._library) if kernel.applies(product)), None)

    def accepts(self, product: Multiply) -> bool:
        return self._kernel_for(product) is not None

    def kernel_name(self, product: Multiply) -> str:
        kernel = self._kernel_for(product)
        assert kernel is not None
        return kernel.name

    def keeps_batch(self, product: Multiply) -> bool:
        if self._own and self._own[0].applies(product):
            return True
        # Folding gains by filling tiles, and matrices that fill theirs already can only lose by it.
        *batch, m, n, _ = product.extents
        sides = [side for side, shared in ((m, product.b), (n, product.a)) if 0 in batch_strides(shared)]
        is_full = all(round_up(side, _TILE) <= 1.15 * side for side in sides)
        return len(batch) == 1 and bool(sides) and is_full and self._library.applies(product)

    def k_parts(self, product: Multiply) -> int:
        if not self._own:
            return 1
        wanted = next(filter(None, (kernel.k_parts(product) for kernel in (*self._own, self._library))), 1)
        # The parts stand in for a kernel's own workspace, so its cap holds for them.
        part_bytes = product.dest.view.size * self.packing(product.a.type, product.b.type).sums.size
        return max(1, min(wanted, self._config.workspace // part_bytes - 1))

    def bind(self, operation: Local, queue: Queue, overlaps_comm: bool = False) -> Launch:
        if isinstance(operation, Multiply):
            kernel = self._kernel_for(operation)
            assert kernel is not None
            self.names.append(kernel.name)
            launch = kernel.bind(operation, overlaps_comm)
            self.buffer_bytes = self._library.workspace_bytes
            return launch
        if isinstance(operation, Copy):
            if operation.source.on_host or operation.dest.on_host:
                return self._link.bind(operation, queue)
            return bind_copy(operation, queue, self._card)
        if operation.dest.on_host:
            return clearer(operation.dest)
        return bind_epilog(operation, self._config.precision, queue, self._card)
