"""The marks around Fortran's sequential records are never taken for elements."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.io import FortranFile
from support.input_files import SQUARE, A, B, any_size, as_if_large, folder, gives, reads_as, refuses  # noqa: F401

pytestmark = pytest.mark.usefixtures("folder")
SQUARE_FLAGS = "--a-shape 7x7 --a-dtype f64"
PROGRAM = """
real(8) :: a(7, 7)
a = reshape([(dble(i * i), i = 1, 49)], [7, 7])
open(10, file='one.bin', form='unformatted')
write(10) a
open(11, file='several.bin', form='unformatted')
write(11) 7, 7
write(11)
write(11) a
write(11) 1.5
open(12, file='columns.bin', form='unformatted')
do j = 1, 7
  write(12) a(:, j)
end do
end
"""


def write_records(path, *arrays):
    with FortranFile(path, "w") as file:
        for each in arrays:
            file.write_record(np.ravel(each, "F"))


@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
@pytest.mark.parametrize(
    "options", ["", "-fconvert=big-endian", "-frecord-marker=8 -fconvert=big-endian", "-fmax-subrecord-length=45"]
)
@as_if_large
def test_files_that_gfortran_wrote(any_size, options):
    Path("write.f90").write_text(PROGRAM)
    subprocess.run(["gfortran", *options.split(), "write.f90", "-o", "write"], check=True, timeout=60)
    subprocess.run(["./write"], check=True, timeout=60)
    a, mark = np.arange(1.0, 50).reshape(7, 7).T ** 2, 8 if "marker" in options else 4
    for flags in ("", "--a-offset 0", "--a-order col --a-offset 0", f"--a-order col --a-offset {mark}"):
        assert "not read" not in reads_as("one.bin", a, f"{SQUARE_FLAGS} {flags}")
    assert f"the last {4 + 2 * mark} bytes" in reads_as("several.bin", a, SQUARE_FLAGS)
    for flags in ("", "--a-offset 0", f"--a-offset {mark}"):
        reads_as("columns.bin", a, f"{SQUARE_FLAGS} --a-order col {flags}")
    reads_as("columns.bin", a.T, f"{SQUARE_FLAGS} --a-order row")
    refuses(f"columns.bin {SQUARE_FLAGS}", "columns or rows")


@pytest.mark.parametrize("mark", ["<u4", ">u4", "<u8", ">u8"])
def test_every_operand(mark):
    flags = ""
    for role, values in {"a": A, "b": B, "c": A @ B, "bias": B[0]}.items():
        with FortranFile(role, "w", mark) as file:
            file.write_record(values.T.astype(f"{mark[0]}f8"))
        flags += f" --{role}-shape {'x'.join(map(str, values.shape))} --{role}-dtype f64"
    gives(f"a b --c c --bias bias {flags}", 2 * A @ B + B[0])


def test_two_arrays_in_one_file(any_size):
    other = SQUARE[::-1]
    write_records("x", SQUARE, other)
    refuses(f"x {SQUARE_FLAGS}", "say where it is: --a-offset 0 or 400")
    assert "the last 400 bytes" in reads_as("x", SQUARE, f"{SQUARE_FLAGS} --a-offset 0")
    reads_as("x", other, f"{SQUARE_FLAGS} --a-offset 400")
    write_records("x", *SQUARE.T, *other.T)
    both = f"{SQUARE_FLAGS} --a-order col --a-offset 0 --b-shape 7x7 --b-dtype f64 --b-order col --b-offset 448"
    gives(f"x x {both}", SQUARE @ other)


def test_what_does_not_fit_the_records_is_refused():
    write_records("x", SQUARE)
    for flags in ("7x7 --a-dtype f32", "6x7 --a-dtype f64 --a-offset 0", "7x7 --a-dtype f64 --a-offset 8"):
        refuses(f"x --a-shape {flags}", "sequential records (1 of 392 bytes at offset 0)")
    write_records("x", *A[:6].T)  # with their marks, 7 columns of 6 fill a 7 × 7 array exactly
    refuses(f"x {SQUARE_FLAGS}", "7 of 48 bytes")
    write_records("x", np.arange(7.0), *SQUARE.T)  # a heading as long as a column
    refuses(f"x {SQUARE_FLAGS} --a-order col --a-offset 0", "8 of 56 bytes")
    reads_as("x", SQUARE, f"{SQUARE_FLAGS} --a-order col --a-offset 64")


def test_a_whole_record_before_one_that_is_cut_short():
    write_records("x", SQUARE, A)
    Path("x").write_bytes(Path("x").read_bytes()[:500])
    assert "the last 100 bytes" in reads_as("x", SQUARE, f"{SQUARE_FLAGS} --a-offset 0")
    write_records("x", *SQUARE.T, A)
    Path("x").write_bytes(Path("x").read_bytes()[:500])
    reads_as("x", SQUARE, f"{SQUARE_FLAGS} --a-offset 0 --a-order col")


def test_an_offset_past_the_mark_keeps_the_order_of_raw_files():
    write_records("x", SQUARE)
    assert "--a-order col" in reads_as("x", SQUARE.T, f"{SQUARE_FLAGS} --a-offset 4")


def test_plain_raw_files():
    A.tofile("x")
    assert "the last 336 bytes" in reads_as("x", A[:7], f"{SQUARE_FLAGS} --a-offset 0")
    for values in (np.full((3, 7), 4, "i4"), np.zeros((3, 7))):  # which could pass for records
        values.tofile("x")
        assert not reads_as("x", values, f"--a-shape 3x7 --a-dtype {values.dtype}")
