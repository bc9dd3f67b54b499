"""Files that NumPy, h5py and safetensors wrote go in, and those libraries read what comes out."""

import json
import os
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file
from support.file_jobs import integers, run
from support.input_files import A, B, Z, any_size, folder, reads_as, refuses  # noqa: F401

from distgemm.outofcore import inputs

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("version", "order", "dtype"),
    [((1, 0), "F", ">f8"), ((2, 0), "C", ">f4"), ((3, 0), "F", "<f2"), ((1, 0), "C", ">c8"), ((1, 0), "F", ">i2")],
)
def test_npy(any_size, version, order, dtype):
    values = Z if "c" in dtype else A
    with open("x.NPY", "wb") as file:
        npy.write_array(file, values.astype(dtype, order), version)
    reads_as("x.NPY", values)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_are_promoted_to_float64(dtype):
    values = np.abs(A).astype(dtype)
    np.save("x", values)
    run("x.npy x.npy --trans-a T -o D.npy")
    assert_array_equal(np.load("D.npy"), values.T.astype(float) @ values, strict=True)


def test_int8_stays_and_takes_an_int32_addend():
    c = integers(13, 11).astype(np.int32) + 2**30
    np.savez("x", a=A.astype(np.int8), b=B.astype(np.int8), c=c)
    run("x.npz:a x.npz:b --c x.npz:c -o D.npy --verify")
    assert_array_equal(np.load("D.npy"), (A @ B).astype(np.int32) + c, strict=True)


@pytest.mark.parametrize("values", [np.full((2, 7), -(2**53) - 1), np.full((2, 7), 0.5, np.longdouble)])
def test_nothing_is_rounded_unasked(any_size, values):
    np.save("x", values)
    refuses("x.npy", "--type-a float64")
    run("x.npy B.npy -o D.npy --type-a double")
    np.testing.assert_allclose(np.load("D.npy"), values.astype(float) @ B)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(any_size, save):
    save("one.npz", A)
    save("two.npz", first=np.asfortranarray(Z), other=A.astype(">i4"))
    os.rename("two.npz", "two.NPZ")
    reads_as("one.npz", A)
    reads_as("two.NPZ:first", Z)
    reads_as("two.NPZ:other.npy", A)
    refuses("two.NPZ", "2 arrays: first, other; name one")
    refuses("two.NPZ:third", "no array named 'third', but first, other")


def test_damage_inside_an_npz_is_found():
    np.savez("x.npz", np.ones((4000, 7)))
    with open("x.npz", "r+b") as file:
        file.seek(100_000)
        file.write(b"\x01")
    refuses("x.npz", "CRC")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.save("x", np.array([[Trap()] * 7]))
    np.savez("x", np.array([[Trap()] * 7]))
    refuses("x.npy", "never unpickled")
    refuses("x.npz", "never unpickled")


@pytest.mark.parametrize(
    "keywords",
    [
        {"data": A},
        {"data": Z.astype(">c16")},
        {"data": A.astype("i2"), "chunks": (5, 3), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"data": Z.astype("c8"), "chunks": (13, 1), "compression": "lzf"},
        {"data": A, "external": [("outside.bin", 8, 10**4)]},
    ],
)
def test_hdf5(any_size, keywords):
    with h5py.File("x.H5", "w", userblock_size=512) as file:
        file.create_dataset("a:b/the name", **keywords)
    reads_as("x.H5", keywords["data"])
    reads_as("'x.H5:/a:b/the name'", keywords["data"])


