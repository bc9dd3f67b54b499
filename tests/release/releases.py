"""The folders of files that each release wrote. Nothing in them is ever changed; a new release adds a folder."""

from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
FIRST = HERE / "0.1.0"
assert FIRST in RELEASES
