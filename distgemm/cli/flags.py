"""Flags that several commands share, and their values as the library takes them."""

import argparse
import re
from collections.abc import Callable, Sequence
from math import isqrt
from typing import IO, Any, NoReturn

from distgemm.api.settings import LAYOUT_ROLES, SCALES, settings_with
from distgemm.cluster.cards import PRESETS
from distgemm.cluster.launcher import is_first_rank
from distgemm.diagnostics.generated import GeneratedProduct
from distgemm.errors import ArgumentError, DistGemmError
from distgemm.layout.block_cyclic import BlockCyclic
from distgemm.layout.layouts import AXIS_NAMES, Layout, Partial, Replicated, Root, Sharded
from distgemm.outofcore.files.arrays import checked_shape
from distgemm.problem.elements import element_type
from distgemm.problem.options import TYPE_FIELDS, ComputeType, Epilog, MatmulOptions
from distgemm.quantities import parse_bytes, parse_scalar
from distgemm.runtime.context import Context

_LAYOUT_SPELLINGS = (
    "replicated, root, root:RANK, sharded:AXIS, block-cyclic:8x8:256x256, block-cyclic:auto:64x64, partial"
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}\nSee `{self.prog} --help`.")

    def print_help(self, file: IO[str] | Any = None) -> None:
        if is_first_rank():
            super().print_help(file)


class _Transpose(argparse.Action):
    """As in the library, a conjugate transpose wins over the plain flag."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, flag: object = None) -> None:
        if getattr(namespace, self.dest) != "C":
            setattr(namespace, self.dest, self.const)


def join_negative_values(arguments: Sequence[str]) -> list[str]:
    """The arguments with `--beta -1+2i` as one, since argparse would take the value for a flag."""
    joined: list[str] = []
    for argument in arguments:
        if joined and re.fullmatch(r"--(alpha|beta|[abd]-scale)", joined[-1]) and re.match(r"-[^-]", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def value(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type that parses with `parse`, so that argparse names the flag beside our message."""

    def parse_value(text: str) -> Any:
        try:
            return parse(text)
        except DistGemmError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_value


_size = value(lambda text: parse_bytes(text, "the size"))


def count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d[\d_]{0,20}", text, re.ASCII) or not least <= int(text.replace("_", "")) < 2**62:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text.replace("_", ""))

    return parse


def parse_split(text: str) -> str | dict[str, int]:
    if text.lower() in ("auto", "tune", *AXIS_NAMES):
        return text.lower()
    pairs = [re.fullmatch(r"\s*(batch|m|n|k)\s*[=:]\s*(\d{1,9})\s*", part) for part in text.lower().split(",")]
    grid = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(grid) < len(pairs):
        raise ArgumentError(f"{text!r} is not auto, tune, batch, m, n, k, or a grid such as m=2,k=4")
    return grid


def squarest_grid(ranks: int) -> tuple[int, int]:
    rows = max(divisor for divisor in range(1, isqrt(ranks) + 1) if ranks % divisor == 0)
    return rows, ranks // rows


def parse_layout(text: str, ranks: int) -> Layout:
    spelt = text.lower()
    if spelt in ("replicated", "partial"):
        return Replicated() if spelt == "replicated" else Partial()
    if match := re.fullmatch(r"root(?::(\d{1,9}))?", spelt):
        return Root(int(match[1] or 0))
    if match := re.fullmatch(r"sharded:(?:(batch|m|n|k)|(-?\d{1,2}))", spelt):
        return Sharded(match[1] or int(match[2]))
    if match := re.fullmatch(r"block-cyclic:(?:auto|(\d{1,9})x(\d{1,9})):(\d{1,9})x(\d{1,9})", spelt):
        grid = (int(match[1]), int(match[2])) if match[1] else squarest_grid(ranks)
        return BlockCyclic(grid, (int(match[3]), int(match[4])))
    raise ArgumentError(f"{text!r} is not a layout; they are spelt {_LAYOUT_SPELLINGS}")


def add_target_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    group = parser.add_argument_group("context")
    group.add_argument("--backend", type=str.lower, choices=("auto", "cuda", "cpu"), default="auto")
    group.add_argument("--memory-limit", type=_size, metavar="SIZE", help="workspace on each rank, such as 20GiB")
    group.add_argument("--machine", metavar="FILE", help=f"rates saved by `info --save`, or {', '.join(PRESETS)}")
    return group


def add_context_flags(parser: argparse.ArgumentParser) -> None:
    group = add_target_flags(parser)
    group.add_argument("--transport", type=str.lower, choices=("auto", "nccl", "mpi"), default="auto")
    group.add_argument(
        "--device", type=count(0), metavar="N", help="the GPU (default: by the rank's place on its node)"
    )
    group.add_argument("--timeout", metavar="SECONDS", help="how long to wait for other ranks (default: 1800)")
    group.add_argument("--check-replicas", type=str.lower, choices=("first", "always", "never"), default="first")


