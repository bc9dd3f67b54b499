"""A new shape compiles nothing, and the kernel that is compiled for it later changes no bit."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
from support.local_products import LocalProduct, seen_through, small_integers
from support.scenarios import BF16

import distgemm as dg
from distgemm.backends.cuda.jit import background
from distgemm.backends.protocols import Frame
from distgemm.ir.operations import ApplyEpilog, Copy, Multiply, Queue
from distgemm.layout.indices import IndexSet, whole
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.precision import resolve_precision
from distgemm.problem.refs import Ref

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]
TYPES = [(each, each) for each in (np.float32, np.float64, np.complex64, np.complex128, np.float16, BF16)]
TYPES += (np.float16, np.float32), (BF16, np.float32)


@pytest.fixture(autouse=True)
def card(world):
    if world.size > 1 or not world.on_gpu:
        pytest.skip("needs one rank with a GPU")
    from distgemm.backends.cuda.card import current_card

    return current_card()


@pytest.fixture
def launchers():
    from distgemm.backends.cuda.kernels import launchers

    launchers._exact_kernel.cache_clear()
    return launchers


@pytest.fixture
def loads(monkeypatch):
    """The binaries that are loaded from now on."""
    from cupy.cuda import driver

    binaries, load = [], driver.moduleLoadData
    monkeypatch.setattr(driver, "moduleLoadData", lambda binary: binaries.append(binary) or load(binary))
    return binaries


def rough_values(random):
    """Values whose sums round, and a few that are special or underflow."""

    def draw(shape, dtype):
        parts = random.standard_normal((2, *shape))
        if shape[0] > 1:
            tiny = 1e-170 if dtype in (np.float64, np.complex128) else 1e-25
            parts[:, -1] *= tiny
            for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0):
                parts[(random.integers(2), 0, *random.integers(shape[1:]))] = special
        if dtype.kind != "c":
            return parts[0].astype(dtype)
        return np.moveaxis(parts, 0, -1).copy().view(complex)[..., 0].astype(dtype)

    return draw


class OnDevice:
    def __init__(self, product, alpha=1, beta=0, stream=0):
        import cupy

        self.arrays = {name: cupy.asarray(buffer.view(np.uint8)) for name, buffer in product.buffers.items()}
        self.dtype, self.frame = product.buffers["d"].dtype, Frame()
        self.frame.addresses = {name: array.data.ptr for name, array in self.arrays.items()}
        self.frame.alpha, self.frame.beta, self.frame.streams = alpha, beta, {Queue.COMPUTE: stream}
        cupy.cuda.runtime.deviceSynchronize()

    def after(self, launch):
        launch(self.frame)
        return self.arrays["d"].get().view(self.dtype)


def check_both_forms(seed, types, extents, bind, is_plain=False):
    """The generic kernel is right on integers, and the exact one has its bits on anything."""
    is_complex = np.dtype(types[0]).kind == "c"
    values = np.random.default_rng([seed, 1])
    product = LocalProduct(np.random.default_rng(seed), *types, extents, small_integers(values), is_plain)
    generic, exact = (bind(product.operation, is_planned) for is_planned in (False, True))
    scalars = (2 - 1j, 3j) if is_complex else (2, -3)
    np.testing.assert_array_equal(OnDevice(product, *scalars).after(generic), product.expected(*scalars))

    product = LocalProduct(np.random.default_rng(seed), *types, extents, rough_values(values), is_plain)
    for scalars in (1, 1), (0.3, -1.7), *[(0.7 - 0.1j, 1.1 + 0.3j)] * is_complex:
        first, later = (OnDevice(product, *scalars).after(launch).view(np.uint8) for launch in (generic, exact))
        np.testing.assert_array_equal(first, later)


@pytest.mark.parametrize("seed", range(96))
def test_both_small_kernels_give_the_same_bits(launchers, card, seed):
    random = np.random.default_rng([seed, 2])
    sides = random.choice([1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32], 3).tolist()
    if seed % 11 == 0:
        sides = [(45, 49, 1), (1, 44, 20), (3, 2, 200), (150, 5, 7)][seed % 4]
    extents = int(random.choice([2, 37, 523, 2051])), *sides
    check_both_forms(
        seed, TYPES[seed % 8], extents, lambda product, is_planned: launchers.bind_small(product, card, {}, is_planned)
    )


@pytest.mark.parametrize("seed", range(20))
def test_both_deep_kernels_give_the_same_bits(launchers, card, seed):
    if card.version != (9, 0):
        pytest.skip("needs a Hopper GPU")
    random = np.random.default_rng([seed, 3])
    extents = 4, *random.choice([1, 9, 33, 40, 70, 80], 2).tolist(), int(random.choice([300, 1027, 1040]))
    check_both_forms(
        seed,
        TYPES[2 + seed % 2],
        extents,
        lambda product, is_planned: launchers.bind_deep(product, card, is_planned),
        True,
    )


def test_a_repeated_call_gets_its_own_kernel_and_keeps_its_bits(world, launchers, monkeypatch, request):
    a, b, c = map(world.put, np.random.default_rng(0).standard_normal((3, 20011, 7, 7)))
    results = [dg.matmul(a, b, c, alpha=0.3, beta=1.7)]
    loads = request.getfixturevalue("loads")
    monkeypatch.setattr(background, "REPAID_AFTER_SECONDS", 0)
    for _ in range(3):
        results.append(dg.matmul(a, b, c, alpha=0.3, beta=1.7))
        background.wait()
    assert len(loads) == 1
    assert len({result.get().tobytes() for result in results}) == 1


def test_a_graph_outlives_the_change_of_kernel(launchers, card, monkeypatch, request):
    import cupy

    from distgemm.backends.cuda.driver import Module
    from distgemm.backends.cuda.jit.nvrtc import binary_for
    from distgemm.backends.cuda.kernels.small_generic import variant

    random, stream = np.random.default_rng(0), cupy.cuda.Stream(non_blocking=True)
    product = LocalProduct(random, np.float64, np.float64, (500, 5, 6, 7), small_integers(random), is_plain=True)
    launch, memory = launchers.bind_small(product.operation, card, {}, False), OnDevice(product, stream=stream.ptr)
    doomed = [Module(binary_for(variant(el.FLOAT64, el.FLOAT64).source, 10 * card.version[0] + card.version[1]))]
    loads = request.getfixturevalue("loads")
    monkeypatch.setattr(background, "REPAID_AFTER_SECONDS", 0)

    def captured():
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        launch(memory.frame)
        background.wait()
        launch(memory.frame)
        doomed.clear()  # as the garbage collector may at any time
        return stream.end_capture()

    graphs = [captured()]
    assert not loads
    launch(memory.frame)
    assert len(loads) == 1
    graphs.append(captured())
    for cache in (launchers._exact_kernel, launchers.compiled):
        cache.cache_clear()
    gc.collect()
    for graph in graphs:
        stream.synchronize()
        memory.arrays["d"].set(product.buffers["d"].view(np.uint8))
        cupy.cuda.runtime.deviceSynchronize()
        graph.launch(stream)
        stream.synchronize()
        np.testing.assert_array_equal(memory.after(lambda frame: None), product.expected(1, 0))


def test_twenty_thousand_shapes_load_nothing_and_keep_nothing(launchers, card, request):
    import cupy

    arrays, frame = cupy.ones((3, 4 * 28 * 28), np.float32), Frame()
    frame.addresses, frame.streams = {name: each.data.ptr for name, each in zip("abd", arrays)}, {Queue.COMPUTE: 0}
    sides = [(m + 1, n + 1, k + 1) for m, n, k in np.ndindex(28, 28, 27)]

    def run(some):
        for m, n, k in some:
            shapes = (4, m, k), (4, k, n), (4, m, n)
            product = Multiply(*(Ref(name, el.FLOAT32, View.dense(shape)) for name, shape in zip("abd", shapes)))
            launchers.bind_small(product, card, {}, False)(frame)

    run(sides[:20000:1000])
    loads, threads = request.getfixturevalue("loads"), threading.active_count()
    run(sides[:-2000])
    tracemalloc.start()
    try:
        run(sides[-2000:-1000])
        before = tracemalloc.get_traced_memory()[0]
        run(sides[-1000:])
        assert tracemalloc.get_traced_memory()[0] - before < 100_000
    finally:
        tracemalloc.stop()
    assert not loads and threading.active_count() <= threads
    assert (arrays[2] == 27).all()


def test_no_extent_or_stride_compiles_an_elementwise_kernel(card, request):
    from distgemm.backends.cuda.kernels.elementwise import bind_copy, bind_epilog

    precision = resolve_precision(el.FLOAT32, el.FLOAT32, None, dg.MatmulOptions())

    def bind(shape, order, parts):
        source, dest = Ref("a", el.FLOAT32, View.dense(shape, order)), Ref("d", el.FLOAT32, View.dense(shape))
        bind_copy(Copy(source, dest), Queue.COMPUTE, card)
        bind_epilog(ApplyEpilog(source, dest, accumulate=True, parts=parts), precision, Queue.COMPUTE, card)

    bind((5, 7), (0, 1), 1)
    loads = request.getfixturevalue("loads")
    bind((100, 200), (1, 0), 3)
    assert not loads


@pytest.mark.parametrize("walk", ["rows", "tiles", "tables", "many axes"])
def test_one_binary_copies_in_every_way(card, walk):
    import cupy

    from distgemm.backends.cuda.kernels.elementwise import bind_copy

    shape = (2, 3, 2, 3, 2, 2, 3, 2) if walk == "many axes" else (3, 130, 70)
    order = {"tiles": (2, 0, 1), "many axes": (7, 6, 5, 4, 3, 2, 1, 0)}.get(walk)
    source, indices = View.dense(shape, order), None
    values = np.arange(source.size, dtype=np.float32)
    expected = seen_through(values, source)
    if walk == "tables":
        rows = IndexSet(tuple(edge for i in range(1, 11) for edge in (i * i + i, i * i + 2 * i)))
        indices, expected = (whole(shape)[0], rows, whole(shape)[2]), expected[:, rows.members()]
    arrays, frame = {"a": cupy.asarray(values), "d": cupy.full(expected.shape, np.nan)}, Frame()
    frame.addresses, frame.streams = {name: each.data.ptr for name, each in arrays.items()}, {Queue.COMPUTE: 0}
    copy = Copy(Ref("a", el.FLOAT32, source), Ref("d", el.FLOAT64, View.dense(expected.shape)), indices)
    bind_copy(copy, Queue.COMPUTE, card)(frame)
    np.testing.assert_array_equal(arrays["d"].get(), expected)
