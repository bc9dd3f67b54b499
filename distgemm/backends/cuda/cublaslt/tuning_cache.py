"""The autotuner's choices on disk."""

import json
from contextlib import suppress
from pathlib import Path

from distgemm.backends.cuda.cache_files import entry_path, write_whole

FORMAT, FORMAT_VERSION = "distgemm-tuning", 1


def _path(key: str) -> Path:
    return entry_path(f"tuning-v{FORMAT_VERSION}", key, ".json")


def load(key: str) -> tuple[int, ...] | None:
    """The stored configuration. None if there is no entry, or only a damaged one."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        entry = json.loads(_path(key).read_bytes())
        is_for_key = (entry["format"], entry["version"], entry["key"]) == (FORMAT, FORMAT_VERSION, key)
        numbers = entry["configuration"]
        if is_for_key and isinstance(numbers, list) and all(type(number) is int for number in numbers):
            return tuple(numbers)
    return None


def save(key: str, configuration: tuple[int, ...]) -> None:
    """Stores a configuration. Raises OSError if the folder is unusable."""
    entry = {"format": FORMAT, "version": FORMAT_VERSION, "key": key, "configuration": configuration}
    write_whole(_path(key), json.dumps(entry).encode())
