"""The autotuner's choices on disk, one small file for each, so that ranks never contend for one."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

FORMAT, FORMAT_VERSION = "distgemm-tuning", 1


def _path(key: str) -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return base / "distgemm" / f"tuning-v{FORMAT_VERSION}" / f"{name}.json"


def load(key: str) -> tuple[int, ...] | None:
    """None if there is no entry, or only a damaged one."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        entry = json.loads(_path(key).read_bytes())
        is_for_key = (entry["format"], entry["version"], entry["key"]) == (FORMAT, FORMAT_VERSION, key)
        numbers = entry["configuration"]
        if is_for_key and isinstance(numbers, list) and all(type(number) is int for number in numbers):
            return tuple(numbers)
    return None


def save(key: str, configuration: tuple[int, ...]) -> None:
    """A reader sees the old entry or the new one, never a part. Raises OSError if the folder is unusable."""
    path = _path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump({"format": FORMAT, "version": FORMAT_VERSION, "key": key, "configuration": configuration}, file)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