def open_context(options: argparse.Namespace) -> Context:
    names = "backend", "transport", "device", "memory_limit", "timeout", "machine", "check_replicas"
    return Context(**{name: getattr(options, name) for name in names})


def add_product_flags(parser: argparse.ArgumentParser, default_layout: str, scale: Callable[[str], Any]) -> None:
    group, scalar = parser.add_argument_group("product"), value(parse_scalar)
    group.add_argument("--alpha", type=scalar, default=1.0, help="such as 2, -0.5 or 1+2i (default: 1)")
    group.add_argument("--beta", type=scalar, help="the factor of C")
    for x in "ab":
        group.add_argument(f"--trans-{x}", type=str.upper, choices=("N", "T", "C"), default="N")
        for spelling, letter in ((f"--transpose-{x}", "T"), (f"--conjugate-transpose-{x}", "C")):
            group.add_argument(
                spelling, dest=f"trans_{x}", action=_Transpose, nargs=0, const=letter, help=f"--trans-{x} {letter}"
            )
    for name in SCALES:
        group.add_argument(flag(name), type=value(scale), metavar="X")
    group.add_argument("--epilog", default="default", help=", ".join(Epilog))
    splits = "auto, batch, m, n, k, a grid such as m=2,k=4, or in `bench` tune"
    group.add_argument("--split", type=value(parse_split), default="auto", help=splits)

    group = parser.add_argument_group("layouts", f"{_LAYOUT_SPELLINGS} (default: {default_layout})")
    for role in LAYOUT_ROLES:
        group.add_argument(f"--{role}-layout", metavar="LAYOUT")

    group = parser.add_argument_group("precision and kernels")
    for name in TYPE_FIELDS:
        group.add_argument(flag(name), type=value(element_type), metavar="TYPE")
    group.add_argument("--compute-type", help=", ".join(ComputeType))
    group.add_argument("--algo", default="default", help="default, algo0 to algo17, their _tensor_op forms, autotune")
    group.add_argument("--max-workspace-bytes", type=_size, metavar="SIZE")
    group.add_argument("--fast-accum", action="store_true", help="fp8 fast accumulation")
    group.add_argument("--reproducible", action="store_true", help="the same bits on any ranks and back end")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def matmul_options(options: argparse.Namespace) -> MatmulOptions:
    names = (*TYPE_FIELDS, "compute_type", "epilog", "algo", "max_workspace_bytes", "fast_accum", "reproducible")
    fields = {name: getattr(options, name) for name in names}
    for x in "ab":
        fields[f"transpose_{x}"] = getattr(options, f"trans_{x}") == "T"
        fields[f"conjugate_transpose_{x}"] = getattr(options, f"trans_{x}") == "C"
    return MatmulOptions(**fields)


def named_layouts(options: argparse.Namespace, ranks: int) -> dict[str, Layout]:
    texts = {role: getattr(options, f"{role}_layout") for role in LAYOUT_ROLES}
    return {role: parse_layout(text, ranks) for role, text in texts.items() if text is not None}


def refuse_flags_of_c(options: argparse.Namespace, missing: str) -> None:
    """Refuses flags that describe an absent C. In BLAS, C is the result, so they may be meant for that."""
    for name, meant in (("c_layout", "--out-layout"), ("type_c", "--type-d")):
        if getattr(options, name) is not None:
            raise ArgumentError(
                f"{flag(name)} describes the input C, but there is no {missing}; the result takes {meant}"
            )


def add_size_flags(parser: argparse.ArgumentParser) -> None:
    for name in "mnk":
        parser.add_argument(f"--{name}", type=count(0), required=True)
    parser.add_argument("--batch", type=count(0), help="the number of products")
    parser.add_argument("--dtype", type=value(element_type), default="float32", help="of A and B (default: float32)")
    parser.add_argument(
        "--operands", type=str.lower, choices=("device", "host"), default="device", help="where a GPU's operands lie"
    )


def generated_product(options: argparse.Namespace, ranks: int) -> GeneratedProduct:
    """The product that the size and product flags describe."""
    settings = settings_with(named_layouts(options, ranks), matmul_options(options), options.split)
    if options.beta is None:
        refuse_flags_of_c(options, "--beta")
    batch = () if options.batch is None else (options.batch,)
    m, n, k = options.m, options.n, options.k
    for name, shape in (("A", (m, k)), ("B", (k, n)), ("the result", (m, n))):
        checked_shape((*batch, *shape), options.dtype.size, name)
    scalars = {name: getattr(options, name) for name in ("alpha", "beta", *SCALES)}
    return GeneratedProduct((*batch, m, n, k), options.dtype, settings, scalars, options.operands == "device")
