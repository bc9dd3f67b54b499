"""Index sets, views, options and the other plain values, against brute force or their sources."""

import ctypes
import json
from dataclasses import FrozenInstanceError, asdict
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import distgemm as dg
from distgemm.backends.cuda.cublaslt import tuning_cache
from distgemm.cluster.launcher import check_world, device_for, place_on_node
from distgemm.cluster.machine import H100_NODES, load_machine
from distgemm.layout.indices import IndexSet
from distgemm.layout.overlap import overlaps_itself
from distgemm.layout.strided_copies import strided_pieces
from distgemm.layout.view import View
from distgemm.outofcore.files.npy import open_npy
from distgemm.problem import elements as el
from distgemm.problem.precision import resolve_precision
from distgemm.quantities import parse_bytes, parse_scalar
from distgemm.quda import QudaBLASParam


def random_set(random):
    members = np.flatnonzero(random.random(random.choice([60, 600])) < random.random()).tolist()
    return IndexSet.of((i, i + 1) for i in members), members


def test_index_sets_agree_with_lists():
    random = np.random.default_rng(0)
    for _ in range(300):
        (x, xs), (y, ys) = random_set(random), random_set(random)
        both = sorted({*xs} & {*ys})
        assert (x & y).members().tolist() == both and (x & y) == IndexSet.of((i, i + 1) for i in both)
        assert x.positions(x & y).members().tolist() == [xs.index(i) for i in both]
        assert IndexSet.union([x, y]).members().tolist() == sorted({*xs, *ys})
        assert [i for n in range(7) for i in x.piece(n, 7).members()] == xs


def test_large_pieces_begin_on_tensor_core_boundaries():
    for extent, count in product((1000, 8191, 100_003), (2, 3, 7)):
        pieces = [IndexSet.span(0, extent).piece(i, count, 256) for i in range(count)]
        assert all(each.first % 16 == 0 and each.size < 1.13 * extent / count for each in pieces)


def test_block_cyclic_picks_become_a_few_strided_copies():
    own, other = IndexSet.cyclic(100_000, 32, 2, 1), IndexSet.cyclic(100_000, 256, 3, 2)
    common = own & other & IndexSet.span(777, 99_000)
    picks = own.positions(common), other.positions(common)
    pieces = strided_pieces(View.dense((own.size,)), picks[:1], View.dense((other.size,)), picks[1:])
    copied = sorted(pair for views in pieces for pair in zip(*(view.offsets() for view in views)))
    assert len(pieces) <= 6 and copied == list(zip(*(each.members().tolist() for each in picks)))


def test_self_overlap_agrees_with_listing_the_offsets():
    random = np.random.default_rng(0)
    for _ in range(1000):
        view = View(0, tuple(random.integers(1, 5, 3).tolist()), tuple(random.integers(-9, 14, 3).tolist()))
        assert overlaps_itself(view) == (len(set(view.offsets())) < view.size), view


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


@pytest.mark.parametrize(
    ("version", "supported", "peak"),
    [
        ((6, 1), "", 0),
        ((7, 0), "wmma fp16", 125),
        ((7, 5), "wmma fp16 int8 int4", 65),
        ((8, 0), "wmma fp16 bf16 tf32 fp64 int8 int4 sparsity", 312),
        ((8, 6), "wmma fp16 bf16 tf32 int8 int4 sparsity", 149.7),
        ((8, 9), "wmma fp16 bf16 tf32 fp8 int8 int4 sparsity transformer_engine", 362),
        ((9, 0), "wmma fp16 bf16 tf32 fp64 fp8 int8 sparsity transformer_engine", 989),
        ((10, 0), "wmma fp16 bf16 tf32 fp64 fp8 int8 sparsity transformer_engine", 2250),
        ((12, 0), "wmma fp16 bf16 tf32 fp8 int8 sparsity transformer_engine", 419),
    ],
)
def test_capabilities_match_the_data_sheets(version, supported, peak):
    card = dg.TensorCoreCapabilities.for_compute_capability(*version)
    assert {name.removesuffix("_supported") for name, value in asdict(card).items() if value is True} == {
        *supported.split()
    }
    assert card.peak_tflops == pytest.approx(peak, rel=0.01)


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


def test_a_machine_file_of_version_1_loads_and_damage_is_named(tmp_path):
    path = tmp_path / "machine.json"
    path.write_text(H100_NODES.to_json())
    assert load_machine(path) == H100_NODES and json.loads(path.read_text())["version"] == 1
    for change, message in [
        ({"version": 2}, "version 2"),
        ({"link_latency": -1}, "link_latency"),
        ({"gemm_rates": {}}, "fp8"),
    ]:
        path.write_text(json.dumps(json.loads(H100_NODES.to_json()) | change))
        with pytest.raises(dg.ArgumentError, match=message):
            load_machine(path)


def test_the_tuning_cache_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuning_cache.save("problem", (3, 1, 4))
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert (tuning_cache.load("problem"), tuning_cache.load("another")) == ((3, 1, 4), None)
    for damage in (
        b"",
        b"[]",
        b"\xff",
        entry.read_bytes()[:-2],
        entry.read_bytes().replace(b'"version": 1', b'"version": 9'),
    ):
        entry.write_bytes(damage)
        assert tuning_cache.load("problem") is None
    tuning_cache.save("problem", (1,))
    assert tuning_cache.load("problem") == (1,)


def test_a_ranks_gpu_follows_its_place_on_its_node(monkeypatch):
    nodes = ["first", "first", "second", "second"]
    assert [device_for(place_on_node(nodes, rank, True)[0], 4) for rank in range(4)] == [0, 1, 0, 1]
    assert device_for(place_on_node(nodes, 1, True)[0], 1) == 0
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("MPI_LOCALRANKID", "3")
    assert place_on_node(["first"], 0, is_whole_job=False)[0] == 3


def test_only_separate_one_rank_jobs_are_refused():
    with pytest.raises(dg.CommunicationError, match="--mpi"):
        check_world(1, {"SLURM_STEP_NUM_TASKS": "4"})
    check_world(1, {"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "4"})
    check_world(4, {"SLURM_STEP_NUM_TASKS": "4"})


def test_an_fp8_file_as_numpy_writes_it(tmp_path):
    values = np.arange(4).astype(el.E5M2.dtype)
    np.save(tmp_path / "a.npy", values)
    assert open_npy(tmp_path / "a.npy").map().tobytes() == values.tobytes()


@pytest.mark.parametrize("type_", [el.E4M3, el.E5M2, el.BFLOAT16], ids=str)
def test_the_narrow_types_limits_are_those_of_ml_dtypes(type_):
    info = ml_dtypes.finfo(type_.dtype)
    known = type_.dtype.itemsize, info.nmant + 1, float(info.max), float(info.smallest_subnormal)
    assert (type_.size, type_.digits, type_.largest, type_.smallest) == known
