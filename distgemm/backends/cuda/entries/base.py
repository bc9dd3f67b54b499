"""What a kernel tells the list about itself."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from distgemm.backends.protocols import Engine, KernelConfig, Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload
from distgemm.cluster.cards import CardSpec
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import Precision

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card
    from distgemm.backends.cuda.cublaslt.library import Library


class Setup(NamedTuple):
    """What the products of one plan have in common."""

    card: CardSpec
    precision: Precision
    config: KernelConfig
    library: "Library | None" = None  # cuBLASLt itself, which only a live engine has
    engine: Engine | None = None


class Entry(ABC):
    """A kernel in the list, for one plan. Only `bind` may import what needs a GPU."""

    name: str
    needs_strides = False  # it wins by strides, not extents, so the planner does not count on it
    halves_grams = False  # whether it multiplies only half of a `MultiplyGram`
    example: tuple[ElementType, tuple[int, int, int, int]] | None = None  # a type and (batch, m, n, k), for `check`
    spare_bytes = 2**62  # what the program leaves of the memory limit

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        """Whether the kernel is made for these types and extents, however the operands lie."""

    @abstractmethod
    def applies(self, product: Multiply) -> bool:
        """Whether it takes a product that it suits as it lies, epilog included."""

    @abstractmethod
    def seconds(self, work: Workload, machine: Machine) -> Figure:
        """Its modelled time on the device."""

    def slowdown(self, product: Multiply) -> float:
        """How many times its modelled time a product takes whose k is not split."""
        return 1

    def keeps_batch(self, product: Multiply) -> bool:
        """Whether it takes the batch as it is, rather than folded into m or n or with k split."""
        return False

    def k_parts(self, product: Multiply, most: int) -> int:
        """Into how many parts it wants k split, of at most `most`."""
        return 1

    def workspace_bytes(self, product: Multiply) -> int:
        """What the bound product needs of KERNEL_BUFFER."""
        return 0

    def borrowed_bytes(self, product: Multiply) -> int:
        """What it asks `Engine.borrow` for, of the spare bytes."""
        return 0

    @abstractmethod
    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch: ...
