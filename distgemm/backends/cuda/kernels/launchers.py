"""The launches of the small and deep kernels."""

from math import prod

import numpy as np

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.driver import KernelCall, compiled
from distgemm.backends.cuda.kernels import deep as deep_design
from distgemm.backends.cuda.kernels import small as small_design
from distgemm.backends.protocols import Frame, Launch
from distgemm.backends.rules import Alignments
from distgemm.ir.operations import Multiply, Queue, Ref
from distgemm.quantities import ceil_div


def _launcher(call: KernelCall, refs: list[Ref]) -> Launch:
    """The kernel's parameter begins with the refs' addresses."""
    places, words = [(ref.buffer, ref.byte_offset) for ref in refs], call.words

    def launch(frame: Frame) -> None:
        words[: len(places)] = [frame.addresses[buffer] + offset for buffer, offset in places]
        call.launch(frame.streams[Queue.COMPUTE])

    return launch


def bind_small(product: Multiply, card: Card, alignments: Alignments) -> Launch:
    source, group = small_design.design(small_design.shape_of(product, alignments))
    batch, words = product.extents[0], np.zeros(9, np.int64)
    words[4], scalars = batch, words[5:].view(np.complex128)
    call = KernelCall(compiled(source, card.device), words, ceil_div(batch, group), source)
    run = _launcher(call, [product.a, product.b, product.epilog.c or product.dest, product.dest])

    def launch(frame: Frame) -> None:
        scalars[:] = frame.alpha, 1 if product.accumulate else frame.beta
        run(frame)

    return launch


def bind_deep(product: Multiply, card: Card) -> Launch:
    source, refs = deep_design.design(product), [product.a, product.b, product.dest]
    batch = (*product.extents[:-3], 1)[:2]
    strides = [stride for ref in refs for stride in (*ref.view.strides[:-2], 0)[:2]]
    words = np.array([0, 0, 0, product.extents[-1], batch[1], *strides], np.int64)
    return _launcher(KernelCall(compiled(source, card.device), words, prod(batch), source), refs)
