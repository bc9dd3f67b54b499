"""The files of MATLAB, Octave, Julia and other programs give the arrays that those saved, or say why not."""

import bz2
import gzip
import json
import pickle
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from support.file_jobs import integers, run
from support.input_files import SQUARE, A, B, Z, any_size, as_if_large, folder, gives, reads_as, refuses  # noqa: F401

pytestmark = pytest.mark.usefixtures("folder")
CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "complex64": "single", "bool": "logical"}
NUMBERS = {
    "square": SQUARE,
    "single": A.astype("f4"),
    "z": Z,
    "c": Z.astype("c8"),
    "logical": A > 0,
    "row": A[:1],
    "empty": A[:0],
    "pages": integers(2, 3, 7),
    **{name: np.abs(A).astype(name) for name in ("uint8", "int16", "uint32", "int64")},
}


def column_major(values, fields=("real", "imag")):
    """As HDF5 sees the memory of a column-major language."""
    values = np.array(values.T, order="C")
    if values.dtype.kind == "c":
        return values.view([(field, values.real.dtype) for field in fields])
    return values.astype("u1") if values.dtype == bool else values


def sign(path, text):
    with open(path, "r+b") as file:
        file.write(text)


def save_matlab(path, arrays, user_block=512, **storage):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        for name, values in arrays.items():
            data = column_major(values) if values.size else np.uint64(values.shape)
            dataset = file.create_dataset(name, data=data, **storage)
            dataset.attrs["MATLAB_class"] = np.bytes_(CLASSES.get(values.dtype.name, values.dtype.name))
            if not values.size:
                dataset.attrs["MATLAB_empty"] = np.uint8(1)
    sign(path, b"MATLAB 7.3 MAT-file, Platform: GLNXA64, HDF5 schema 1.00 .".ljust(124) + b"\0\2IM")


def octave_variable(parent, name, type_):
    group = parent.create_group(name)
    group.attrs["OCTAVE_NEW_FORMAT"], group["type"] = np.uint8(1), np.bytes_(type_)
    return group


def save_octave(path, arrays):
    kinds = {"float64": "", "float32": "float ", "complex128": "complex ", "complex64": "float complex "}
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            kind = kinds.get(values.dtype.name, f"{values.dtype} ") + ("matrix" if values.ndim else "scalar")
            group = octave_variable(file, name, kind)
            group["value"] = column_major(values) if values.size else np.int64(values.shape)
            if not values.size:
                group.attrs["OCTAVE_EMPTY_MATRIX"] = np.uint8(1)


def save_jld2(path, arrays):
    with h5py.File(path, "w", userblock_size=512, libver="latest") as file:
        for name, values in arrays.items():
            file[name] = column_major(values, ("re", "im"))
    sign(path, b"HDF5-based Julia Data Format, version 0.2.0\0 (Julia 1.11.2 64-bit LE)\0")


SAVERS = {
    "v7.3.mat": save_matlab,
    "packed.mat": lambda path, arrays: save_matlab(path, arrays, 8192, compression="gzip"),
    "octave.h5": save_octave,
    "x.jld2": save_jld2,
    "v6.mat": scipy.io.savemat,
    "v7": lambda path, arrays: scipy.io.savemat(path, arrays, appendmat=False, do_compression=True),
}


@pytest.mark.parametrize("path", SAVERS)
@as_if_large
def test_every_numeric_class(any_size, path):
    SAVERS[path](path, NUMBERS)
    for name, values in NUMBERS.items():
        assert ("last two axes" in reads_as(f"{path}:{name}", values)) == (name == "pages")
    refuses(path, f"holds {len(NUMBERS)} arrays")
    SAVERS[path](path, {"only": SQUARE})
    reads_as(path, SQUARE)


@pytest.mark.parametrize("path", SAVERS)
def test_every_operand(path):
    a, b, c = (integers(7, 7, seed=seed) for seed in range(3))
    SAVERS[path](path, {"a": a, "b": b, "c": c, "row": c[:1], "column": c[:, :1], "two": np.full((1, 1), 2.0)})
    flags = f"--c {path}:c --bias {path}:row --a-scale {path}:column --b-scale {path}:row --d-scale {path}:two"
    gives(f"{path}:a {path}:b {flags}", 2 * (c[:, :1] * (a @ b) * c[:1] + c + c[:1]))


