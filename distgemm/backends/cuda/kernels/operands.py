"""The host's side of operands.cuh, and of the sources on the float64 tensor cores. Nothing here needs a GPU."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from distgemm.backends.blas import transposed_product
from distgemm.backends.cuda.jit.sources import KERNELS, specialised
from distgemm.backends.protocols import Frame
from distgemm.cluster.cards import CardSpec
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref

OPERANDS = struct.Struct("4q4d2i")
LARGEST_SPAN = 2**30  # of a matrix whose strides are 32-bit, with room for the indices beyond its edges


class Types(NamedTuple):
    input: ElementType
    dest: ElementType
    finish: ElementType


class Operands(NamedTuple):
    """Of dest = alpha · a · b + beta · c."""

    a: Ref
    b: Ref
    c: Ref | None
    dest: Ref
    is_scaled: bool = False
    accumulates: bool = False  # beta is 1

    @staticmethod
    def of(product: Multiply, is_transposed: bool) -> "Operands":
        product = transposed_product(product) if is_transposed else product
        c = product.dest if product.accumulate else product.epilog.c
        return Operands(product.a, product.b, c, product.dest, product.epilog.scaled, product.accumulate)

    def setter(self, words: Any) -> Callable[[Frame], None]:
        """What writes a call's addresses and scalars to the start of a kernel's parameter."""
        refs, (is_scaled, accumulates) = (self.a, self.b, self.c or self.dest, self.dest), self[-2:]
        (a, i), (b, j), (c, p), (d, q) = [(ref.buffer, ref.byte_offset) for ref in refs]
        flags = sum([ref.conjugated << place for place, ref in enumerate(refs)]), self.c is not None

        def fill(frame: Frame) -> None:
            at, alpha, beta = frame.addresses, frame.alpha if is_scaled else 1, 1 if accumulates else frame.beta
            scalars = alpha.real, alpha.imag, beta.real, beta.imag
            OPERANDS.pack_into(words, 0, at[a] + i, at[b] + j, at[c] + p, at[d] + q, *scalars, *flags)

        return fill


def has_fragments(card: CardSpec) -> bool:
    """Whether the card's tensor cores multiply float64 about as fast as its other units do float32."""
    return card.version >= (8, 0) and 2.5 * card.peaks.float64 >= card.peaks.float32


def fragments_text(files: Sequence[str], types: Types, constants: Mapping[str, int]) -> str:
    """The text of a kernel that builds on fragments.cuh."""
    names = dict.fromkeys(("Input", "TypeA", "TypeB"), types.input) | {"Dest": types.dest, "Finish": types.finish}
    names["Wide"] = el.COMPLEX128 if types.input.is_complex else el.FLOAT64
    headers = [KERNELS + name for name in ("products.cuh", "operands.cuh", "fragments.cuh")]
    return specialised([*headers, *files], names, constants)
