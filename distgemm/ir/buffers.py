"""The workspace buffers that a program names."""

from enum import StrEnum, auto
from typing import NamedTuple


class Use(StrEnum):
    """What a buffer is for."""

    SNAPSHOT = auto()  # an input that the output would overwrite
    UPLOAD = auto()  # a host operand's chunk on the device
    ADDENDS = auto()  # a Partial operand's chunk, in the type in which it is summed
    REDUCE = auto()  # what a reducing collective sends, where that has to be packed
    SEND = auto()
    RECEIVE = auto()
    GATHER = auto()  # what an all-gather or a broadcast fills, where that has to be unpacked
    TILE = auto()  # an operand's chunk as a product reads it
    SCALED = auto()  # that chunk times its block scales
    SUMS = auto()
    ROUTED_SUMS = auto()  # whole sums that were sent to the rank which holds C and D
    ROUNDED = auto()  # values rounded to a narrower type
    FINISHED = auto()  # a chunk of D after the epilog, before it moves
    UNMASKED = auto()  # a chunk of D of which only a triangle goes on to the result
    DOWNLOAD = auto()  # a chunk of the result that is then copied there, as that of a host result is
    PACKED = auto()  # the legalizer's tiles
    KERNEL = auto()  # what kernels use for themselves
    TABLE = auto()  # statistics of an operand's rows


class BufferId(NamedTuple):
    use: Use
    operand: str = ""  # whose elements it holds, unless all share it
    slot: int = 0  # overlapping steps take turns
    plane: int = 0

    @property
    def name(self) -> str:
        """What refs call it. Names only tell buffers apart."""
        return f"{self.operand}.{self.use}{self.slot}.{self.plane}" if self.operand else self.use.value


PACKED, KERNEL = BufferId(Use.PACKED), BufferId(Use.KERNEL)


class Buffer(NamedTuple):
    id: BufferId
    nbytes: int
    on_host: bool  # in host memory while the engine computes elsewhere
