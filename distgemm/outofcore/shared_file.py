"""Files that all ranks fill: the space for them, and writes that cannot undo those of another node."""

import ctypes
import errno
import fcntl
import os
from pathlib import Path

from distgemm.errors import DistGemmError
from distgemm.layout.indices import Shape
from distgemm.outofcore.files.arrays import Array, Contiguous, writing
from distgemm.quantities import format_bytes

# As statfs names them. These lock byte ranges between nodes, so every node's cache is current.
_COHERENT_FILE_SYSTEMS = {0x0BD00BD0: "Lustre", 0x47504653: "GPFS"}


def check_room(folder: Path, need: int, what: str, remedy: str) -> None:
    status = os.statvfs(folder)
    # File systems without a fixed size report none.
    if status.f_blocks and need > (free := status.f_bavail * status.f_frsize):
        raise DistGemmError(
            f"{what} takes {format_bytes(need)}, but the disk of {folder} has {format_bytes(free)} free; {remedy}"
        )


def reserve(descriptor: int, size: int) -> None:
    """Extends a file. Where the file system can set space aside, a full disk or quota shows now, and not in hours."""
    if not size:
        return
    # Where it cannot, glibc would write a byte into every block. With O_APPEND it fails with EBADF instead.
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_APPEND)
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        os.ftruncate(descriptor, size)
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _file_system(path: Path) -> int:
    status = (ctypes.c_ulong * 32)()  # room for a struct statfs, which begins with the type; it stays 0 on failure
    ctypes.CDLL(None).statfs(os.fsencode(path), status)
    return int(status[0])


class SharedFile:
    """One rank's way into an array whose file has its full size. No rank may read it before all have closed theirs.

    An NFS client widens a write to the whole page in its cache, where other nodes' bytes may be out of date, unless
    the file is open with O_DSYNC. And it may serve later reads from such a page.
    """

    def __init__(self, array: Contiguous, label: Path, spans_nodes: bool) -> None:
        self._array, self._label = array, label
        self._is_cache_stale = spans_nodes and _file_system(array.path) not in _COHERENT_FILE_SYSTEMS
        with writing(label):
            self._descriptor = os.open(array.path, os.O_WRONLY | (os.O_DSYNC if self._is_cache_stale else 0))

    def write(self, starts: Shape, values: Array) -> None:
        with writing(self._label):
            # A write would extend the file again, with zeros in place of what was cut off.
            if os.fstat(self._descriptor).st_size < self._array.end:
                raise DistGemmError(f"{self._array.path} has been cut short during the job")
            self._array.write(self._descriptor, starts, values)

    def sync(self) -> None:
        with writing(self._label):
            os.fsync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor < 0:
            return
        with writing(self._label):
            try:
                if self._is_cache_stale:
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(descriptor)