def test_odd_hdf5_datasets(any_size):
    with h5py.File("far.h5", "w") as file:
        file["a"] = A
    with h5py.File("x.h5", "w") as file:
        file["pad"], file["misaligned"], file["scalar"], file["text"] = np.int8([1, 2, 3]), A, np.int16(2), [[b"a"]]
        file["pairs"] = Z.view([("real", "f8"), ("imag", "f8")])
        file["link"], file["nothing"] = h5py.ExternalLink("far.h5", "a"), h5py.Empty("f8")
        file.create_dataset("unwritten", A.shape, "f8", fillvalue=3)
        # Four bytes, but not float32's: the exponent has another bias.
        odd = h5py.h5t.IEEE_F32LE.copy()
        odd.set_ebias(120)
        file.create_dataset("odd", A.shape, odd)[...] = A
        layout = h5py.VirtualLayout(A.shape, "f8")
        layout[:] = h5py.VirtualSource("far.h5", "a", A.shape)
        file.create_virtual_dataset("virtual", layout)
    for name, values in {
        "misaligned": A,
        "pairs": Z,
        "link": A,
        "odd": A,
        "virtual": A,
        "unwritten": A * 0 + 3,
    }.items():
        reads_as(f"x.h5:{name}", values)
    reads_as("A.npy", 2 * A, "--a-scale x.h5:scalar")
    refuses("x.h5", "misaligned, nothing, odd, pad")
    refuses("x.h5:text", "does not multiply")
    refuses("x.h5:nothing", "shape")
    with h5py.File("y.h5", "w") as file:
        for name, source in {"nested": ("x.h5", "virtual"), "lacking": ("far.h5", "b")}.items():
            layout = h5py.VirtualLayout(A.shape, "f8")
            layout[:] = h5py.VirtualSource(*source, A.shape)
            file.create_virtual_dataset(name, layout)
        file.create_dataset("external", A.shape, "f8", external="outside.bin")[...] = A
    reads_as("y.h5:nested", A)
    reads_as("y.h5:external", A)
    refuses("y.h5:lacking", "far.h5:b, which is missing")
    os.truncate("outside.bin", 8)
    refuses("y.h5:external", "that file is shorter")
    os.remove("far.h5")
    refuses("y.h5:nested", "far.h5, which is missing")
    refuses("x.h5:virtual", "far.h5, which is missing")


def test_hdf5_without_h5py(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    refuses("A.npy B.npy -o D.h5", "extra `hdf5`")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "complex64", "int64"])
def test_safetensors(dtype):
    values = A.astype(dtype)
    save_file({"layer.0/weight": values, "other": np.int8([1])}, "x.SafeTensors", {"format": "pt"})
    reads_as("x.SafeTensors:layer.0/weight", values.astype(complex if "complex" in dtype else float))
    refuses("x.SafeTensors", "2 arrays: layer.0/weight, other")


@pytest.mark.parametrize(
    ("dtype", "order", "offset", "flags"),
    [
        ("f8", "C", 0, "--a-shape 13x7 --a-dtype double"),
        (">f4", "F", 4, "--a-shape 13,7 --a-dtype '>f32' --a-order F --a-offset 4"),
        (">i8", "F", 3, "--a-shape '(13, 7)' --a-dtype '>i8' --a-order col --a-offset 3"),
        ("c16", "C", 1024, "--a-shape 13X7 --type-a Z --a-offset 1KiB"),
        (ml_dtypes.bfloat16, "C", 0, "--a-shape 13x7 --a-dtype BF16"),
    ],
)
def test_raw(any_size, dtype, order, offset, flags):
    with open("x", "wb") as file:
        file.write(b"\xff" * offset + A.astype(dtype).tobytes(order) + b"\xff" * offset)
    reads_as("x", A + 0j if dtype == "c16" else A, flags)


def test_big_endian_bfloat16():
    A.astype(ml_dtypes.bfloat16).view("u2").astype(">u2").tofile("x.bin")
    reads_as("x.bin", A, "--a-shape 13x7 --a-dtype '>bf16'")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x.bin", "--a-shape and --a-dtype"),
        ("x.bin --a-shape 13x7", "needs both"),
        ("x.bin --a-shape 13x7 --a-dtype f32", "8 for each element"),
        ("x.bin --a-shape 14x7 --a-dtype f64", "cut short"),
        ("x.bin --a-shape 13x7 --a-dtype f8", "bits or bytes"),
        ("A.npy --a-shape 13x7 --a-dtype f64", "states its own shape"),
        ("A.npy --c-order col", "there is no --c"),
        ("A.npy:name", "leave out :name"),
        ("pipe", "not a regular file"),
        ("A.npy B.npy -o D.npz", "must be one of .npy"),
        ("A.npy B.npy -o D.h5 --out-order F", "row-major"),
        ("A.npy B.npy -o D.safetensors --type-d z", "no type for complex128"),
        ("A.npy B.npy -o nowhere/D.npy", "cannot write nowhere/D.npy"),
        ("A.npy B.npy -o D.npy --scratch nowhere", "not a folder"),
    ],
)
def test_refusals(line, message):
    A.tofile("x.bin")
    os.mkfifo("pipe")
    refuses(line, message)