def test_octaves_scalars_and_containers():
    save_octave("x.h5", {"a": SQUARE, "s": np.array(3.0), "z": np.array(1 + 2j), "row": B[:1]})
    with h5py.File("x.h5", "r+") as file:
        fields = octave_variable(file, "record", "scalar struct").create_group("value")
        octave_variable(fields, "x", "matrix")["value"] = SQUARE.T
        octave_variable(file, "text", "sq_string")["value"] = np.int8([[97] * 7] * 7)
        octave_variable(file, "thin", "sparse matrix")["value/data"] = A
    reads_as("x.h5:a/value", SQUARE)
    reads_as("x.h5:record/value/x", SQUARE, "--a-scale 1")
    reads_as("A.npy", 3 * A, "--a-scale x.h5:s")
    gives("x.h5:z x.h5:row", (1 + 2j) * B[:1])
    refuses("x.h5", "a, record, record/value/x, row, s, text, thin, z;")
    for name, type_ in {"text": "sq_string", "thin/value/data": "sparse matrix", "record": "scalar struct"}.items():
        refuses(f"x.h5:{name}", type_)


def test_what_is_not_a_number_in_matlab_7_3():
    save_matlab("x.mat", {"record/a": SQUARE, "#refs#/a": A})
    with h5py.File("x.mat", "r+") as file:
        file["text"], file["table"], file["thin/data"] = np.uint16(SQUARE + 99), np.uint32(SQUARE + 99), A
        file["whole"], file["unmarked"] = column_major(Z).astype([("real", "i2"), ("imag", "i2")]), SQUARE
        classes = {"text": "char", "table": "table", "thin": "double", "record": "struct", "whole": "int16"}
        for name, kind in classes.items():
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        file["thin"].attrs["MATLAB_sparse"] = np.uint64(13)
    reads_as("x.mat:record/a", SQUARE)
    reads_as("x.mat:whole", Z)
    refuses("x.mat", "arrays: record/a, table, text, thin, unmarked, whole;")
    refuses("x.mat:unmarked", "the order of its axes is unknown")
    for name, kind in {"text": "char", "table": "table", "thin": "sparse", "thin/data": "sparse"}.items():
        refuses(f"x.mat:{name}", f"is a MATLAB {kind} array")


def test_older_matlab_files():
    thin = scipy.sparse.csc_matrix(A)
    others = {"char": "abcdefg", "struct": {"a": A}, "cell": np.array([A, 1], object), "sparse": thin}
    scipy.io.savemat("x.mat", others | {"mask": thin > 0, "z": Z})
    for kind in others:
        refuses(f"x.mat:{kind}", f"is a MATLAB {kind} array")
    refuses("x.mat:mask", "full(x)")
    Path("cut.mat").write_bytes(Path("x.mat").read_bytes()[:-8])
    refuses("cut.mat:z", "not a whole MATLAB file")
    scipy.io.savemat("v4.mat", {"a": SQUARE, "z": Z}, format="4")
    reads_as("v4.mat:a", SQUARE)
    reads_as("v4.mat:z", Z)


def test_doubles_that_matlab_stored_as_int8_are_doubles():
    scipy.io.savemat("x.mat", {"a": SQUARE.astype("i1")})
    with open("x.mat", "r+b") as file:
        file.seek(144)
        file.write(b"\6")  # the class double
    gives("x.mat x.mat", SQUARE @ SQUARE)


@pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
def test_no_result_is_written_into_the_file_of_a_column_major_program(saver):
    saver("x.h5", {"a": SQUARE})
    before = Path("x.h5").read_bytes()
    for output in ("x.h5", "x.h5:a/value", "x.h5:d"):
        refuses(f"x.h5:a B.npy -o {output}", "write to a new file" if h5py.is_hdf5("x.h5") else "could be lost")
    assert Path("x.h5").read_bytes() == before


@pytest.mark.parametrize("user_block", [512, 2048, 1 << 20])
def test_hdf5_is_known_behind_a_user_block(user_block):
    with h5py.File("x.data", "w", userblock_size=user_block) as file:
        file["a"] = SQUARE
    sign("x.data", b"1, 2, 3\n" * 64)
    reads_as("x.data", SQUARE)


HERMITIAN = SQUARE + SQUARE.T + 1j * (SQUARE - SQUARE.T)


@pytest.mark.parametrize(
    ("values", "symmetry", "pack"),
    [
        (SQUARE, "general", bytes),
        (A.astype(int), "general", gzip.compress),
        (Z, "general", bz2.compress),
        (A, "general", lambda text: text.replace(b"\n", b"\r\n") + b"\r\n"),
        (HERMITIAN.real, "symmetric", bytes),
        (HERMITIAN.imag, "skew-symmetric", gzip.compress),
        (HERMITIAN, "hermitian", bytes),
    ],
)
@as_if_large
def test_matrix_market(any_size, values, symmetry, pack):
    scipy.io.mmwrite("x.mtx", values, "a comment", symmetry=symmetry)
    text = Path("x.mtx").read_bytes()
    Path("x.mtx").write_bytes(pack(text))
    reads_as("x.mtx", values)
    Path("x.mtx").write_bytes(pack(b"".join(text.splitlines(keepends=True)[:-1])))
    refuses("x.mtx", "its header promises")


