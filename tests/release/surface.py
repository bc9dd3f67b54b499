"""Prints what programs can see of the installed distgemm: `python surface.py > RELEASE/surface.json`.

`offers` has one entry for each fact, so a later release may add entries but not drop or change one. `requires` lists
what callers must pass, and may only shrink. Only public names are used, so this runs under every release.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import os
import tempfile
from unittest import mock

import numpy as np

import distgemm as dg
import distgemm.quda
from distgemm.cli import main  # the `distgemm` script

OFFERS, REQUIRES = {}, {}
SIZES = "--m 8 --n 8 --k 8"
COMMANDS = [
    "",
    "run a.npy a.npy -o d.npy --verify",
    f"bench {SIZES}",
    f"plan {SIZES} --ranks 4",
    f"plan {SIZES} --ranks 2,4",
    "info",
]


def shown(default):
    """A dataclass is shown by the fields that were set, so that it may gain others."""
    if dataclasses.is_dataclass(default):
        values = [(each, getattr(default, each.name)) for each in dataclasses.fields(default)]
        changed = [f"{each.name}={shown(value)}" for each, value in values if value != each.default]
        return f"{type(default).__name__}({', '.join(changed)})"
    return repr(default.value if isinstance(default, enum.Enum) else default)


def note_signature(name, function):
    REQUIRES[name] = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        OFFERS[f"{name}({each.name})"] = each.kind.description + f" {place}" * is_positional
        if each.default is not each.empty:
            OFFERS[f"{name}({each.name}=)"] = shown(each.default)
        elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            REQUIRES[name].append(each.name)


def note_members(name, value):
    for member in dir(value):
        is_protocol = member in ("__call__", "__enter__", "__exit__") and not inspect.isclass(value)
        if is_protocol or not member.startswith("_"):
            OFFERS[f"{name}.{member}"] = "present"
            if inspect.isroutine(found := getattr(value, member)) and member not in ("__enter__", "__exit__"):
                note_signature(f"{name}.{member}", found)


def note_name(name, value):
    OFFERS[name] = "class" if inspect.isclass(value) else "function"
    if not inspect.isclass(value):
        note_signature(name, value)
    elif issubclass(value, BaseException | enum.Enum):
        for base in value.__mro__[1:]:
            if base.__module__ == "builtins" or base.__name__ in dg.__all__:
                OFFERS[f"{name} is a {base.__name__}"] = "present"
        for member, each in getattr(value, "__members__", {}).items():
            OFFERS[f"{name}.{member}"] = each.value
    else:
        note_signature(name, value)
        note_members(name, value)
        if dataclasses.is_dataclass(value):
            OFFERS[f"{name} is hashable"] = value.__hash__ is not None
            OFFERS.update((f"{name} field {each.name}", "present") for each in dataclasses.fields(value))


def note_library():
    for module in (dg, distgemm.quda):
        for name in module.__all__:
            note_name(f"{module.__name__}.{name}", getattr(module, name))
    OFFERS["distgemm.__version__"] = type(dg.__version__).__name__
    a = np.ones(4)
    with dg.Context() as context:
        plan = dg.plan(np.eye(2), np.eye(2), comm=context)
        note_members("Context()", context)
        note_members("plan()", plan)
        note_members("plan_gemm()", dg.plan_gemm(dg.GemmDesc(2, 2, 2), a, a, np.zeros(4), comm=context))
        stats = set(dir(plan.stats)) - set(dir(tuple))
        OFFERS.update((f"plan().stats.{name}", "present") for name in stats if not name.startswith("_"))


def note_flags(name, parser):
    REQUIRES[name] = []
    positionals = [each for each in parser._actions if not each.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, each in action.choices.items():
                note_flags(f"{name} {command}", each)
            continue
        for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
            OFFERS[f"{name} {flag}"] = f"nargs {action.nargs}, const {action.const}, default {shown(action.default)}"
            OFFERS.update((f"{name} {flag} {choice}", "present") for choice in action.choices or ())
            REQUIRES[name] += [flag] * action.required


def note_keys(name, value):
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    OFFERS[name] = kinds.get(type(value), "null")
    if isinstance(value, list):
        for each in value:
            note_keys(f"{name}[]", each)
    elif isinstance(value, dict) and not name.endswith(".versions"):  # those are of whatever is installed
        for key, each in value.items():
            note_keys(f"{name}.{key}", each)


def note_commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main([])
        note_flags("$ distgemm", parse.call_args.args[0])
    np.save("a.npy", np.eye(4))
    os.environ["SLURM_NTASKS"] = "2"  # a problem for `info` to report
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main([*command.split(), "--json"]) == 0
        note_keys(f"$ distgemm {command} --json: ", json.loads(output.getvalue()))


if __name__ == "__main__":
    os.environ.update(DISTGEMM_BACKEND="cpu", DISTGEMM_TRANSPORT="mpi")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        note_library()
        note_commands()
    OFFERS = {name: value for name, value in OFFERS.items() if ".visible_gpus[]" not in name}
    print(json.dumps({"offers": OFFERS, "requires": REQUIRES}, indent=0, sort_keys=True))
