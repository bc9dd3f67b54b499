"""Compiled kernels on disk. An entry is the SHA-256 of its key and its binary, and then the binary."""

import hashlib
from contextlib import suppress
from pathlib import Path

from distgemm.backends.cuda.cache_files import entry_path, write_whole

FORMAT_VERSION = 1
_SEAL_BYTES = 32


def _path(key: str) -> Path:
    return entry_path(f"kernels-v{FORMAT_VERSION}", key, ".bin")


def _seal(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def load(key: str) -> bytes | None:
    """None if there is no entry, or only a damaged one, which the driver might run all the same."""
    with suppress(OSError):
        entry = _path(key).read_bytes()
        if entry[:_SEAL_BYTES] == _seal(key, entry[_SEAL_BYTES:]):
            return entry[_SEAL_BYTES:]
    return None


def save(key: str, binary: bytes) -> None:
    with suppress(OSError):  # without a usable folder, each process compiles for itself
        write_whole(_path(key), _seal(key, binary) + binary)
