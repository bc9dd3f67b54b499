"""What the module of a file format provides."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.outofcore.files.arrays import Contiguous, FileArray

HEAD_BYTES = 4096


class Writer(NamedTuple):
    """How a result is written in a format."""

    # Of the array, its name, and an older file whose other arrays are kept. Returns where the elements begin.
    create: Callable[[Contiguous, str, Path | None], int]
    # Refuses a path or a type before any work is done.
    check: Callable[[Path, np.dtype[Any]], object] = lambda path, dtype: None
    # The arrays of an older file, or None if it is not in this format.
    names_in: Callable[[Path], list[str] | None] = lambda path: None


class Format(NamedTuple):
    """How to tell a kind of file, and how to open it."""

    name: str
    recognises: Callable[[Path, bytes], bool]  # from the path and the first HEAD_BYTES; a folder has none
    open: Callable[[Path, str | None], FileArray]  # the array of that name, from the headers alone
    extensions: tuple[str, ...] = ()  # decide for an output, and for an input that no format recognises
    has_names: bool = True  # whether a file can hold several arrays
    has_complex: bool = True  # whether there is one standard way to store complex numbers
    writer: Writer | None = None


def starts_with(*signatures: bytes) -> Callable[[Path, bytes], bool]:
    """The test for a format whose files begin with one of these."""
    return lambda path, head: head.startswith(signatures)


def library(module: str, extra: str, path: Path) -> Any:
    """An optional module, without which the file cannot be read."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{path} needs {module.partition('.')[0]}, which cannot be imported ({error}); install it, or distgemm's "
            f"extra `{extra}`"
        ) from None
