"""The wrong results that NVIDIA's release notes list for cuBLASLt, and what to avoid on each card and version."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.errors import UnsupportedError

Version = tuple[int, int, int]
_ALGORITHM_66 = 66  # a CUBLASLT_ALGO_CONFIG_ID: the fastest kernels on Hopper and Blackwell
SUSPECT_ALGORITHMS = (_ALGORITHM_66,)  # no bug rules out a candidate of another


class Choice(NamedTuple):
    """One of cuBLASLt's candidates for one product."""

    algorithm: int
    splits_k: bool
    ld_bytes: int  # the largest leading dimension


class Bug(NamedTuple):
    """One wrong result: where it occurs, and how it is avoided."""

    id: str  # in the release notes
    problem: str
    avoidance: str
    majors: tuple[int, ...] | None  # of the compute capability; None for every card
    since: Version
    fixes: tuple[Version, ...]  # the last mends all later versions, and each of the others its own minor series
    rules_out: Callable[[Choice], bool] = lambda choice: False
    rules_out_int8: bool = False
    rules_out_fp8: bool = False

    def affects(self, major: int, version: Version) -> bool:
        is_patched = any(fix[:2] == version[:2] and fix <= version for fix in self.fixes)
        is_on_card = self.majors is None or major in self.majors
        return is_on_card and self.since <= version < self.fixes[-1] and not is_patched

    @property
    def remedy(self) -> str:
        *patches, release = (".".join(map(str, fix)) for fix in self.fixes)
        return f"install cuBLAS {release} or newer" + f", or one of the patches {', '.join(patches)}" * bool(patches)


_FIXES_OF_13_3 = (12, 8, 5), (12, 9, 2), (13, 1, 1), (13, 2, 2), (13, 3, 0)
BUGS = (
    Bug(
        id="6580689",
        problem="algorithm 66 can be wrong with split-K",
        avoidance="those candidates are left out, and distgemm splits k itself",
        majors=(9, 10, 11),
        since=(12, 6, 3),
        fixes=((13, 8, 0),),
        rules_out=lambda choice: choice.algorithm == _ALGORITHM_66 and choice.splits_k,
    ),
    Bug(
        id="CUB-9572",
        problem="algorithm 66 can be wrong where a leading dimension is 2 GiB or more",
        avoidance="such a product gets another algorithm, or packed operands",
        majors=(9, 10, 11),
        since=(12, 6, 3),
        fixes=_FIXES_OF_13_3,
        rules_out=lambda choice: choice.algorithm == _ALGORITHM_66 and choice.ld_bytes >= 2**31,
    ),
    Bug(
        id="5807900",
        problem="algorithm 66 can be wrong beside another kernel that uses tensor memory",
        # Nothing tells what the caller's other streams are running.
        avoidance="that algorithm is never used, and fp8 is widened exactly to 16 bits, which can cost much speed",
        majors=(10, 11),
        since=(12, 8, 0),
        fixes=_FIXES_OF_13_3,
        rules_out=lambda choice: choice.algorithm == _ALGORITHM_66,
        rules_out_fp8=True,  # for which there may be no other algorithm
    ),
    Bug(
        id="CUB-8874",
        problem="int8 products can be wrong",
        avoidance="int8 is widened exactly to float64, and emulated and reproducible products are refused",
        majors=None,
        since=(13, 0, 0),
        fixes=((13, 0, 2),),
        rules_out_int8=True,
    ),
)


def bugs_of(compute_capability: tuple[int, int], version: int) -> tuple[Bug, ...]:
    """The bugs of a card under a library, whose `version` is as cublasLtGetVersion gives it."""
    parts = version // 10000, version // 100 % 100, version % 100
    return tuple(bug for bug in BUGS if bug.affects(compute_capability[0], parts))


def usable_capabilities(card: TensorCoreCapabilities, bugs: Sequence[Bug], needs_int8: bool) -> TensorCoreCapabilities:
    """The card without the types that cuBLASLt gets wrong, which the legalizer then widens."""
    bug = next((bug for bug in bugs if bug.rules_out_int8), None)
    if bug and needs_int8:
        raise UnsupportedError(
            f"emulated and reproducible products multiply int8, and in this version of cuBLAS {bug.problem} "
            f"(NVIDIA's {bug.id}); {bug.remedy}"
        )
    if needs_int8 and not card.int8_supported:
        raise UnsupportedError("emulated and reproducible products need compute capability 7.2 or higher")
    has_fp8 = card.fp8_supported and not any(each.rules_out_fp8 for each in bugs)
    return replace(card, int8_supported=card.int8_supported and not bug, fp8_supported=has_fp8)


def is_trusted(choice: Choice, bugs: Sequence[Bug]) -> bool:
    return not any(bug.rules_out(choice) for bug in bugs)
