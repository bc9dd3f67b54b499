"""HDF5 inputs on a file system whose locks fail, and on one where they work."""

import errno
import shutil

import numpy as np
import pytest
from support.file_jobs import integers
from support.jobs import distgemm, launch

h5py = pytest.importorskip("h5py")


def test_inputs_open_where_locks_fail(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    (tmp_path / "flock.c").write_text(
        f"#include <errno.h>\nint flock(int f, int how) {{ return errno = {errno.ENOLCK}, -1; }}"
    )
    launch("cc", "-shared", "-fPIC", "-o", "flock.so", "flock.c", cwd=tmp_path)
    a, b, c = integers(13, 7), integers(7, 5), integers(13, 5)
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["b"], file["c"] = b, c
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("a", data=a, compression="gzip")
        layout = h5py.VirtualLayout(b.shape, b.dtype)
        layout[...] = h5py.VirtualSource("source.h5", "b", b.shape)
        file.create_virtual_dataset("b", layout)
        file["c"] = h5py.ExternalLink("source.h5", "c")
    arguments = "run", "data.h5:a", "data.h5:b", "--c", "data.h5:c", "-o", "data.h5:d"
    distgemm(*arguments, cwd=tmp_path, environment={"LD_PRELOAD": str(tmp_path / "flock.so")})
    with h5py.File(tmp_path / "data.h5") as file:
        assert np.array_equal(file["d"], a @ b + c)


def test_a_file_that_is_being_written_is_still_refused(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["a"] = integers(3, 3)
        file.flush()
        assert "lock" in distgemm("run", "data.h5:a", "data.h5:a", "-o", "D.npy", cwd=tmp_path, status=2).stderr
