"""A `distgemm_grouped_desc` and its pointers as the arguments of `gemm`."""

from typing import Any

import numpy as np

from distgemm.backends.host import array_at
from distgemm.capi import structs
from distgemm.capi.products import Pointers
from distgemm.capi.structs import choice, not_null
from distgemm.grouped.descriptor import INTEGER_FIELDS, GroupedDesc
from distgemm.layout.layouts import whole_number
from distgemm.problem.options import MatmulOptions
from distgemm.runtime.adapters.pointers import Pointer, pointer_to


class GroupedProduct:
    """The descriptor as `gemm`'s `desc` and keywords. It copies the descriptor's arrays."""

    def __init__(self, address: int) -> None:
        raw = structs.struct_at(structs.GroupedDesc, address)
        count, columns = whole_number(raw.count, "count"), {}
        for name in INTEGER_FIELDS:
            if getattr(raw, name) or name in ("m", "n", "k"):
                start = not_null(getattr(raw, name), name) if count else 0
                columns[name] = array_at(start, (count,), np.dtype(np.int64), (8,))
        self.desc = GroupedDesc(
            **columns,
            alpha=raw.alpha.value,
            beta=raw.beta.value,
            trans_a=choice(raw.trans_a, structs.OPS, "trans_a"),
            trans_b=choice(raw.trans_b, structs.OPS, "trans_b"),
            order=choice(raw.order, structs.ORDERS, "order"),
        )
        compute_type = choice(raw.compute_type, structs.COMPUTE_TYPES, "compute_type") if raw.compute_type else None
        self.keywords: dict[str, Any] = {"options": MatmulOptions(compute_type=compute_type, blocking=raw.blocking)}
        self.vectors: dict[str, Any] = {}
        self._dtype = choice(raw.dtype, structs.TYPES, "dtype")
        # A buffer without an end would seem to overlap every other.
        self._lengths = [int(ends.max(initial=0)) for ends in self.desc._tables.ends.values()]

    def operands(self, pointers: Pointers) -> tuple[Pointer, Pointer, Pointer, Pointer | None]:
        """`gemm`'s a, b, c and d."""
        sides = zip(pointers[::2], pointers[1::2], (*self._lengths, self._lengths[-1]))
        a, b, c, d = (pointer_to(address, device, self._dtype, length) for address, device, length in sides)
        return a, b, c, d if d.address else None
