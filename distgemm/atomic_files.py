"""Writes after which a reader sees the old file or the new one, never a part. All raise OSError."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path


def write_synced(path: Path, content: bytes) -> None:
    """Writes a draft, which is on the disk when this returns."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def rename_synced(draft: Path, path: Path) -> None:
    """Gives a draft its name, which outlasts a crash of the node."""
    os.replace(draft, path)
    with suppress(OSError):  # not every file system syncs a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: Path, content: bytes, *, mode: int = 0o666, sync: bool = True) -> None:
    """Replaces a file through a draft of this call's own. A new file gets `mode`, and an old one keeps its own."""
    draft = path.with_name(f".distgemm-{secrets.token_hex(8)}")
    draft.touch(mode, exist_ok=False)
    try:
        (write_synced if sync else Path.write_bytes)(draft, content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