def test_a_file_that_was_copied_as_text():
    save_file({"a": np.frombuffer(b"1234567\n" * 7).reshape(1, 7)}, "x.safetensors")
    for name, message in (("A.npy", "copied as text"), ("x.safetensors", "too long")):
        Path(name).write_bytes(Path(name).read_bytes().replace(b"\n", b"\r\n"))
        refuses(name, message)


def test_a_format_is_known_by_its_signature():
    with h5py.File("x.nc", "w") as file:
        file["a"] = A
    os.rename("A.npy", "12:30.data")
    reads_as("x.nc:a", A)
    reads_as("12:30.data", A)


def test_each_output_format():
    np.save("Z", np.stack([Z, 2 * Z]).astype("c8"))
    due = np.stack([Z @ B, 2 * Z @ B]).astype("c8")
    for output in ("D.NPY", "F.npy --out-order F", "D.HDF5", "D.safetensors", "D.raw", "F.bin --out-order col"):
        run(f"Z.npy B.npy --type-b s --verify -o {output}")
    with h5py.File("D.HDF5") as file:
        found = [file["D"][:], np.load("D.NPY"), np.load("F.npy"), load_file("D.safetensors")["D"]]
    found += np.fromfile("D.raw", "c8").reshape(due.shape), np.fromfile("F.bin", "c8").reshape(due.shape, order="F")
    for each in found:
        assert_array_equal(each, due, strict=True)
    assert np.load("F.npy").flags.fnc


@pytest.mark.parametrize(("dtype", "code"), [("bfloat16", "BF16"), ("float8_e4m3fn", "F8_E4M3")])
def test_narrow_results(dtype, code):
    due = (A @ B / 128).astype("f4").astype(dtype)
    for output in ("D.h5", "D.safetensors"):
        run(f"A.npy B.npy --alpha 0.0078125 --type-d {dtype} -o {output}")
    with open("D.safetensors", "rb") as file:
        ((_, tensor),) = safetensors.deserialize(file.read())
    assert (tensor["dtype"], tensor["shape"], tensor["data"]) == (code, [13, 11], due.tobytes())
    with h5py.File("D.h5") as file:
        assert_array_equal(file["D"][:] if code == "BF16" else file["D"][:].view(dtype).astype("f4"), due.astype("f4"))
    np.save("I", np.eye(11).astype(dtype))
    run(f"D.h5 I.npy -o E.npy --type-b {dtype} --type-d f32" + " --type-a e4m3" * (code != "BF16"))
    assert_array_equal(np.load("E.npy"), due.astype("f4"))


def test_an_hdf5_output_keeps_the_rest_of_its_file():
    with h5py.File("x.h5", "w") as file:
        file["in/a"], file["in/b"], file.attrs["note"] = A, B, "mine"
    for alpha in (1, 2):
        run(f"x.h5:in/a x.h5:in/b -o x.h5:out/d --alpha {alpha} --verify")
    for output, message in (
        ("x.h5", "3 arrays"),
        ("x.h5:in", "it is a group"),
        ("x.h5:in/a/d", "cannot make"),
        ("x.h5:/", "a group"),
    ):
        assert message in run(f"A.npy B.npy -o {output}", 2)
    with h5py.File("x.h5") as file:
        assert file.attrs["note"] == "mine"
        for name, due in {"in/a": A, "in/b": B, "out/d": 2 * A @ B}.items():
            assert_array_equal(file[name], due)


