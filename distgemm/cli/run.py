"""Multiplies files: NumPy, HDF5, safetensors, NetCDF, MATLAB, Matrix Market or raw, also beyond memory."""

import argparse
import os
from pathlib import Path

from distgemm.api.settings import LAYOUT_ROLES, SCALES
from distgemm.cli import flags
from distgemm.cli.report import Report, columns_of, facts_of, headline, table
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.outofcore.files.raw import RawFlags, parse_dtype, parse_shape
from distgemm.outofcore.files.registry import Locator, parse_locator
from distgemm.outofcore.job import run_job
from distgemm.outofcore.progress import STYLES
from distgemm.outofcore.settings import ROLES, JobSettings
from distgemm.outofcore.supervisor import noted_signals
from distgemm.quantities import parse_bytes, parse_scalar

_RAW_ROLES = ("a", "b", "c", "bias")
_RAW_FIELDS = ("shape", "dtype", "order", "offset")


def _number_or_file(text: str) -> complex | Locator:
    try:
        return parse_scalar(text)
    except ArgumentError:
        locator = parse_locator(text)
        if locator.format or os.path.exists(locator.path):
            return locator
        raise


def _parse_order(text: str) -> str:
    for order, spellings in (
        ("row", "c row row-major rowmajor"),
        ("col", "f fortran col column col-major column-major colmajor"),
    ):
        if text.lower().replace("_", "-") in spellings.split():
            return order
    raise ArgumentError(f"{text!r} is not an order; use row (or C) or col (or F)")


def _add_raw_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("raw binary inputs", "The same four flags exist for --b-, --c- and --bias-.")
    parsers = parse_shape, parse_dtype, _parse_order, lambda text: parse_bytes(text, "the offset")
    helps = (
        "such as 300x200",
        "such as f64, int16 or '>f8' (default: --type-a); alone, complex128 or complex64 pairs up a last axis of 2",
        "row (default) or col (default for a Fortran record)",
        "bytes to skip",
    )
    for role in _RAW_ROLES:
        for field, parse, text in zip(_RAW_FIELDS, parsers, helps):
            shown = text if role == "a" else argparse.SUPPRESS
            group.add_argument(f"--{role}-{field}", type=flags.value(parse), metavar=field.upper(), help=shown)


def add_flags(parser: argparse.ArgumentParser) -> None:
    locator = flags.value(parse_locator)
    parser.add_argument("a", type=locator, metavar="A", help="a file, or FILE:NAME for one of its arrays")
    parser.add_argument("b", type=locator, metavar="B")
    parser.add_argument(
        "-o", "--output", type=locator, required=True, metavar="D", help=".npy, .h5, .safetensors or .raw"
    )
    parser.add_argument("--einsum", metavar="SUBSCRIPTS", help="contract A and B, as in 'abcd,cdij->abij'")
    parser.add_argument("--c", type=locator, metavar="C", help="added times beta, which is then 1 by default")
    parser.add_argument("--bias", type=locator, metavar="FILE", help="a vector of length n")
    parser.add_argument("--verify", action="store_true", help="check the result before it gets its name")
    parser.add_argument("--resume", action="store_true", help="go on from the parts that an earlier run saved, if any")
    parser.add_argument("--progress", type=str.lower, choices=STYLES, default="auto", help="on standard error")
    parser.add_argument(
        "--out-order", type=flags.value(_parse_order), default="row", metavar="ORDER", help="row (default) or col"
    )
    parser.add_argument("--scratch", type=Path, metavar="DIR", help="for converted inputs (default: beside D)")
    _add_raw_flags(parser)
    flags.add_product_flags(parser, "chosen for the files", _number_or_file)
    flags.add_context_flags(parser)


def _raw_flags(options: argparse.Namespace, role: str) -> RawFlags:
    shape, dtype, order, offset = given = [getattr(options, f"{role}_{field}") for field in _RAW_FIELDS]
    if getattr(options, role) is None and any(each is not None for each in given):
        raise ArgumentError(f"--{role}-shape, -dtype, -order and -offset describe a file, but there is no --{role}")
    return RawFlags(f"--{role}-", shape, dtype, None if order is None else order == "col", offset)


def _subscripts(options: argparse.Namespace) -> str | None:
    """The subscripts without their spaces. Flags that speak of a matrix's rows and columns are refused beside them."""
    if options.einsum is None:
        return None
    if (count := options.einsum.count(",") + 1) != 2:
        raise ArgumentError(f"--einsum {options.einsum!r} names {count} operand(s); write two, as in 'ab,bc->ac'")
    refused = {f"trans_{x}": (getattr(options, f"trans_{x}") != "N", "order the subscripts instead") for x in "ab"}
    refused |= {name: (getattr(options, name) is not None, "use --alpha") for name in SCALES}
    refused["bias"] = options.bias is not None, "use --c"
    refused["split"] = options.split != "auto", "the job divides a contraction itself"
    for name in (f"{role}_layout" for role in LAYOUT_ROLES):
        refused[name] = getattr(options, name) is not None, "the job chooses a contraction's layouts"
    for name, (is_given, remedy) in refused.items():
        if is_given:
            raise ArgumentError(f"{flags.flag(name)} does not go with --einsum; {remedy}")
    return str(options.einsum).replace(" ", "")


def job_settings(options: argparse.Namespace, ranks: int) -> JobSettings:
    if options.split == "tune":
        raise UnsupportedError(
            "--split tune is not for file jobs, whose parts leave no memory for trials; time a part with "
            "`distgemm bench --split tune`, and pass the grid that it finds"
        )
    inputs = {role: given for role in ROLES if isinstance(given := getattr(options, role), Locator)}
    raw = {role: _raw_flags(options, role) for role in _RAW_ROLES}
    if "c" not in inputs:
        flags.refuse_flags_of_c(options, "--c")
    return JobSettings(
        inputs=inputs,
        raw=raw,
        scalars={name: getattr(options, name) for name in ("alpha", "beta", *SCALES) if name not in inputs},
        options=flags.matmul_options(options),
        layouts=flags.named_layouts(options, ranks),
        split=options.split,
        output=options.output,
        is_fortran=options.out_order == "col",
        scratch=options.scratch,
        verify=options.verify,
        resume=options.resume,
        progress=options.progress,
        einsum=_subscripts(options),
    )


def execute(options: argparse.Namespace) -> Report:
    with noted_signals() as signals, flags.open_context(options) as context:
        signals.listen()  # again, because MPICH takes SIGUSR1 as it starts
        if done := run_job(context, job_settings(options, context.size), signals):
            rows = [*columns_of(done.outcome).items(), ("parts", f"{done.parts} of shape {done.part}")]
            rows.append(("kept" if done.is_kept else "wrote", f"{options.output}: {done.type} of shape {done.shape}"))
            facts = facts_of(context, done.outcome) | {"parts": done.parts, "resumed": done.resumed}
            return Report(facts, f"{headline(context, done.outcome, done.type_a)}\n{table(rows)}")
    raise SystemExit(os.EX_TEMPFAIL)
