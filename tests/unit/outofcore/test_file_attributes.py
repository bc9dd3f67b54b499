"""What a file says beside its numbers (packing, missing values, complex pairs, scales) is honoured or refused."""

import h5py
import ml_dtypes
import numpy as np
import pytest
import scipy.io
from safetensors.numpy import save_file
from support.file_jobs import integers, run
from support.input_files import SQUARE, A, B, Z, any_size, as_if_large, folder, gives, reads_as, refuses  # noqa: F401

from distgemm.cli.commands import parser_for
from distgemm.cli.run import job_settings
from distgemm.outofcore.inputs import open_inputs

pytestmark = pytest.mark.usefixtures("folder")
NETCDF = ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"]
f4, i2, i1 = np.float32, np.int16, np.int8


def create_netcdf(format_, path="x.nc", rows=None):
    file = pytest.importorskip("netCDF4").Dataset(path, "w", format=format_)
    file.createDimension("i", rows)
    file.createDimension("j", 7)
    return file


@pytest.mark.filterwarnings("ignore:WARNING. valid_range not used")
@pytest.mark.parametrize("format_", NETCDF)
@as_if_large
def test_values_are_those_of_the_netcdf4_library(any_size, format_):
    cases = [
        ("i2", {"scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -999}),
        ("i2", {"scale_factor": f4(0.01), "add_offset": f4(5), "missing_value": i2([100, 101])}),
        ("i2", {"scale_factor": f4(0.1), "add_offset": 0.3, "valid_range": f4([0.5, 1.5])}),
        ("i4", {"scale_factor": f4(0.1), "valid_range": np.int32([-99, 99])}),
        ("i1", {"add_offset": 0.25}),
        ("i1", {"_Unsigned": "true"}),
        ("i2", {"_Unsigned": "true", "scale_factor": 0.5, "valid_max": i2(-1)}),
        ("i2", {"scale_factor": i2(3), "add_offset": i2(1)}),
        ("f4", {"scale_factor": f4(3), "_FillValue": np.nan}),
    ]
    with create_netcdf(format_, rows=None if format_ == "NETCDF3_CLASSIC" else 13) as file:
        for number, (dtype, attributes) in enumerate(cases):
            variable = file.createVariable(
                f"v{number}", dtype, ("i", "j"), fill_value=attributes.pop("_FillValue", None)
            )
            variable[:] = A
            variable.setncatts(attributes)
    np.save("I", np.eye(7))
    with pytest.importorskip("netCDF4").Dataset("x.nc") as file:
        for name, variable in file.variables.items():
            assert not np.array_equal(variable[:], A)
            gives(f"x.nc:{name} I.npy", variable[:].filled().astype(float))


@pytest.mark.parametrize("format_", NETCDF[:2])
@as_if_large
def test_a_missing_value_is_refused(any_size, format_):
    cases = {
        "fill": ("i2", -999, {"_FillValue": -999, "scale_factor": 0.01}),
        "nan": ("f4", np.nan, {"_FillValue": np.nan}),
        "listed": ("f4", 1e20, {"missing_value": f4([5e5, 1e20])}),
        "above": ("i2", 100, {"valid_range": i2([-99, 99])}),
        "below": ("f8", -100, {"valid_min": -99.0}),
        "most": ("i4", 100, {"valid_max": np.int32(99)}),
        "unsigned": ("i1", -128, {"_Unsigned": "true", "_FillValue": i1(-128)}),
        **{f"unwritten_{dtype}": (dtype, np.ma.masked, {}) for dtype in ("i2", "i4", "f4", "f8")},
    }
    with create_netcdf(format_, rows=13) as file:
        for name, (dtype, value, attributes) in cases.items():
            variable = file.createVariable(name, dtype, ("i", "j"), fill_value=attributes.pop("_FillValue", None))
            variable[:] = A
            variable[11, 5] = value
            variable.setncatts(attributes)
            assert np.argwhere(variable[:].mask).tolist() == [[11, 5]]
    for name in cases:
        refuses(f"x.nc:{name}", "missing value at (11, 5)")


@pytest.mark.parametrize("format_", NETCDF[:2])
def test_records_and_names_of_netcdf(format_):
    with create_netcdf(format_) as file:
        file.createVariable("größe", "i2", ("i", "j"))[:] = A
    reads_as("x.nc", A)
    with create_netcdf(format_) as file:
        file.createVariable("j", "f8", ("i", "j"))[:] = A
        file.createVariable("short", "f8", ("i", "j"))[:7] = SQUARE
    reads_as("x.nc:j", A)
    refuses("x.nc:short", "missing value")


def test_a_result_does_not_replace_a_netcdf_variable():
    with create_netcdf("NETCDF4", "x.h5") as file:
        file.createVariable("a", "i2", ("i", "j"))[:] = A
        file["a"].scale_factor = 0.5
    refuses("x.h5:a B.npy -o x.h5:a", "choose a new name")
    run("x.h5:a B.npy -o x.h5:d --verify")
    with pytest.importorskip("netCDF4").Dataset("x.h5") as file:
        np.testing.assert_array_equal(file["d"][:], A / 2 @ B)


def test_netcdf3_as_scipy_writes_it(any_size):
    with scipy.io.netcdf_file("x.nc", "w") as file:
        for name, extent in zip("ijk", (None, 7, 11)):
            file.createDimension(name, extent)
        for name, axes, values in (("a", "ij", A), ("b", "jk", B), ("c", "ik", A @ B), ("bias", "k", B[0])):
            variable = file.createVariable(name, "i4", tuple(axes))
            variable[:], variable.scale_factor, variable.add_offset = 2 * values - 6, np.float64(0.5), np.float64(3)
    gives("x.nc:a x.nc:b --c x.nc:c --bias x.nc:bias --b-scale x.nc:bias", A @ B * (B[0] + 1) + B[0])


def test_attributes_in_plain_hdf5(any_size):
    with h5py.File("x.h5", "w") as file:
        for name, attributes in {
            "packed": {"scale_factor": [0.25], "add_offset": 5, "_FillValue": i2(-999)},
            "wide": {"scale_factor": i2(1000)},
            "gap": {"missing_value": A[2, 3]},
            "worded": {"scale_factor": "0.25"},
            "several": {"scale_factor": np.ones(7)},
        }.items():
            file.create_dataset(name, data=A.astype(">i2"), chunks=(4, 3)).attrs.update(attributes)
        file["not_netcdf"] = np.full((2, 7), -32767, i2)
    assert "scale_factor 0.25, add_offset 5" in reads_as("x.h5:packed", A / 4 + 5)
    reads_as("x.h5:wide", A * 1000)
    reads_as("x.h5:not_netcdf", np.full((2, 7), -32767))
    refuses("x.h5:gap", "is its missing_value")
    refuses("x.h5:worded", "make that one number")
    refuses("x.h5:several", "make that one number")
    run("x.h5:packed B.npy -o x.h5:packed")
    gives("x.h5:packed B.npy --trans-b T", (A / 4 + 5) @ B @ B.T)


def pairs(values):
    return np.stack([values.real, values.imag], -1)


@pytest.mark.parametrize("storage", [{}, {"dtype": ">f8"}, {"chunks": (4, 2, 2, 1)}])
def test_complex_as_a_last_axis_of_two(any_size, storage):
    z = integers(9, 2, 2) + 1j * integers(9, 2, 2, seed=1)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("marked", data=pairs(z), **storage).attrs["__complex__"] = "1"
        file.create_dataset("unmarked", data=pairs(z), **storage)
        file.create_dataset("bias", data=pairs(z[0, 0])).attrs["__complex__"] = np.bytes_("1")
        file.create_dataset("odd", data=A).attrs["__complex__"] = 1
    assert not gives("x.h5:marked x.h5:marked --c x.h5:marked --bias x.h5:bias", z @ z + z + z[0, 0])
    assert not gives("x.h5:unmarked --a-dtype complex128 x.h5:marked --b-dtype z", z @ z)
    gives("x.h5:marked x.h5:unmarked --b-dtype c128 --c x.h5:unmarked --c-dtype c128", z @ z + z)
    assert "--a-dtype complex128 reads it as complex" in gives("x.h5:unmarked x.h5:unmarked", pairs(z) @ pairs(z))
    refuses("x.h5:unmarked --a-dtype complex64", "holds complex128")
    refuses("x.h5:odd", "does not end in an axis of 2")


@pytest.mark.parametrize("order", "CF")
def test_pairs_in_other_formats(any_size, order):
    np.save("x", pairs(Z).astype("f4", order))
    reads_as("x.npy", Z, "--a-dtype complex64")


@pytest.mark.parametrize(
    ("weight", "scale"),
    [
        ("w", "w_scale"),
        ("w", "w_scale_inv"),
        ("w", "weight_scale"),
        ("layers.0.up.weight", "layers.0.up.weight_scale"),
        ("layers.0.up.weight", "layers.0.up.scale_weight"),
    ],
)
def test_a_scale_beside_the_weight(weight, scale):
    w, scales = np.fmod(SQUARE, 8), 2.0 ** np.arange(-3, 4)[:, None]
    others = {"layers.1.up.weight_scale": f4([1]), "layers.0.up.input_scale": f4([1])}
    save_file({weight: w.astype(ml_dtypes.float8_e4m3fn), scale: f4(scales), **others}, "x.safetensors")
    weight, scale = f"x.safetensors:{weight}", f"x.safetensors:{scale}"
    assert not gives(f"A.npy {weight} --trans-b T --b-scale {scale}", A @ (w * scales).T)
    assert not gives(f"{weight} B.npy --a-scale {scale}", (w * scales) @ B)
    (note,) = gives(f"A.npy {weight} --trans-b T", A @ w.T).splitlines()
    assert f"--b-scale {scale}" in note
    # The shapes fit, but the scales would lie along k.
    refuses(f"A.npy {weight} --b-scale {scale} -o D.npy", "check --trans-b")
    refuses(f"{weight} B.npy --trans-a T --a-scale {scale} -o D.npy", "check --trans-a")


@pytest.mark.parametrize(("n", "k", "side"), [(300, 260, 128), (256, 256, 128), (130, 100, 128), (5, 257, 1)])
def test_block_scales_lie_along_the_weight_as_it_is_stored(any_size, monkeypatch, n, k, side):
    monkeypatch.setattr("distgemm.outofcore.product.economic_part", lambda shape, *rest: (129, 150))
    w, x = np.fmod(integers(n, k), 8), f4(np.fmod(integers(3, k, seed=1), 16))
    scales = np.arange(1, 1 + -(-n // side) * -(-k // 128), dtype=f4).reshape(-1, -(-k // 128)) / 4
    save_file({"weight": w.astype(ml_dtypes.float8_e4m3fn), "weight_scale_inv": scales}, "x.safetensors")
    np.savez("x", x=x, turned=x.T, other=scales.T)
    weight, scale = "x.safetensors:weight", "x.safetensors:weight_scale_inv"
    due = f4(x @ (w * scales.repeat(side, 0).repeat(128, 1)[:n, :k]).T)
    assert not gives(f"x.npz:x {weight} --trans-b T --b-scale {scale}", due)
    assert not gives(f"{weight} x.npz:turned --a-scale {scale}", due.T)
    if n != k and k > 128 and n < 300:
        refuses(f"x.npz:x {weight} --trans-b T --b-scale x.npz:other -o E.npy", "as it is stored")


@pytest.mark.parametrize("k", [257, 384])
def test_as_many_blocks_of_terms_as_lines(k):
    w, x = f4(np.fmod(integers(3, k), 8)), f4(np.fmod(integers(5, k, seed=1), 16))
    s = f4([[2, 3, 5]])
    by_blocks, by_lines = x @ (w * s.repeat(128, 1)[:, :k]).T, x @ w.T * s
    save_file({"w": w, "w_scale_inv": s, "t": w.T.copy(), "t_scale_inv": s.T.copy()}, "inv.safetensors")
    np.savez("x", x=x, turned=x.T, w=w, w_scale=s, t=w.T, row=s, column=s.T, flat=s[0], square=s.repeat(3, 0))
    for stored, as_b, as_a in ("w", "T", "N"), ("t", "N", "T"):
        weight, scale = f"inv.safetensors:{stored}", f"inv.safetensors:{stored}_scale_inv"
        assert not gives(f"x.npz:x {weight} --trans-b {as_b} --b-scale {scale}", by_blocks)
        assert not gives(f"{weight} x.npz:turned --trans-a {as_a} --a-scale {scale}", by_blocks.T)
    as_b = "x.npz:x x.npz:w --trans-b T --b-scale"
    refuses(f"{as_b} x.npz:w_scale -o E.npy", "and also one for each block")
    refuses("x.npz:w x.npz:turned --a-scale x.npz:row -o E.npy", "and also one for each block")
    refuses("x.npz:x x.npz:t --b-scale x.npz:column -o E.npy", "and also one for each block")
    assert "taken for the first" in gives(f"{as_b} x.npz:row", by_lines)  # as 0.1.0 reads it
    assert "taken for the first" in gives("x.npz:t x.npz:turned --trans-a T --a-scale x.npz:column", by_lines.T)
    for name, due in ("flat", by_lines), ("column", by_lines), ("square", by_blocks):
        assert "each block" not in gives(f"{as_b} x.npz:{name}", due)


def test_scales_in_other_files():
    np.savez("x", w=B, w_scale=B[:1].T, row=A[:, :1].T, turned=A.T)
    with h5py.File("x.h5", "w") as file:
        file["layer/w"], file["layer/w_scale"] = B, B[0]
    gives("A.npy x.npz:w --b-scale x.npz:w_scale", A @ B * B[0])
    gives("x.npz:turned B.npy --trans-a T --a-scale x.npz:row", A[:, :1] * A @ B)
    assert "--b-scale x.npz:w_scale" in gives("A.npy x.npz:w --b-scale 2", 2 * A @ B)
    assert "--b-scale x.h5:layer/w_scale" in gives("A.npy x.h5:layer/w", A @ B)


def test_only_a_changed_reading_has_a_decoding():
    """Resume records compare these words."""
    with h5py.File("x.h5", "w") as file:
        for name, attributes in {
            "plain": {},
            "checked": {"_FillValue": 1e30, "scale_factor": 1.0},
            "packed": {"scale_factor": f4(0.01)},
            "matlab": {"MATLAB_class": "double"},
        }.items():
            file.create_dataset(name, data=A).attrs.update(attributes)
    with scipy.io.FortranFile("x.bin", "w") as file:
        file.write_record(A)
    for address, decoding in {
        "x.h5:plain": "",
        "x.h5:checked": "",
        "x.h5:packed": "scale_factor 0.01",
        "x.h5:matlab": "column-major",
        "x.bin --a-shape 13x7 --a-dtype f64 --a-offset 4": "",
        "x.bin --a-shape 13x7 --a-dtype f64 --a-offset 0": "Fortran records from offset 0, column by column",
    }.items():
        options = parser_for(["run"]).parse_args(f"run {address} B.npy -o D.npy".split())
        assert open_inputs(job_settings(options, 1))["a"].stored.decoding == decoding
