"""The entry of the warpgroup kernel, for int8 products so large that cuBLASLt's tiles miss the L2 cache."""

from typing import TYPE_CHECKING

import numpy as np

from distgemm.backends.blas import transposed_product
from distgemm.backends.cuda.entries.base import Entry
from distgemm.backends.cuda.kernels import wgmma
from distgemm.backends.protocols import SMS_FOR_TRANSFERS, Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import PLAIN

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

SHORTEST_SIDE = 8192


class WgmmaEntry(Entry):
    """It walks the tiles in bands, whose operands stay in the cache."""

    name = "wgmma"
    example = el.INT8, (1, SHORTEST_SIDE, SHORTEST_SIDE, SHORTEST_SIDE)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        if not (a is b is el.INT8 and self.setup.precision.sums is el.INT32 and self.setup.card.is_hopper):
            return False
        return (batch == 1) & (m >= SHORTEST_SIDE) & (n >= SHORTEST_SIDE) & (k >= SHORTEST_SIDE)

    def applies(self, product: Multiply) -> bool:
        is_plain = product.epilog == PLAIN and not product.accumulate and product.dest.type is el.INT32
        return is_plain and len(product.extents) == 4 and wgmma.takes(_one_run(product), self.setup.config.alignments)

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        return 2.0 * work.m * work.n * work.k / machine.gemm_rates["int8"]

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        return wgmma.bind(
            _one_run(product), card.device, card.sm_count - SMS_FOR_TRANSFERS * overlaps_comm, Queue.COMPUTE
        )


def _one_run(product: Multiply) -> wgmma.MultiplyRuns:
    if product.dest.view.strides[-1] != 1:
        product = transposed_product(product)
    a, dest = (ref.seen_as(ref.view.permute((1, 2))) for ref in (product.a, product.dest))
    return wgmma.MultiplyRuns(a, product.b, dest, np.array(a.view.shape[:1]), np.zeros(1, np.int64))