def test_a_safetensors_output_keeps_the_rest_of_its_file():
    tensors = {"a": A.astype("f4"), "b": B, "odd": np.int8([1, 2, 3]), "d": np.float16([1])}
    save_file(tensors, "x.safetensors", {"note": "mine"})
    run("x.safetensors:a x.safetensors:b -o x.safetensors:d --verify")
    np.testing.assert_equal(load_file("x.safetensors"), tensors | {"d": A @ B})
    assert safetensors.safe_open("x.safetensors", "np").metadata() == {"note": "mine"}


def test_a_damaged_container_is_kept_but_another_file_is_replaced():
    with open("x.h5", "wb") as file:
        file.write(b"\x89HDF\r\n\x1a\n and then nothing")
    refuses("A.npy B.npy -o x.h5:d", "remove it first")
    for name in ("y.h5", "y.safetensors"):
        A.tofile(name)
        run(f"A.npy B.npy -o {name}")
        run(f"{name} B.npy --trans-b T -o D.npy")
        assert_array_equal(np.load("D.npy"), A @ B @ B.T)


@pytest.mark.parametrize(("a", "b"), [((0, 7), (7, 3)), ((4, 0), (0, 3)), ((0, 2, 2), (2, 2))])
def test_empty_axes(a, b):
    np.savez("x", a=np.ones(a), b=np.ones(b))
    for output in ("D.npy", "D.h5", "D.safetensors"):
        run(f"x.npz:a x.npz:b --verify -o {output}")
    with h5py.File("D.h5") as file:
        for found in (np.load("D.npy"), file["D"][:], load_file("D.safetensors")["D"]):
            assert_array_equal(found, np.ones(a) @ np.ones(b), strict=True)


def write_header(file, shape):
    npy.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})


def test_a_header_that_promises_too_much_is_refused():
    huge = (10**12, 7)
    with open("x.npy", "wb") as file:
        write_header(file, huge)
    with open("vast.npy", "wb") as file:
        write_header(file, (0, 10**30))
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("x.npy")
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("x.npy")
        archive.filelist[0].file_size = 10**14
    header = json.dumps({"a": {"dtype": "F64", "shape": huge, "data_offsets": [0, 56 * 10**12]}}).encode()
    for name, length in (("x.safetensors", len(header)), ("long.safetensors", 2**62)):
        with open(name, "wb") as file:
            file.write(length.to_bytes(8, "little") + header)
    with h5py.File("x.h5", "w") as file:
        file["a"] = np.ones((1000, 7))
    os.truncate("x.h5", 9000)
    for name in ("x.npy", "x.npz", "bomb.npz", "x.safetensors"):
        refuses(name, "cut short")
    refuses("vast.npy", "too large")
    refuses("long.safetensors", "promises a header")
    refuses("x.h5", "truncated")


def test_what_cannot_fit_the_disk_or_the_memory_is_refused(monkeypatch):
    with open("tall.npy", "wb") as file:
        write_header(file, (10**8, 0))
    refuses("tall.npy tall.npy --trans-b T -o D.npy --type-d f16", "free; free some", 1)
    refuses("tall.npy tall.npy --trans-b T -o D.npy --type-d z", "the result has a shape that is too large")
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("wide", (2, 10**14), "f8", chunks=(2, 1000))
        file.create_dataset("one chunk", (2, 10**8), "f8", chunks=(2, 10**8), compression="gzip")
    refuses("x.h5:wide x.h5:wide --trans-b T -o D.npy", "another --scratch", 1)
    monkeypatch.setattr("distgemm.runtime.resources.available_host_bytes", lambda: 10**9)
    refuses("'x.h5:one chunk' 'x.h5:one chunk' --trans-b T -o D.npy", "smaller chunks", 1)


def test_an_input_that_needs_converting_is_decoded_once(monkeypatch):
    decoded, blocks = [], inputs.Input.blocks
    monkeypatch.setattr(
        inputs.Input, "blocks", lambda *given: (decoded.append(each[1].size) or each for each in blocks(*given))
    )
    values = integers(500, 400)
    np.savez_compressed("x", values)
    os.mkdir("scratch")
    assert run("x.npz x.npz --trans-a T -o D.npy --memory-limit 1MiB --scratch scratch")["parts"] > 4
    assert_array_equal(np.load("D.npy"), values.T @ values)
    assert sum(decoded) == values.size and not os.listdir("scratch")
