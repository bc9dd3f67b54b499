"""Multiplies .npy files. Each rank reads and writes only its part."""

import argparse
from math import prod
from pathlib import Path
from typing import Any

from distgemm.api import redistribute
from distgemm.backends.cpu.engine import available_host_bytes
from distgemm.backends.host import Array
from distgemm.cli import flags
from distgemm.cli.job import headline, own_part, run_product
from distgemm.cli.report import Report, table
from distgemm.cli.verify import Piece
from distgemm.errors import ArgumentError, DistGemmError, MemoryLimitError
from distgemm.files.npy import create_npy, open_npy
from distgemm.model import elements as el
from distgemm.model.call import ScalarKinds, Settings
from distgemm.model.elements import ElementType, element_type
from distgemm.model.indices import Shape
from distgemm.model.layouts import Layout, Replicated, Root, Sharded
from distgemm.model.operands import about, unanimous
from distgemm.model.quantities import format_bytes, parse_scalar
from distgemm.model.reading import build_problem
from distgemm.partition.dry_run import distribution_of, imagined_calls
from distgemm.runtime.context import Context


def _number_or_file(text: str) -> complex | Path:
    return Path(text) if text.lower().endswith(".npy") else parse_scalar(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A")
    parser.add_argument("b", type=Path, metavar="B")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="D")
    parser.add_argument("--c", type=Path, metavar="C", help="added times beta, which is then 1 by default")
    parser.add_argument("--bias", type=Path, metavar="FILE", help="a vector of length n")
    parser.add_argument("--verify", action="store_true", help="check the result before it gets its name")
    flags.add_product_flags(parser, "consecutive parts of each file", _number_or_file)
    flags.add_context_flags(parser)


def _type_letter(role: str) -> str:
    """A bias or a scale in plain bytes is taken to have the result's type."""
    return role if role in ("a", "b", "c") else "d"


def _open(path: Path, role: str, declared: ElementType | None) -> Array:
    array = open_npy(path)
    is_bits = array.dtype.kind == "V" or (array.dtype == "uint8" and declared in el.FP8)
    if is_bits and declared and declared.size == array.itemsize:
        array = array.view(declared.dtype)
    elif is_bits:
        raise ArgumentError(
            f"{path} holds plain bytes, as NumPy stores bfloat16 and fp8; name its type: --type-{_type_letter(role)}"
        )
    element_type(array.dtype, f"the type of {path}")
    if array.ndim < 2 and role in ("a", "b"):
        raise ArgumentError(f"{path} has shape {array.shape}, but a matrix needs two or more axes")
    return array.reshape(array.shape or 1)


def _consecutive(shape: Shape, ranks: int, is_fortran: bool = False) -> Sharded:
    """The layout that gives each rank long runs of a file."""
    axes = sorted(range(len(shape)), reverse=is_fortran)
    return Sharded(max(axes, key=lambda axis: min(shape[axis], ranks)))


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        team, files = context._dispatcher.team, dict[str, Array]()
        named = {role: getattr(options, role) for role in ("a", "b", "c", "bias", *flags.SCALES)}
        scalars: dict[str, Any] = {"alpha": options.alpha, "beta": options.beta}
        scalars |= {
            role: value for role, value in named.items() if role in flags.SCALES and not isinstance(value, Path)
        }

        def open_inputs() -> str:
            for role, path in named.items():
                if isinstance(path, Path):
                    files[role] = _open(path, role, getattr(options, f"type_{_type_letter(role)}"))
            return str({role: (array.shape, array.dtype.name) for role, array in files.items()})

        unanimous(team.share(open_inputs, "opening the inputs"), "what the files hold")
        arrays = {role: (array.shape, element_type(array.dtype)) for role, array in files.items()}
        settings, shape, type_ = _settle(options, context, files, arrays)
        writing = _consecutive(shape, context.size)
        region = writing._distribute(shape, [writing] * context.size).region(context.rank)
        team.share(lambda: _check_room(context, shape, type_), "opening the inputs")

        with create_npy(team, options.output, shape, type_.dtype) as writer:
            inputs: dict[str, Piece] = {}

            def read_parts() -> None:
                for role, array in files.items():
                    distribution = distribution_of(role, array.shape, settings, context.size)
                    inputs[role] = Piece(own_part(array, distribution, context.rank), distribution)

            team.share(read_parts, "reading the inputs")
            outcome = run_product(context, inputs, settings, scalars, verifies=options.verify)
            if outcome.failure:
                raise DistGemmError(f"{outcome.failure}; {options.output} was not written")
            part = _in_layout(context, outcome.result, settings, shape, writing).astype(type_.dtype, copy=False)
            team.share(lambda: writer.write(part, region), "writing the output")

        rows = [*outcome.columns().items(), ("wrote", f"{options.output}: {type_} of shape {shape}")]
        return Report(outcome.facts(context), f"{headline(context, outcome, arrays['a'][1])}\n{table(rows)}")


def _settle(
    options: argparse.Namespace, context: Context, files: dict[str, Array], arrays: dict[str, tuple[Shape, ElementType]]
) -> tuple[Settings, Shape, ElementType]:
    """The layouts, and the result's shape and type, before anything is read or written."""
    alone = Settings(options=flags.settings_of(options, context.size).options)
    scalars = ScalarKinds(beta_is_zero=None if options.beta is None else options.beta == 0)
    with about(f"{options.a} times {options.b}"):
        problem = build_problem(imagined_calls(arrays, alone, scalars, 1, on_device=False), has_device=False)
    shape = problem.extents[:-1][-max(files["a"].ndim, files["b"].ndim) :]
    defaults: dict[str, Layout] = {"out": _consecutive(shape, context.size)}
    for role in ("a", "b", "c"):
        if role in files:
            array = files[role]
            is_broadcast = role == "c" and array.shape != shape
            defaults[role] = Replicated() if is_broadcast else _consecutive(array.shape, context.size, array.flags.fnc)
    settings = flags.settings_of(options, context.size, defaults)
    return settings, shape, problem.precision.d


def _check_room(context: Context, shape: Shape, type_: ElementType) -> None:
    nodes = context._dispatcher.planner.nodes
    need = prod(shape) * type_.size * int((nodes == nodes[context.rank]).sum()) // context.size
    if need > available_host_bytes():
        raise MemoryLimitError(
            f"this node's part of the result takes {format_bytes(need)}, but it has "
            f"{format_bytes(available_host_bytes())} free; use more nodes"
        )


def _in_layout(context: Context, result: Piece, settings: Settings, shape: Shape, wanted: Sharded) -> Array:
    layout, part = settings.out_layout, result.array.reshape(result.array.shape[-len(shape) :])
    if isinstance(layout, Sharded):
        layout = layout._numbered(len(shape), {"batch": 0, "m": len(shape) - 2, "n": len(shape) - 1})
    if layout == wanted:
        return part
    is_absent = isinstance(layout, Root) and layout.rank != context.rank
    moved: Array = redistribute(None if is_absent else part, layout, wanted, comm=context)
    return moved
