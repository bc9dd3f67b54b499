"""Entries in the user's cache folder, one small file for each, so that ranks never contend for one."""

import hashlib
import os
from pathlib import Path

from distgemm.atomic_files import write_atomically


def entry_path(folder: str, key: str, suffix: str) -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "distgemm" / folder / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)


def write_whole(path: Path, content: bytes) -> None:
    """Writes an entry so that no reader sees a part of it. Raises OSError if the folder is unusable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content, mode=0o600, sync=False)