@pytest.mark.parametrize("entry", ["1,5", "1.0D+02", "1 2"])
def test_a_matrix_market_entry_is_never_read_in_part(entry):
    Path("x.mtx").write_text("%%MatrixMarket matrix array real general\n1 7\n" + "1\n" * 6 + f"{entry}\n")
    refuses("x.mtx", f"entry 7 is {entry!r}")


def test_without_scipy(monkeypatch):
    scipy.io.savemat("x.mat", {"a": A})
    scipy.io.mmwrite("x.mtx", A)
    scipy.io.netcdf_file("x.nc", "w").close()
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    for path in ("x.mat", "x.mtx", "x.nc"):
        refuses(path, "extra `scipy`")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1,2\n3,4\n", "ascii"),
        ("größe;b\r\n1,5;2,5\r\n", "utf-8-sig"),
        ("größe;b\r\n1,5;2,5\r\n", "cp1252"),
        ("1\t2\r\n3\t4", "utf-16"),
        ('"1","2"', "ascii"),
        (" 1.0E+00  2.0E+00\n" * 999, "ascii"),
    ],
    ids=range(6),
)
def test_text_is_refused_as_text(text, encoding):
    for path in ("x.csv", "x.dat", "x.npy"):
        Path(path).write_text(text, encoding)
        refuses(path, "is text, such as CSV, which distgemm does not read; convert it with numpy.save")
    refuses("A.npy B.npy --bias x.csv -o D.npy", "CSV")
    refuses("A.npy B.npy --b-scale x.csv -o D.npy", "CSV")
    refuses("x.dat --a-shape 1x1 --a-dtype f32 --a-offset 0", "not raw binary, but text")


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_files_are_refused(is_zip):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(7, 7)}, "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    refuses("pytorch_model.bin:w", "safetensors.torch.save_file")


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_sparse_matrices_are_refused(kind):
    scipy.sparse.save_npz("x.npz", scipy.sparse.coo_matrix(SQUARE).asformat(kind))
    for address in ("x.npz", "x.npz:data"):
        refuses(address, "load_npz(old).toarray()")


def test_other_files_are_refused_by_name():
    Path("x.zarr/a").mkdir(parents=True)
    Path("x.zarr/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    Path("x.zarr/a/.zarray").write_text('{"zarr_format": 2}')
    Path("model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": {"w": "1.safetensors"}}))
    Path("x.pkl").write_bytes(pickle.dumps(A))
    Path("x.nc").write_bytes(b"CDF\5" + bytes(44))
    Path("x.npy.gz").write_bytes(gzip.compress(Path("A.npy").read_bytes()))
    scipy.io.mmwrite("x.mtx", scipy.sparse.coo_matrix(A))
    for path, member in (("x.pt", "x/data.pkl"), ("x.zip", ".zarray")):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "")
    for address, message in {
        **dict.fromkeys(("x.zarr", "x.zarr/", "x.zarr:a", "x.zarr/a", "x.zip"), "is a Zarr store"),
        **dict.fromkeys(("model.safetensors.index.json", "model.safetensors.index.json:w"), "name that shard"),
        "x.pt": "is a PyTorch file",
        "x.pkl": "is a Python pickle",
        "x.nc": "nccopy",
        "x.npy.gz": "unpack it",
        "x.mtx": "mmread(old).toarray()",
    }.items():
        refuses(address, message)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant >= 112, reason="here quad precision is NumPy's long double")
def test_quad_precision_is_refused():
    quad = h5py.h5t.IEEE_F64LE.copy()
    quad.set_size(16)
    quad.set_precision(128)
    quad.set_fields(127, 112, 15, 0, 112)
    quad.set_ebias(16383)
    with h5py.File("x.h5", "w") as file:
        h5py.h5d.create(file.id, b"a", quad, h5py.h5s.create_simple(A.shape))
    Path("x.bin").write_bytes(bytes(16 * A.size))
    refuses("x.h5", "quad precision")
    for dtype in ("f64", "float128", "'real*16'", "quad", "complex256"):
        refuses(f"x.bin --a-shape 13x7 --a-dtype {dtype}", "quad precision")
    assert "offset" not in run("x.bin --a-shape 13x7 --a-dtype f64 B.npy -o D.npy", 2)
