"""The launches of the small and deep kernels.

Each has a generic form, compiled once for a type, and an exact form, compiled for one shape. They give the same bits
and read the same arguments, so either can stand for the other.
"""

import struct
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import Any

from cupy.cuda import driver, runtime

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.driver import Kernel, KernelCall, Module, compiled
from distgemm.backends.cuda.jit.background import Compilation
from distgemm.backends.cuda.jit.sources import Design
from distgemm.backends.cuda.kernels import deep, small, small_generic
from distgemm.backends.cuda.kernels.operands import OPERANDS, Operands
from distgemm.backends.protocols import Frame, Launch
from distgemm.backends.rules import Alignments
from distgemm.ir.operations import Multiply, Queue
from distgemm.quantities import ceil_div

# Rough rates of the generic kernels, which only decide when a shape is compiled.
_SMALL_BYTES_PER_SECOND = 2e12
_DEEP_TERMS_PER_SECOND = 3e12
# Loading a kernel waits for the device. On a stream that is never idle, it is put off for this much work.
_LOAD_WHEN_BUSY_SECONDS = 1.0
_COMPUTE = Queue.COMPUTE
_set_deep_operands = struct.Struct("3q").pack_into


class _ExactKernel:
    """One shape's kernel on one device, shared by all products of that shape."""

    def __init__(self, design: Callable[[], Design], architecture: int) -> None:
        self._compilation = Compilation(design, architecture)
        self._loaded: tuple[Design, Kernel] | None = None

    def if_ready(self, seconds: float, stream: int) -> tuple[Design, Kernel] | None:
        """The design and its loaded kernel, or None if the generic kernel has to run for `seconds` more."""
        if self._loaded is None:
            self._compilation.note_use(seconds)
            if (result := self._compilation.result) and self._may_load(stream):
                (design, binary), self._compilation.result = result, None
                with suppress(driver.CUDADriverError):  # such as a full GPU, where the generic kernel still runs
                    self._loaded = design, Kernel(Module(binary), design.source.name, design.source.shared_bytes)
        return self._loaded

    def _may_load(self, stream: int) -> bool:
        if runtime.streamIsCapturing(stream):
            return False
        return self._compilation.seconds >= _LOAD_WHEN_BUSY_SECONDS or not runtime.streamQuery(stream)


@lru_cache(maxsize=256)
def _exact_kernel(design: Callable[[Any], Design], product: Any, device: int, version: tuple[int, int]) -> _ExactKernel:
    return _ExactKernel(partial(design, product), 10 * version[0] + version[1])


class _UpgradingCall:
    """A call of the generic kernel, until the exact one is ready. Both stay loaded, since a graph may hold either."""

    def __init__(self, generic: KernelCall, exact: _ExactKernel, batch: int, seconds: float) -> None:
        self._generic = self._current = generic
        self._exact, self._batch, self._seconds = exact, batch, seconds

    def launch(self, stream: int) -> None:
        if self._current is self._generic and (ready := self._exact.if_ready(self._seconds, stream)):
            (source, group), kernel = ready
            self._current = KernelCall(kernel, self._generic.words, ceil_div(self._batch, group), source)
        self._current.launch(stream)


def _planned_call(design: Design, words: "array[int]", batch: int, card: Card) -> KernelCall:
    return KernelCall(compiled(design.source, card.device), words, ceil_div(batch, design.group), design.source)


def bind_small(product: Multiply, card: Card, alignments: Alignments, is_planned: bool) -> Launch:
    described, batch = small.describe(product, alignments), product.dest.view.shape[0]
    words = array("q", [0] * (OPERANDS.size // 8) + [batch])
    call: KernelCall | _UpgradingCall
    if is_planned:
        call = _planned_call(small.design(described), words, batch, card)
    else:
        source, group, shared_bytes, more_words = small_generic.design(described, batch)
        words.fromlist(more_words)
        generic = KernelCall(compiled(source, card.device), words, ceil_div(batch, group), source, shared_bytes)
        seconds = (product.a.nbytes + product.b.nbytes + product.dest.nbytes) / _SMALL_BYTES_PER_SECOND
        exact = _exact_kernel(small.design, described, card.device, card.version)
        call = _UpgradingCall(generic, exact, batch, seconds)

    fill = Operands.of(product, is_transposed=False).setter(words)

    def launch(frame: Frame) -> None:
        fill(frame)
        call.launch(frame.streams[_COMPUTE])

    return launch


def bind_deep(product: Multiply, card: Card, is_planned: bool) -> Launch:
    described, batch = deep.describe(product), prod(product.extents[:-3])
    words = array("q", deep.arguments(product, described))
    call: KernelCall | _UpgradingCall
    if is_planned:
        call = _planned_call(deep.design(described), words, batch, card)
    else:
        source = deep.generic_source(described.type)
        generic = KernelCall(compiled(source, card.device), words, batch, source)
        exact = _exact_kernel(deep.design, described, card.device, card.version)
        call = _UpgradingCall(generic, exact, batch, prod(product.extents) / _DEEP_TERMS_PER_SECOND)

    (a, i), (b, j), (d, q) = [(ref.buffer, ref.byte_offset) for ref in (product.a, product.b, product.dest)]

    def launch(frame: Frame) -> None:
        at = frame.addresses
        _set_deep_operands(words, 0, at[a] + i, at[b] + j, at[d] + q)
        call.launch(frame.streams[_COMPUTE])

    return launch
