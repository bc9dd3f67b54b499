"""Imports run one way, and the public surface stays small."""

import ast
import re

from support.jobs import ROOT

import distgemm

PACKAGE = ROOT / "distgemm"
MODULES = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]


def layers():
    """The packages in the order of the architecture page's table."""
    table = (ROOT / "docs/architecture.md").read_text().split("| Package |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(line.split("|")[1] for line in table.splitlines()[2:]))
    return ["errors", "quantities", "atomic_files", *listed, "__main__"]


def imports(path):
    """Imports at the top of a module. Those inside functions are the lazy ones."""
    nodes = ast.parse(path.read_text()).body
    return [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("distgemm.")]


def test_imports_run_one_way():
    order = layers()
    assert len(MODULES) > 50
    for path in MODULES:
        layer = order.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert [each for each in imports(path) if order.index(each.split(".")[1]) > layer] == [], path


def test_the_command_line_only_parses_and_prints():
    for path in MODULES:
        forbidden = r"\._(dispatcher|cache)\b" if path.parent.name == "cli" else "argparse"
        assert not re.search(forbidden, path.read_text()), path


def test_every_public_name_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in distgemm.__all__ if name not in manual] == []
