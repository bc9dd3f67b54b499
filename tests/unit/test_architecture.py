"""Imports run one way, and the public surface stays small."""

import ast
import re

from support.jobs import ROOT

import distgemm

LAYERS = ["errors", "model", "partition", "runtime", "api", "quda", "capi", "files", "cli", "__main__"]


def imports(path):
    """Imports at the top of a module. Those inside functions are the lazy ones."""
    nodes = ast.parse(path.read_text()).body
    return [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("distgemm.")]


def test_imports_run_one_way():
    modules = [path for path in (ROOT / "distgemm").rglob("*.py") if path != ROOT / "distgemm" / "__init__.py"]
    assert len(modules) > 50
    for path in modules:
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for module in imports(path):
            target = module.split(".")[1]
            if layer == "backends":
                assert re.match(r"distgemm\.(errors|model|backends|runtime\.(protocols|team)$)", module), (path, module)
            elif target == "backends":
                assert layer == "cli" and "cuda" not in module, (path, module)
            else:
                assert LAYERS.index(target) <= LAYERS.index(layer), (path, module)


def test_every_public_name_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in distgemm.__all__ if name not in manual] == []
