"""The commands, and the parser that chooses among them."""

from collections.abc import Sequence

from distgemm import __version__
from distgemm.cli import bench, build_c, check, demo, flags, info, plan, run

_COMMANDS = {"run": run, "bench": bench, "plan": plan, "info": info, "check": check, "build-c": build_c}


def parser_for(arguments: Sequence[str]) -> flags.Parser:
    parser = flags.Parser(
        prog="distgemm",
        description="Matrix products on many GPUs. Without a command: a verified product with each split.",
    )
    parser.add_argument("--version", action="version", version=f"distgemm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_flags(command)
        command.set_defaults(execute=module.execute)
    # A command would overwrite flags that stand before it with its defaults, so there they are refused.
    if not set(arguments) & set(_COMMANDS):
        flags.add_context_flags(parser)
    parser.set_defaults(execute=demo.execute)
    return parser
