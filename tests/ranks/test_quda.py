"""`blas_gemm` against the results of QUDA's cuBLAS back end."""

import warnings

import numpy as np
import pytest
from support.memory import to_host

import distgemm as dg
from distgemm.quda import QudaBLASParam, blas_gemm

pytestmark = pytest.mark.mpi
ONE = {"m": 1, "n": 1, "k": 1, "lda": 1, "ldb": 1, "ldc": 1}
TWO = dict.fromkeys(ONE, 2) | {"data_order": "col", "a_stride": 4, "b_stride": 4, "c_stride": 4, "batch_count": 2}


@pytest.mark.parametrize(
    ("fields", "unit", "due", "warns"),
    [
        (ONE | {"batch_count": 3}, None, [10, 40, 90], False),
        (ONE | {"batch_count": 3, "a_stride": 0}, None, [10, 40, 90], False),
        (ONE | {"batch_count": 5, "a_stride": 2}, "matrices", [10, 60, 0], False),
        (TWO, None, [70, 100, 150, 220, 0, 0, 0, 0], True),
        (TWO, "elements", [70, 100, 150, 220, 670, 780, 910, 1060], False),
        (ONE | {"n": 2, "ldb": 2, "ldc": 2, "batch_count": 2}, None, [10, 20, 60, 80], False),
        (ONE | {"alpha": 2 + 5j}, None, [20], False),
    ],
)
def test_strides_and_batch_counts(world, fields, unit, due, warns):
    # The call is local, so the ranks may have different data.
    a, b = world.put(np.arange(1, 9) * (world.rank + 1), np.float32), world.put(np.arange(10, 90, 10), np.float32)
    c = world.put(np.zeros(len(due), np.float32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        blas_gemm(a, b, c, QudaBLASParam(**fields), stride_unit=unit)
    world.equal(c, np.multiply(due, world.rank + 1))
    assert any("'matrices'" in str(each.message) and "'elements'" in str(each.message) for each in caught) == warns


@pytest.mark.parametrize("data_type", range(4))
def test_qudas_own_test_parameters(world, data_type):
    dtype, random = np.dtype("fdFD"[data_type]), np.random.default_rng(data_type)
    drawn = random.random((3, 16 + 20 * 64 * 128)) + 1j * random.random((3, 16 + 20 * 64 * 128))
    a, b, c = (drawn if dtype.kind == "c" else drawn.real).astype(dtype)
    places = dict.fromkeys("mnk", 64) | dict.fromkeys(["lda", "ldb", "ldc"], 128) | {f"{x}_offset": 16 for x in "abc"}
    param = QudaBLASParam(
        trans_a=1, trans_b=2, alpha=1 + 2j, beta=-3 + 1.5j, batch_count=20, data_type=data_type, **places
    )

    def matrices(flat):
        return flat[16:].reshape(20, 64, 128)[..., :64].astype(np.clongdouble)

    alpha, beta = (1 + 2j, -3 + 1.5j) if dtype.kind == "c" else (1, -3)
    result = to_host(blas_gemm(world.put(a), world.put(b), world.put(c), param, comm=world.comm))
    mine = slice(world.rank, None, world.size)
    due = alpha * matrices(a)[mine].swapaxes(1, 2) @ matrices(b)[mine].swapaxes(1, 2).conj() + beta * matrices(c)[mine]
    assert np.linalg.norm(matrices(result)[mine] - due) <= 10 * np.finfo(dtype).eps * np.linalg.norm(due)


def test_bad_parameters(world):
    flat = np.ones(4, np.float32)
    for fields, pattern in [
        ({"m": 0}, "m must be at least 1"),
        ({"a_stride": -1}, "a_stride"),
        ({"k": 2}, "lda is 1"),
        ({"data_type": "D"}, "float64"),
    ]:
        param = QudaBLASParam(**ONE | (fields if world.is_last or "k" in fields else {}))
        world.refuses(dg.ArgumentError, pattern, blas_gemm, flat, flat, flat.copy(), param, comm=world.comm)


def test_strides_count_this_ranks_own_matrices(world):
    a, b = np.arange(12.0 * world.size).reshape(2, -1, 3), np.arange(12.0).reshape(2, 3, 2)
    mine, c, rows = world.shard(a, 1), world.put(np.zeros(8)), dg.Sharded("m")
    param = QudaBLASParam(m=2 * world.size, n=2, k=3, lda=3, ldb=2, ldc=2, batch_count=2, data_type="D")
    blas_gemm(mine.copy(), world.put(b), c, param, comm=world.comm, a_layout=rows, out_layout=rows)
    world.equal(c.reshape(2, 2, 2), to_host(mine) @ b)
