"""Where a program will run."""

from dataclasses import dataclass

from distgemm.cluster.machine import Machine
from distgemm.layout.distribution import Counts


@dataclass(frozen=True)
class Target:
    """Plain data about the cards, the links and the memory."""

    machine: Machine
    nodes: Counts  # each rank's node
    memory_limit: int  # for the program's buffers
    kept_bytes: int = 0  # that the call holds beside its program, and that were taken off the caller's limit
    kept_margin: int = 0  # what the programs that fill those bytes need of the limit
    kept_seconds: float = 0  # that they take to fetch operands
