"""The pass after cuBLASLt's fused GELU, which mends its results at the ends of the range."""

from functools import cache

import numpy as np

from distgemm.backends.cuda.jit.sources import Source, specialised
from distgemm.backends.protocols import Frame, Launch
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div

_THREADS, _LANES, _TURNS, _OPERANDS = 256, 8, 4, 7  # as in the kernel


@cache
def repair_source(a: ElementType, b: ElementType, dest: ElementType) -> Source:
    text = specialised(["backends/cuda/cublaslt/gelu_repair.cu"], {"A": a, "B": b, "Dest": dest}, {})
    return Source(text, "gelu_repair", _THREADS)


def bind_repair(product: Multiply, is_row_major: bool, device: int) -> Launch:
    """The launch for a product with one batch axis, whose result has lines of whole, aligned vectors."""
    from distgemm.backends.cuda.driver import KernelCall, compiled

    epilog, (batch, m, n, k) = product.epilog, product.extents
    refs = product.dest, product.a, product.b, epilog.c, epilog.bias, epilog.a_scale, epilog.b_scale
    strides = np.zeros((_OPERANDS, 4), np.int64)  # along the batch, m, n and k
    for row, ref, axes in zip(strides, refs, ([0, 1, 2], [0, 1, 3], [0, 3, 2], *[[0, 1, 2]] * 4)):
        row[axes] = ref.view.strides if ref else 0
    lines, length, order = (m, n, [0, 1, 2, 3]) if is_row_major else (n, m, [0, 2, 1, 3])
    extents = length // _LANES, lines, batch, k
    words = np.array([*[0] * (_OPERANDS + 2), *extents, *strides[:, order].flat], np.int64)
    scalars = words[_OPERANDS : _OPERANDS + 2].view(np.float64)
    source = repair_source(product.a.type, product.b.type, product.dest.type)
    call = KernelCall(compiled(source, device), words, ceil_div(batch * m * n // _LANES, _THREADS * _TURNS), source)

    def launch(frame: Frame) -> None:
        words[:_OPERANDS] = [frame.addresses[ref.buffer] + ref.byte_offset if ref else 0 for ref in refs]
        scalars[:] = frame.alpha.real if epilog.scaled else 1, frame.beta.real
        call.launch(frame.streams[Queue.COMPUTE])

    return launch
