"""Seeded damage to descriptors, options, layouts, files and variables gives the right result or a DistGemmError."""

import json
import os
from dataclasses import fields

import numpy as np
import pytest
from support.odd_values import ANYTHING, JSON_VALUES, NUMBERS, TEXTS, RowStats, damaged_bytes, damaged_fields, pick
from support.pieces import piece, pieces, random_layouts

import distgemm as dg
from distgemm.backends.cuda.cublaslt import tuning_cache
from distgemm.backends.cuda.jit import kernel_cache
from distgemm.cluster.machine import CPU_CORES
from distgemm.quda import QudaBLASParam, blas_gemm

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore")]
CASES = int(os.environ.get("FUZZ_CASES", "120"))
A, B = (np.random.default_rng(seed).integers(-3, 4, (4, 4)).astype(float) for seed in (1, 2))
FLAT = np.random.default_rng(3).integers(-9, 10, (3, 200)).astype(float)


@pytest.fixture
def randoms(world):
    """Each rank takes other cases, and each rank count too."""
    return [np.random.default_rng([world.size, world.rank, seed]) for seed in range(max(CASES // world.size, 30))]


@pytest.fixture
def tally(world):
    tally = RowStats()
    yield tally
    assert np.sum(world.gather((tally.results, tally.refusals)), axis=0).all()


def lone_context(**keywords):
    from mpi4py import MPI

    return dg.Context(MPI.COMM_SELF, **{"backend": "cpu", "transport": "mpi", **keywords})


@pytest.fixture
def alone():
    with lone_context() as context:
        yield context


def flat_product(desc):
    """What the descriptor means, an element at a time."""

    def places(x, rows, columns, item):
        slow, fast = (rows, columns) if desc.order == "row" else (columns, rows)
        ld, offset, stride = (getattr(desc, name) for name in (f"ld{x}", f"{x}_offset", f"{x}_stride"))
        ld = fast if ld is None else int(ld)
        start = int(offset or 0) + item * (ld * slow if stride is None else int(stride))
        table = np.array([[start + i * ld + j for j in range(fast)] for i in range(slow)], int).reshape(slow, fast)
        return table if desc.order == "row" else table.T

    def operand(x, rows, columns, item):
        is_plain = getattr(desc, f"trans_{x}") == "N"
        return FLAT["ab".index(x)][places(x, rows, columns, item) if is_plain else places(x, columns, rows, item).T]

    expected = FLAT[2].copy()
    for item in range(desc.batch_count if desc.m and desc.n else 0):
        product = operand("a", desc.m, desc.k, item) @ operand("b", desc.k, desc.n, item)
        where = places("c", desc.m, desc.n, item)
        beta = 1 if desc.beta is None else complex(desc.beta).real
        expected[where] = (complex(desc.alpha).real * product if desc.k else 0) + beta * FLAT[2][where]
    return expected


def check_flat_call(call, meaning):
    """A refusal writes nothing. Infinite scalars leave NaN wherever the order of operations puts it."""
    a, b, c = FLAT.copy()
    try:
        call(a, b, c)
    except dg.DistGemmError:
        assert (c == FLAT[2]).all()
        raise
    expected = flat_product(meaning())
    if (abs(expected) < 1e300).all():
        np.testing.assert_allclose(c, expected, rtol=1e-12, atol=1e-12 * abs(expected).max())
    assert (a == FLAT[0]).all() and (b == FLAT[1]).all()


def sound_sizes(random):
    sizes = {name: int(random.integers(1, 5)) for name in ("m", "n", "k", "batch_count")}
    sizes |= {f"ld{x}": int(random.integers(4, 7)) for x in "abc"} | {f"{x}_offset": random.integers(4) for x in "abc"}
    return sizes | {"alpha": 2, "beta": pick(random, (0, -3)), **{f"trans_{x}": pick(random, "NTC") for x in "ab"}}


def test_descriptors(randoms, tally, alone):
    for random in randoms:
        sound = sound_sizes(random) | {f"{x}_stride": pick(random, (None, 30)) for x in "abc"}
        given = damaged_fields(random, sound | {"order": pick(random, ("row", "col"))}, NUMBERS * 2 + ANYTHING)
        with tally.case(given):
            desc = dg.GemmDesc(**given)
            check_flat_call(lambda *arrays: dg.gemm(desc, *arrays, comm=alone), lambda: desc)  # noqa: B023


def quda_meaning(param):
    """QUDA's rule, with strides in matrices."""
    strides = {x: max(int(getattr(param, f"{x}_stride")), 1) for x in "abc"}
    shapes = {"a": (param.m, param.k), "b": (param.k, param.n), "c": (param.m, param.n)}
    given = {name: getattr(param, name) for name in sound_sizes(np.random.default_rng(0))}
    for x, shape in shapes.items():
        slow = shape[(getattr(param, f"trans_{x}", "N") != "N") != (param.data_order == "col")]
        given[f"{x}_stride"] = strides[x] * int(getattr(param, f"ld{x}")) * int(slow)
    given["batch_count"] = max(1, int(param.batch_count) // max(strides.values()))
    return dg.GemmDesc(**given, order=param.data_order)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_quda_struct(randoms, tally, alone, as_bytes):
    for random in randoms:
        given = sound_sizes(random) | {f"{x}_stride": int(random.integers(3)) for x in "abc"}
        given |= {"data_type": "D", "data_order": pick(random, (0, 1)), "struct_size": pick(random, (112, 120))}
        if as_bytes:
            given = damaged_bytes(random, QudaBLASParam(**given).to_bytes(), keeps_length=random.random() < 0.9)
        else:
            given = damaged_fields(random, given)
        with tally.case(given):
            param = QudaBLASParam.from_bytes(given) if as_bytes else QudaBLASParam(**given)
            check_flat_call(lambda *arrays: blas_gemm(*arrays, param, comm=alone), lambda: quda_meaning(param))  # noqa: B023
        with tally.case(given):
            data = (QudaBLASParam.from_bytes(given) if as_bytes else QudaBLASParam(**given)).to_bytes()
            assert QudaBLASParam.from_bytes(data).to_bytes() == data


def test_what_is_not_a_quda_struct():
    for value in [*ANYTHING, "x" * 112, [0] * 112, np.zeros(112)]:
        with pytest.raises(dg.ArgumentError):
            QudaBLASParam.from_bytes(value)


def test_options(randoms, tally, alone):
    types = ["f64", "F32", "half", "bf16", "e4m3", "int8", "int4", "int32", "Z", "c", np.float32, np.int64, complex]
    choices = {"compute_type": list(dg.ComputeType), "epilog": list(dg.Epilog), "algo": list(dg.GemmAlgo)}
    choices["max_workspace_bytes"] = [0, 1, 4096, 2**62]
    names = [field.name for field in fields(dg.MatmulOptions)]
    for random in randoms:
        given = {}
        for name in (pick(random, names) for _ in range(random.integers(1, 4))):
            sound = choices.get(name) or (types if "type" in name else [True, False])
            given[name] = pick(random, ANYTHING if random.random() < 0.25 else sound)
        with tally.case(given):
            options = dg.MatmulOptions(**given)
            result = dg.matmul(A.astype("f4"), B.astype("f4"), options=options, comm=alone)
            a = A.T if options.transpose_a or options.conjugate_transpose_a else A
            b = B.T if options.transpose_b or options.conjugate_transpose_b else B
            expected = np.maximum(a @ b, 0) if options.epilog != "default" else a @ b
            if result.dtype.name != "int4":  # which saturates
                loose = options.epilog == "gelu" or result.dtype.itemsize == 1
                np.testing.assert_allclose(result.astype(complex), expected, rtol=0.07 * loose, atol=0.2 * loose)


def test_layouts_and_splits(world, tally):
    """All ranks damage a layout in the same way, but each has its own Box."""
    for seed in range(max(CASES // world.size**2, 20)):
        random = np.random.default_rng([world.size, seed])
        sound = random_layouts(random, A.shape, world.size, ("root", "uneven", "cyclic", "box"))
        given = damaged_fields(random, vars(sound[world.rank]))
        role, mine = pick(random, ("a", "out", "src", "dst")), pieces(A, sound)[world.rank]
        split = pick(random, ("auto", "auto", "auto", pick(random, ANYTHING), {"m": pick(random, ANYTHING)}))
        with tally.case(sound[world.rank], given, role, split):
            layout = world.gather(built(sound[world.rank], given))[world.rank]
            if isinstance(layout, Exception):
                pytest.fail(repr(layout))
            if role in ("a", "src"):
                result = (
                    dg.matmul(mine, B, a_layout=layout, split=split)
                    if role == "a"
                    else dg.redistribute(mine, layout, dg.Replicated())
                )
                if all(world.gather(layout == sound[world.rank])):
                    world.equal(result, A @ B if role == "a" else A)
            else:
                result = (
                    dg.matmul(A, B, out_layout=layout, split=split)
                    if role == "out"
                    else dg.redistribute(A @ B, dg.Replicated(), layout)
                )
                if isinstance(layout, dg.Sharded) and isinstance(layout.axis, str):
                    layout = dg.Sharded("mn".index(layout.axis), layout.sizes)
                np.testing.assert_array_equal(result, piece(A @ B, layout, world.rank, world.size), strict=True)


def built(like, given):
    try:
        return type(like)(**given)
    except dg.DistGemmError:
        raise
    except Exception as error:  # which sharing would disguise as a DistGemmError
        return error


def check_context(**keywords):
    with lone_context(**keywords) as context:
        assert (dg.matmul(A, B, comm=context) == A @ B).all()


def test_machine_files(randoms, tally, tmp_path):
    path, sound = tmp_path / "machine.json", json.loads(CPU_CORES.to_json())
    for random in randoms:
        entries = damaged_fields(random, sound, JSON_VALUES)
        if random.random() < 0.3:
            entries["gemm_rates"] = damaged_fields(random, sound["gemm_rates"] | {"name": 1, "other": 1}, JSON_VALUES)
        data = json.dumps(entries).encode()
        path.write_bytes(damaged_bytes(random, data) if random.random() < 0.4 else data)
        with tally.case(path.read_bytes()):
            check_context(machine=path)


def test_a_contexts_keywords(tally):
    for name in ("backend", "transport", "device", "memory_limit", "timeout", "machine", "check_replicas"):
        for value in ANYTHING:
            with tally.case(name, value):
                if name != "backend" or str(value) != "auto":  # which would start a GPU
                    check_context(**{name: value})


def test_environment_variables(randoms, tally, monkeypatch):
    sound = {"BACKEND": "cpu", "TRANSPORT": "MPI", "MEMORY_LIMIT": "1.5e1 MiB", "TIMEOUT": "12.5"}
    for random in randoms:
        name = pick(random, list(sound))
        damaged = os.fsdecode(damaged_bytes(random, sound[name].encode()))
        text = str(pick(random, [sound[name], damaged, damaged, pick(random, NUMBERS + TEXTS)])).replace("\0", "")
        with monkeypatch.context() as patch, tally.case(name, text):
            for each, value in (sound | {name: text or sound[name]}).items():
                patch.setenv(f"DISTGEMM_{each}", value)
            check_context(backend="cpu" if text == "auto" else "auto", transport="auto")


def test_the_tuning_cache(randoms, tmp_path, monkeypatch):
    """A damaged entry is a miss, or at worst names a candidate that cuBLASLt did not offer."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuning_cache.save("key", (66, 1, 0))
    (path,) = tmp_path.rglob("*.json")
    sound, found = path.read_bytes(), set()
    for random in randoms:
        entries = json.dumps(damaged_fields(random, json.loads(sound), JSON_VALUES)).encode()
        path.write_bytes(pick(random, (entries, damaged_bytes(random, sound))))
        found.add(configuration := tuning_cache.load("key"))
        assert configuration is None or list(configuration) == json.loads(path.read_bytes())["configuration"]
    assert found >= {None, (66, 1, 0)}


def test_the_kernel_cache(randoms, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernel_cache.save("key", b"machine code")
    (path,) = tmp_path.rglob("*.bin")
    sound = path.read_bytes()
    assert (kernel_cache.load("key"), kernel_cache.load("another")) == (b"machine code", None)
    for random in randoms:
        path.write_bytes(entry := damaged_bytes(random, sound))
        assert entry == sound or kernel_cache.load("key") is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # not a folder
    kernel_cache.save("key", b"machine code")
    assert kernel_cache.load("key") is None


def test_a_quda_call_on_a_closed_context():
    with dg.Context(backend="cpu", transport="mpi") as context:
        param = QudaBLASParam(m=1, n=1, k=1, lda=1, ldb=1, ldc=1, data_type="D")
    with pytest.raises(dg.ArgumentError, match="closed"):
        blas_gemm(*FLAT.copy(), param, comm=context)
