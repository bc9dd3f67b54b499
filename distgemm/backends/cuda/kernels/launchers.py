"""distgemm's own kernels, as entries in the engine's list."""

from math import prod

import numpy as np

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.driver import KernelCall, compiled
from distgemm.backends.cuda.kernels import deep as deep_design
from distgemm.backends.cuda.kernels import small as small_design
from distgemm.backends.protocols import Frame, Launch
from distgemm.backends.rules import Alignments
from distgemm.ir.operations import Multiply, Queue, Ref
from distgemm.problem.precision import Precision
from distgemm.quantities import ceil_div


def _launcher(call: KernelCall, refs: list[Ref]) -> Launch:
    """The kernel's parameter begins with the refs' addresses."""
    places, words = [(ref.buffer, ref.byte_offset) for ref in refs], call.words

    def launch(frame: Frame) -> None:
        words[: len(places)] = [frame.addresses[buffer] + offset for buffer, offset in places]
        call.launch(frame.streams[Queue.COMPUTE])

    return launch


class SmallKernel:
    name = "small"

    def __init__(self, card: Card, precision: Precision, alignments: Alignments) -> None:
        self._card, self._precision, self._alignments = card, precision, alignments

    def applies(self, product: Multiply) -> bool:
        return small_design.can_run(product, self._precision) and small_design.is_fastest(product)

    def k_parts(self, product: Multiply) -> int | None:
        return 1 if self.applies(product) else None

    def bind(self, product: Multiply, overlaps_comm: bool) -> Launch:
        source, group = small_design.design(small_design.shape_of(product, self._alignments))
        batch, words = product.extents[0], np.zeros(9, np.int64)
        words[4], scalars = batch, words[5:].view(np.complex128)
        call = KernelCall(compiled(source, self._card.device), words, ceil_div(batch, group), source)
        run = _launcher(call, [product.a, product.b, product.epilog.c or product.dest, product.dest])

        def launch(frame: Frame) -> None:
            scalars[:] = frame.alpha, 1 if product.accumulate else frame.beta
            run(frame)

        return launch


class DeepKernel:
    name = "deep"

    def __init__(self, card: Card, precision: Precision) -> None:
        self._card, self._precision = card, precision

    def applies(self, product: Multiply) -> bool:
        return deep_design.can_run(product, self._precision, self._card.version) and deep_design.is_fastest(product)

    def k_parts(self, product: Multiply) -> int | None:
        """The fewest parts that fill the last wave of blocks nearly as well as any."""
        if not (deep_design.suits(product, self._precision, self._card.version) and deep_design.is_fastest(product)):
            return None
        batch, k, wave = (
            prod(product.extents[:-3]),
            product.extents[-1],
            self._card.sm_count * deep_design.blocks_per_sm(deep_design.design(product).threads),
        )
        most = max(1, min(k // deep_design.SHORTEST_K, 4 * wave // batch)) if len(product.extents) == 4 else 1
        return min(range(1, most + 1), key=lambda parts: ceil_div(batch * parts, wave) * (k / parts + 128))

    def bind(self, product: Multiply, overlaps_comm: bool) -> Launch:
        source, refs = deep_design.design(product), [product.a, product.b, product.dest]
        batch = (*product.extents[:-3], 1)[:2]
        strides = [stride for ref in refs for stride in (*ref.view.strides[:-2], 0)[:2]]
        words = np.array([0, 0, 0, product.extents[-1], batch[1], *strides], np.int64)
        return _launcher(KernelCall(compiled(source, self._card.device), words, prod(batch), source), refs)
