"""The check that ranks hold the same data in a `Replicated` input."""

import hashlib
from collections import Counter
from math import prod

from distgemm.errors import ArgumentError
from distgemm.model.operands import Operand, name_ranks
from distgemm.model.view import View
from distgemm.runtime.protocols import Engine, Frame
from distgemm.runtime.team import Team

SAMPLE_ELEMENTS = 4096


def sample_of(view: View) -> View:
    """An even lattice over the whole view, which depends on its shape alone."""
    counts = list(view.shape)
    while prod(counts) > SAMPLE_ELEMENTS:
        longest = counts.index(max(counts))
        counts[longest] = -(-counts[longest] // 2)
    steps = [(extent - 1) // max(count - 1, 1) for extent, count in zip(view.shape, counts)]
    return View(view.offset, tuple(counts), tuple(step * stride for step, stride in zip(steps, view.strides)))


def check_replicas(replicas: list[Operand], frame: Frame, engine: Engine, team: Team) -> None:
    def fingerprints() -> list[bytes]:
        refs = [operand.refs[team.rank] for operand in replicas]
        samples = [engine.read(ref.seen_as(sample_of(ref.view)), frame) if ref else b"" for ref in refs]
        return [hashlib.blake2b(sample, digest_size=16).digest() for sample in samples]

    for operand, prints in zip(replicas, zip(*team.share(fingerprints, "the check of replicated inputs"))):
        usual = Counter(prints).most_common(1)[0][0]
        if odd := [rank for rank, each in enumerate(prints) if each != usual]:
            name = operand.name
            remedy = "it must be whole and equal on every rank"
            if name in ("a", "b", "c"):
                remedy = f"if each rank holds a part, name its layout, such as {name}_layout=Sharded(0) or Root()"
            raise ArgumentError(
                f"{name} is Replicated, but its data on {name_ranks(odd)} differs from that on rank "
                f"{prints.index(usual)}; {remedy}; for a separate product on each rank, pass comm=MPI.COMM_SELF"
            )
