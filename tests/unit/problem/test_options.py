"""Types, options and quantities as users write them."""

import ctypes
from dataclasses import FrozenInstanceError

import ml_dtypes
import numpy as np
import pytest

import distgemm as dg
from distgemm.problem import elements as el
from distgemm.problem.precision import resolve_precision
from distgemm.quantities import parse_bytes, parse_scalar
from distgemm.quda import QudaBLASParam


def test_quantities_as_people_write_them():
    assert [parse_bytes(x, "") for x in ("20GiB", "20 GB", "1.5k", 7, 2e9)] == [
        20 << 30,
        20 * 10**9,
        1536,
        7,
        2 * 10**9,
    ]
    assert [parse_scalar(x) for x in ("1+2i", "1+2j", "(1, 2)", "-0.5", "inf")] == [1 + 2j] * 3 + [-0.5, np.inf]
    for text in ("-1", "", "GiB", True):
        with pytest.raises(dg.ArgumentError):
            parse_bytes(text, "size")


def test_options_take_names_in_any_case_and_are_immutable():
    options = dg.MatmulOptions(compute_type="32F_Fast_TF32", epilog="GELU", algo="Algo2_tensor_op", type_d="BF16")
    assert options.compute_type is dg.ComputeType.COMPUTE_32F_FAST_TF32 and options.type_d == "bfloat16"
    assert (options.epilog, options.algo) == (dg.Epilog.GELU, dg.GemmAlgo.ALGO2_TENSOR_OP)
    with pytest.raises(FrozenInstanceError):
        options.blocking = False
    for field, value in [("algo", 0), ("algo", "algo18"), ("transpose_a", "N"), ("max_workspace_bytes", -1)]:
        with pytest.raises(dg.ArgumentError, match=field):
            dg.MatmulOptions(**{field: value})


@pytest.mark.parametrize(
    ("types", "fields", "nearest"),
    [
        ((el.FLOAT64, el.FLOAT64), {"compute_type": "32f"}, "'64f'"),
        ((el.BFLOAT16, el.BFLOAT16), {"compute_type": "16f"}, "'32f'"),
        ((el.FLOAT16, el.FLOAT16), {"compute_type": "32f_fast_tf32"}, "'32f'"),
        ((el.FLOAT32, el.FLOAT32), {"compute_type": "32i"}, "'32f'"),
        ((el.FLOAT32, el.FLOAT32), {"type_d": "int32"}, "float32"),
        ((el.INT8, el.INT8), {"type_d": "int4"}, "int8"),
        ((el.COMPLEX64, el.FLOAT32), {"type_d": "float32"}, "complex64"),
        ((el.INT8, el.INT8), {"reduce_type": "int8"}, "int32"),
        ((el.FLOAT32, el.FLOAT32), {"scale_type": "int32"}, "float32"),
        ((el.FLOAT16, el.FLOAT16), {"fast_accum": True}, "fast_accum=False"),
    ],
)
def test_other_combinations_name_the_nearest_that_works(types, fields, nearest):
    with pytest.raises(dg.UnsupportedError, match=f"(nearest|use).*{nearest}"):
        resolve_precision(*types, None, dg.MatmulOptions(**fields))


@pytest.mark.parametrize("size", [112, 120])
def test_the_quda_struct_matches_the_c_layout(size):
    class Complex(ctypes.Structure):
        _fields_ = (("real", ctypes.c_double), ("imag", ctypes.c_double))

    def ints(names):
        return [
            (name, ctypes.c_int) for name in names.split() if size == 120 or name not in ("blas_type", "inv_mat_size")
        ]

    leading = "blas_type trans_a trans_b m n k lda ldb ldc a_offset b_offset c_offset a_stride b_stride c_stride"
    fields = [("struct_size", ctypes.c_size_t), *ints(leading), ("alpha", Complex), ("beta", Complex)]
    c_type = type(
        "Param", (ctypes.Structure,), {"_fields_": fields + ints("inv_mat_size batch_count data_type data_order")}
    )
    values = dict(zip(leading.split()[1:], range(1, 15))) | {"batch_count": 20, "data_type": 3, "data_order": 1}
    c_struct = c_type(struct_size=size, alpha=Complex(1, 2), beta=Complex(-3, 1.5), **values)
    param = QudaBLASParam(struct_size=size, alpha=1 + 2j, beta=-3 + 1.5j, **values)
    assert param.to_bytes() == bytes(c_struct) and (param.trans_b, param.data_type) == ("C", "Z")
    c_struct.struct_size = -(2**31)
    assert QudaBLASParam.from_bytes(bytes(c_struct)) == param
    with pytest.raises(dg.ArgumentError, match="112 or 120"):
        QudaBLASParam.from_bytes(bytes(c_struct)[:100])


@pytest.mark.parametrize("type_", [el.E4M3, el.E5M2, el.BFLOAT16], ids=str)
def test_the_narrow_types_limits_are_those_of_ml_dtypes(type_):
    info = ml_dtypes.finfo(type_.dtype)
    known = type_.dtype.itemsize, info.nmant + 1, float(info.max), float(info.smallest_subnormal)
    assert (type_.size, type_.digits, type_.largest, type_.smallest) == known


def test_options_that_name_float64_differ_from_those_that_name_no_type():
    assert dg.MatmulOptions(type_d="float64") != dg.MatmulOptions() == dg.MatmulOptions(type_d=None)
