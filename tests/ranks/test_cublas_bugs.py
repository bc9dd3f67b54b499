"""On a GPU, products keep clear of cuBLASLt's documented bugs. tests/unit has the table of cards and versions."""

import numpy as np
import pytest
from support.scenarios import BF16, E4M3

import distgemm as dg
from distgemm.cluster.cublas_bugs import BUGS

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]
BY_ID = {bug.id: bug for bug in BUGS}


@pytest.fixture
def context_with(world, monkeypatch):
    """Opens a context that takes its library to have one bug. It fills `ran` with the algorithms that it binds."""
    from distgemm.backends.cuda.cublaslt import descriptors as cublaslt

    if world.size > 1:
        pytest.skip("runs on one rank")
    runner = cublaslt.Descriptors.runner

    def open_context(bug, ran):
        def noting(descriptors, candidate):
            ld_bytes = max(each.ld * each.type.size for each in descriptors.signature.operands[:4] if each)
            ran.append((candidate.configuration[0], ld_bytes))
            return runner(descriptors, candidate)

        monkeypatch.setattr(cublaslt.Descriptors, "runner", noting)
        monkeypatch.setattr(cublaslt, "bugs_of", lambda card, version: (BY_ID[bug],) if bug else ())
        return dg.Context()

    return open_context


def operands(m, n, k):
    random = np.random.default_rng(0)
    return random.integers(-3, 4, (m, k)).astype(float), random.integers(-3, 4, (k, n)).astype(float)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("wide", ["a", "b", "out"])
def test_a_leading_dimension_of_two_gibibytes(world, context_with, wide, dtype):
    import cupy

    rows, ld, ran = 8, (2**31 + 256) // np.dtype(dtype).itemsize, []
    if cupy.cuda.runtime.memGetInfo()[0] < (rows + 2) * 2**31:
        pytest.skip("needs 20 GiB on the GPU")
    a, b = operands(*{"a": (rows, 264, 136), "b": (264, 136, rows), "out": (rows, 264, 136)}[wide])
    arrays = {"a": world.put(a, dtype), "b": world.put(b, dtype), "out": world.put(np.nan * (a @ b), dtype)}
    window = cupy.empty((rows, ld), dtype)[:, : arrays[wide].shape[1]]
    window[:] = arrays[wide]
    arrays[wide] = window
    with context_with("CUB-9572", ran) as context:
        dg.matmul(arrays["a"], arrays["b"], out=arrays["out"], options=dg.MatmulOptions(algo="algo0"), comm=context)
    world.equal(arrays["out"], a @ b)
    assert ran and not [each for each in ran if each[0] == 66 and each[1] >= 2**31]
    del arrays, window
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("algo", ["default", "algo0", "autotune"])
@pytest.mark.parametrize("dtype", [BF16, E4M3, np.float32])
def test_an_algorithm_that_is_ruled_out_never_runs(world, context_with, tmp_path, monkeypatch, dtype, algo):
    """The first context has no bug, so that it leaves its own choice in the tuning cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    a, b = operands(1024, 768, 512)
    options = dg.MatmulOptions(algo=algo, type_a=dtype, type_b=dtype)
    for bug in (None, "5807900"):
        out, ran = world.put(np.full((1024, 768), np.nan), np.float32), []
        with context_with(bug, ran) as context:
            dg.matmul(world.put(a, dtype), world.put(b, dtype), out=out, options=options, comm=context)
        world.equal(out, a @ b)
    assert ran and 66 not in [algorithm for algorithm, _ in ran]


def test_int8_is_widened_and_emulation_refused(world, context_with):
    a, b = (40 * each for each in operands(130, 70, 1000))
    with context_with("CUB-8874", []) as context:
        x, y = world.put(a, np.int8), world.put(b, np.int8)
        with dg.plan(x, y, comm=context) as plan:
            world.equal(plan(x, y), a @ b)
            assert "int8 is widened exactly to float64" in plan.explain()
        with pytest.raises(dg.UnsupportedError, match=r"install cuBLAS 13\.0\.2 or newer"):
            dg.matmul(world.put(a), world.put(b), options=dg.MatmulOptions(reproducible=True), comm=context)
