"""The writes that ranks really issue, replayed on a model of NFS clients. No NFS server takes part."""

import mmap
import os
import pickle
import platform
from collections import defaultdict

import numpy as np
import pytest
from support.file_jobs import integers
from support.jobs import python

PAGE = mmap.PAGESIZE
FALLOCATE = {"x86_64": 285, "aarch64": 47}

# Each rank notes what it does to files, and may claim a node of its own.
RECORDING = """
import fcntl, os, pickle, socket, sys, time
from mpi4py import MPI
from distgemm.cli import main
from distgemm.outofcore import job
from distgemm.outofcore.files.arrays import Contiguous
node = MPI.COMM_WORLD.rank % int(sys.argv[1])
socket.gethostname, job._LOADED_BYTES, events = lambda: f"node{node}", 0, []
pwrite, fadvise, map_ = os.pwrite, os.posix_fadvise, Contiguous.map
def note(kind, path, *details):
    events.append((time.monotonic_ns(), node, kind, os.path.basename(path), details))
def noting_pwrite(file, data, place):
    note("write", os.readlink(f"/proc/self/fd/{file}"), fcntl.fcntl(file, fcntl.F_GETFL), place, bytes(data))
    return pwrite(file, data, place)
def noting_fadvise(file, *details):
    if details == (0, 0, os.POSIX_FADV_DONTNEED):
        note("forget", os.readlink(f"/proc/self/fd/{file}"))
    return fadvise(file, *details)
def noting_map(array):
    note("read", array.path)
    return map_(array)
os.pwrite, os.posix_fadvise, Contiguous.map = noting_pwrite, noting_fadvise, noting_map
status = main(["run", "A.npy", "B.npy", "-o", "D.npy", "--verify", "--backend=cpu", "--transport=mpi"])
with open(f"{MPI.COMM_WORLD.rank}.events", "wb") as file:
    pickle.dump(events, file)
sys.exit(status)
"""


def recorded_job(folder, nodes):
    a, b = integers(1001, 301), integers(301, 37)
    np.save(folder / "A", a.astype(np.int16))
    np.save(folder / "B", b)
    python("-c", RECORDING, nodes, ranks=2, cwd=folder)
    np.testing.assert_array_equal(np.load(folder / "D.npy"), a @ b)
    return sorted(event for path in folder.glob("*.events") for event in pickle.loads(path.read_bytes()))


class File:
    """At its worst, a client has had each page that it writes to in its cache since the file was new."""

    def __init__(self):
        self.due, self.served = defaultdict(lambda: bytearray(PAGE)), defaultdict(lambda: bytearray(PAGE))
        self.caches, self.writers = defaultdict(dict), defaultdict(set)
        self.reads = self.stale_reads = 0

    def write(self, node, flags, place, data):
        for number in range(place // PAGE, (place + len(data) - 1) // PAGE + 1):
            first, last = max(place, number * PAGE), min(place + len(data), (number + 1) * PAGE)
            within, piece = slice(first - number * PAGE, last - number * PAGE), data[first - place : last - place]
            cached = self.caches[node].setdefault(number, bytearray(PAGE))
            cached[within] = self.due[number][within] = piece
            sent = within if flags & os.O_DSYNC else slice(None)
            self.served[number][sent] = cached[sent]
            self.writers[number].add(node)

    def forget(self, node):
        self.caches[node].clear()

    def read(self, node):
        self.reads += 1
        self.stale_reads += any(page != self.due[number] for number, page in self.caches[node].items())


def test_nodes_neither_undo_nor_miss_each_others_writes(tmp_path):
    files = defaultdict(File)
    for _, node, kind, name, details in recorded_job(tmp_path, 2):
        getattr(files[name], kind)(node, *details)
    written = {name.rpartition(".")[2]: file for name, file in files.items() if file.writers}
    assert sorted(written) == ["a", "part"]
    for name, file in written.items():
        assert {0, 1} in file.writers.values(), f"no page of {name} is shared, so this shows nothing"
        assert [number for number, page in file.due.items() if file.served[number] != page] == [], name
        assert (file.reads, file.stale_reads) == (2, 0), name


def test_one_node_keeps_its_cache(tmp_path):
    events = recorded_job(tmp_path, 1)
    assert {kind for _, _, kind, *_ in events} == {"read", "write"}
    assert not any(details[0] & os.O_DSYNC for *_, details in events if details)


# The kernel answers fallocate as NFS does before version 4.2, so that the C library's own fallback is at work.
WITHOUT_FALLOCATE = """
import ctypes, errno, os, struct, sys
from distgemm.cli import main
from distgemm.outofcore import job
from distgemm.outofcore.files.arrays import Contiguous
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 6, 5 << 16 | errno.ENOTSUP, 0x7FFF << 16
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2
steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, int(sys.argv[1])), (RETURN, 0, 0, FAIL), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", len(steps), ctypes.addressof(code))
if prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(SECCOMP, FILTER, program, 0, 0):
    sys.exit(print("no filter"))
write, seen, job._LOADED_BYTES = Contiguous.write, set(), 0
def noting_write(array, file, *arguments):
    if array.path not in seen:
        seen.add(array.path)
        print(os.fstat(file).st_size, 512 * os.fstat(file).st_blocks, file=sys.stderr)
    write(array, file, *arguments)
Contiguous.write = noting_write
sys.exit(main(["run", "A.npy", "A.npy", "--trans-b=T", "-o", "D.npy", "--backend=cpu", "--transport=mpi"]))
"""


@pytest.mark.skipif(platform.machine() not in FALLOCATE, reason="the number of the system call is not known")
def test_space_is_not_reserved_by_writing_to_every_block(tmp_path):
    a = integers(600, 500)
    np.save(tmp_path / "A", a.astype(np.int16))
    done = python("-c", WITHOUT_FALLOCATE, FALLOCATE[platform.machine()], cwd=tmp_path)
    if "no filter" in done.stdout:
        pytest.skip("this kernel takes no seccomp filter")
    sizes, taken = np.array([line.split() for line in done.stderr.splitlines() if line[:1].isdigit()], int).T
    assert list(sizes) == [a.nbytes, 128 + 8 * 600 * 600] and (taken < sizes / 10).all()
    np.testing.assert_array_equal(np.load(tmp_path / "D.npy"), a @ a.T)
