"""What a command has to say."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Report(NamedTuple):
    facts: dict[str, Any]  # for --json
    text: str
    failure: str | None = None


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)
