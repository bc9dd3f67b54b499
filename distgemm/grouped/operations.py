"""The operations on tables of small blocks. Large blocks get the plain ones."""

from dataclasses import dataclass

from distgemm.grouped.tables import Blocks, Products
from distgemm.ir.operations import Accesses, CustomOperation


@dataclass(frozen=True, eq=False)
class MultiplyBlocks(CustomOperation):
    """dest = alpha · the sum of its products + beta · c, for each block. A block's products add in a fixed order."""

    products: Products
    scaled: bool  # whether alpha may differ from 1

    def accesses(self) -> Accesses:
        a, b, dest, _, c = self.products
        return [each.buffer for each in (a, b, c) if each], [dest.buffer]


@dataclass(frozen=True, eq=False)
class CopyBlocks(CustomOperation):
    """Between blocks of equal shapes and one type, none of them empty."""

    source: Blocks
    dest: Blocks

    def accesses(self) -> Accesses:
        return [self.source.buffer], [self.dest.buffer]
