"""Compiled kernels on disk. An entry is the SHA-256 of its key and its binary, and then the binary."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distgemm.backends.cuda.cache_files import entry_path, write_whole

FORMAT_VERSION = 1
_SEAL_BYTES = 32
_PATIENCE_SECONDS = 10  # with another process's compilation, which takes about one unless that process is stopped
_POLLING_SECONDS = 0.005


def _path(key: str) -> Path:
    return entry_path(f"kernels-v{FORMAT_VERSION}", key, ".bin")


def _seal(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def load(key: str) -> bytes | None:
    """The binary, or None if there is no entry, or only a damaged one, which the driver might run all the same."""
    with suppress(OSError):
        entry = _path(key).read_bytes()
        if entry[:_SEAL_BYTES] == _seal(key, entry[_SEAL_BYTES:]):
            return entry[_SEAL_BYTES:]
    return None


def save(key: str, binary: bytes) -> None:
    with suppress(OSError):  # without a usable folder, each process compiles for itself
        write_whole(_path(key), _seal(key, binary) + binary)


def load_or_compile(key: str, compile_: Callable[[], bytes]) -> bytes:
    """The cached binary, or else a new one. Of the processes that want it at once, one compiles and the rest wait."""
    if (binary := load(key)) is None:
        with _turn_to_compile(_path(key).with_suffix(".lock")):
            if (binary := load(key)) is None:
                binary = compile_()
                save(key, binary)
    return binary


@contextmanager
def _turn_to_compile(path: Path) -> Iterator[None]:
    """Holds the lock file `path`, if it can be had soon. It only saves work, so the block runs in any case.

    The system drops the lock of a process that dies, and then one of those that wait takes over.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # a folder that is read-only, a file system without locks, or the end of patience
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            _lock(descriptor)
            # A holder removes the file when it is done. Should it have saved nothing, the rest compile side by side.
            if os.fstat(descriptor).st_nlink:
                stack.callback(_release, path, descriptor)
            else:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        yield


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLLING_SECONDS)


def _release(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not, if the process has forked meanwhile
