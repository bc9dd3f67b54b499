"""distgemm.h and blasGEMMQuda against NumPy. test_hosts.py runs this on several ranks; with a GPU, on device arrays."""

import ctypes
import threading
import tracemalloc
from ctypes import byref, c_int64

import ml_dtypes
import numpy as np
import pytest
from c_library import (
    Functions,
    address,
    argument,
    constant,
    integers,
    layout,
    new_config,
    new_desc,
    scalar,
    transposed,
    type_number,
    vector,
)
from mpi4py import MPI
from support.groups import Stack
from support.memory import to_device, to_host

from distgemm.capi.structs import NO_COMM, GroupedDesc
from distgemm.quda import QudaBLASParam

pytestmark = pytest.mark.mpi
C, QUDA = Functions("libdistgemm.so"), Functions("libdistgemm_quda.so")
RANK, SIZE, WORLD = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, MPI.COMM_WORLD.py2f()
IS_LAST = RANK == SIZE - 1


def open_context(comm=WORLD, **fields):
    C.context_create(comm, new_config(**fields), byref(handle := c_int64()))
    return handle


@pytest.fixture(scope="module")
def context():
    yield (handle := open_context())
    C.context_destroy(byref(handle))


@pytest.fixture(scope="module")
def put(context):
    """Copies an array to where the back end computes."""
    C.context_info(context, None, None, byref(device := c_int64()))
    if device.value < 0:
        return np.array
    import cupy

    cupy.cuda.Device(device.value).use()
    return lambda array: to_device(np.array(array))


def random_layout(random, shape, names):
    """A layout, and this rank's indices along each axis."""
    kind, indices = random.choice(["replicated", "root", "sharded", "block_cyclic", "box"]), [*map(np.arange, shape)]
    axis, fields = random.integers(3), {}
    cuts = [0, *np.sort(random.integers(0, shape[axis] + 1, SIZE - 1)), shape[axis]]
    if kind == "root":
        fields["root"] = random.integers(SIZE)
        indices = indices if fields["root"] == RANK else [each[:0] for each in indices]
    elif kind == "sharded":
        fields = {"axis": constant(f"axis_{names[axis]}"), "sizes": (c_int64 * SIZE)(*np.diff(cuts))}
        indices[axis] = np.arange(cuts[RANK], cuts[RANK + 1])
    elif kind == "box":
        indices[axis] = np.arange(cuts[SIZE - 1 - RANK], cuts[SIZE - RANK])
        start = tuple(cuts[SIZE - 1 - RANK] * (each == axis) for each in range(3))
        fields = {"start": start, "shape": tuple(map(len, indices))}
    elif kind == "block_cyclic":
        grid = (1, SIZE) if axis else (SIZE, 1)
        fields = {"grid": grid, "block": tuple(random.integers(1, 4, 2)), "source": tuple(random.integers(grid))}
        for side in (0, 1):
            owners = (indices[side + 1] // fields["block"][side] + fields["source"][side]) % grid[side]
            indices[side + 1] = indices[side + 1][owners == RANK % grid[side]]
    return layout(kind, **fields), np.ix_(*indices)


def embed(desc, name, part, padding):
    """The part in a flat buffer of NaNs, with gaps that the descriptor is told of."""
    part = part.swapaxes(1, 2) if desc.order else part
    whole = np.full((len(part) + 1, part.shape[1] + padding, part.shape[2] + padding), np.nan, part.dtype)
    whole[1:, : part.shape[1], : part.shape[2]] = part
    for field, value in (
        (f"ld{name}", whole.shape[2]),
        (f"{name}_offset", whole[0].size),
        (f"{name}_stride", whole[0].size),
    ):
        setattr(desc, field, value)
    return whole


@pytest.mark.parametrize("seed", range(16))
def test_random_products(context, put, seed):
    random, dtype = np.random.default_rng(seed), np.dtype("fdFD"[seed % 4])
    (m, n, k), batch, ops = random.integers(1, 10, 3), random.integers(1, 4), random.choice([*"NTC"], 2)
    alpha, beta = (each + 5 for each in integers(random, (2,), dtype).tolist())
    fields = {f"trans_{x}": constant(f"op_{op}") for x, op in zip("ab", ops)} | {"order": random.integers(2)}
    desc = new_desc(dtype, m, n, k, batch_count=batch, alpha=scalar(alpha), beta=scalar(beta), **fields)
    extents, axes = (
        {"m": m, "n": n, "k": k},
        {"a": "mk" if ops[0] == "N" else "km", "b": "kn" if ops[1] == "N" else "nk"},
    )
    wholes, buffers, mine = {}, dict.fromkeys("abcd"), None
    for operand, name in enumerate("abcd" if seed % 3 else "abc"):
        rows, columns = axes.get(name, "mn")
        wholes[name] = integers(random, (batch, extents[rows], extents[columns]), dtype)
        own, mine = random_layout(random, wholes[name].shape, ("batch", rows, columns))
        setattr(desc, f"{name}_layout", own)
        buffers[name] = put(embed(desc, name, wholes[name][mine], RANK))
        C.local_shape(context, desc, operand, shape := (c_int64 * 3)())
        assert np.prod(shape[:]) == wholes[name][mine].size

    due = alpha * transposed(wholes["a"], ops[0]) @ transposed(wholes["b"], ops[1]) + beta * wholes["c"]
    if seed % 2:
        C.gemm(context, desc, *buffers.values(), None)
    else:
        C.plan_create(context, desc, *buffers.values(), byref(plan := c_int64()))
        C.plan_execute(plan, *buffers.values(), None, None, None)
        C.plan_destroy(byref(plan))
    np.testing.assert_array_equal(to_host(buffers[name]), embed(desc, name, due[mine], RANK))


def test_a_triangle(context, put):
    a, c = np.arange(12.0).reshape(3, 4), put(np.full((3, 3), -1.0))
    desc = new_desc(np.float64, 3, 3, 4, trans_b=constant("op_t"), fill=constant("fill_lower"))
    C.gemm(context, desc, x := put(a), x, c, None, None)
    np.testing.assert_array_equal(to_host(c), np.where(np.tri(3), a @ a.T, -1))


@pytest.mark.parametrize("seed", range(5))
def test_grouped_products(context, put, seed):
    stack = Stack(seed)
    columns = dict(zip("mnk", stack.extents)) | stack.fields
    fields = {name: address(column) for name, column in columns.items()}
    fields |= {f"trans_{role}": constant(f"op_{stack.trans[role]}") for role in "ab"}
    fields |= {"alpha": scalar(stack.alpha), "beta": scalar(stack.beta), "order": constant(f"order_{stack.order}")}
    desc = GroupedDesc(
        ctypes.sizeof(GroupedDesc), len(stack.owners), dtype=type_number(stack.dtype), blocking=1, **fields
    )
    a, b, c = map(put, stack.buffers.values())
    C.grouped_gemm(context, desc, a, b, c, None)
    np.testing.assert_array_equal(to_host(c), stack.expected())
    desc.k = None if IS_LAST else desc.k
    C.refuses("argument", "k is NULL", "grouped_gemm", context, desc, a, b, c, None)


def test_a_descriptor_that_is_changed_between_calls(context, put):
    """Equal bytes of a layout stand for other layouts, when the sizes that they point to or the extents change."""
    random, sizes = np.random.default_rng(3), (c_int64 * SIZE)()
    rows = layout("sharded", axis=constant("axis_m"), sizes=sizes)
    desc = new_desc(float, 0, 2, 3, a_layout=rows, d_layout=layout("box", start=(0, 0, 0), shape=(1, 0, 0)))
    for turn in range(4):
        sizes[:] = [(rank + turn) % 3 + turn for rank in range(SIZE)]
        desc.m, desc.a_offset, first = sum(sizes), turn, sum(sizes[:RANK])
        desc.d_layout.shape[:] = (1, desc.m, 2) if IS_LAST else (1, 0, 0)
        a, b, d = integers(random, (desc.m, 3), float), integers(random, (3, 2), float), np.full((desc.m, 2), np.nan)
        mine = np.concatenate([np.full(turn, np.nan), a[first : first + sizes[RANK]].ravel()])
        C.gemm(context, desc, put(mine), put(b), result := put(d), None, None)
        np.testing.assert_array_equal(to_host(result), a @ b if IS_LAST else d)


def test_a_plan_takes_other_pointers_scalars_and_overlaps(put):
    """On one rank, where repeated calls take a short path."""
    alone, random = open_context(NO_COMM), np.random.default_rng(0)
    memory = put(integers(random, (64 * 5,), float))
    C.plan_create(alone, new_desc(float, 3, 3, 3), memory, memory[64:], memory[128:], None, byref(plan := c_int64()))
    for i, j, at, alpha, beta in [(0, 64, 128, 1, 0), (64, 0, 192, 2, 0), (0, 64, 0, 1, 0), (1, 64, 3, 2, -1)] * 2:
        memory[:] = put(due := integers(random, memory.shape, float))
        a, b, c = (due[start : start + 9].reshape(3, 3) for start in (i, j, at))
        c[...] = alpha * a @ b + beta * c
        C.plan_execute(plan, memory[i:], memory[j:], memory[at:], None, scalar(alpha), scalar(beta), None)
        np.testing.assert_array_equal(to_host(memory), due)
    C.plan_explain(plan, byref(text := ctypes.c_char_p()))
    assert b"back end" in text.value
    C.context_destroy(byref(alone))
    C.refuses("argument", "plan .* has been destroyed", "plan_execute", plan, *[None] * 7)
    C.plan_destroy(byref(plan))


def test_partial_operands_a_forced_split_and_null_for_empty_parts(context, put):
    a, b, c = put([[RANK + 1.0, 2.0]]), put([[3.0], [4.0]]), put([[np.nan]])
    rows = layout("sharded", axis=constant("axis_m"))
    desc = new_desc(float, 1, 1, 2, a_layout=layout("partial"), d_layout=rows, split=(0, 0, 0, SIZE))
    C.plan_create(context, desc, a, b, None if RANK else c, None, byref(plan := c_int64()))
    C.plan_execute(plan, a, b, None if RANK else c, None, None, None, None)
    assert RANK or c[0, 0] == 3 * sum(range(SIZE + 1)) + 8 * SIZE
    desc.split[1] = 2
    C.refuses("argument", f"needs {2 * SIZE} ranks", "gemm", context, desc, a, b, c, None, None)
    C.gemm(context, new_desc(float, 1, 1, 0, beta=scalar(2)), None, None, c := put([3.0]), None, None)
    assert c[0] == 6


def test_a_tuned_split_adds_to_c_once(context, put):
    a, b, c = (np.random.default_rng(seed).integers(-9, 10, (48, 48)).astype(float) for seed in range(3))
    desc = new_desc(float, 48, 48, 48, beta=scalar(1), split=(constant("split_tune"), 0, 0, 0))
    C.gemm(context, desc, put(a), put(b), d := put(c), None, None)
    np.testing.assert_array_equal(to_host(d), a @ b + c)
    desc.split[1] = 2
    C.refuses("argument", "split", "gemm", context, desc, put(a), put(b), d, None, None)


def test_types_scales_and_an_epilog(context, put):
    random = np.random.default_rng(1)
    a, b = integers(random, (5, 8), np.int8), integers(random, (8, 3), ml_dtypes.bfloat16)
    rows, columns, bias = np.float32([1, 2, 4, 8, 16]), np.float32([2, 1, 3]), np.float16([7, -9, 5])
    kept = [put(each) for each in (bias, rows, columns, np.float64([0.5]))]
    vectors = dict(zip(("bias", "a_scale", "b_scale", "d_scale"), map(vector, kept)))
    types = {"a_dtype": type_number(a.dtype), "b_dtype": type_number(b.dtype), "d_dtype": type_number("float32")}
    desc = new_desc("float16", 5, 3, 8, **types, **vectors, epilog=constant("epilog_relu"), blocking=0)
    C.gemm(context, desc, x := put(a), y := put(b), None, d := put(np.full((5, 3), np.nan, np.float32)), None)
    C.synchronize(context)
    np.testing.assert_array_equal(to_host(d), np.maximum(a @ b.astype(float) * rows[:, None] * columns + bias, 0) / 2)
    C.refuses("argument", "d: the pointer is NULL", "gemm", context, desc, x, y, d, None, None)

    rounding = new_desc(float, 1, 1, 1, type_a=type_number("bfloat16"), compute_type=constant("compute_64f"))
    C.gemm(context, rounding, x := put([257.0]), x, d := put([0.0]), None, None)
    assert d[0] == 256 * 257


@pytest.mark.parametrize("fields", [{"reproducible": 1}, {"compute_type": constant("compute_emulated")}])
def test_plans_of_emulated_products(context, put, fields):
    random, alone = np.random.default_rng(2), open_context(NO_COMM)
    a, b, c = (put(np.zeros((7, 7))) for _ in range(3))
    for each in (context, alone):
        C.plan_create(each, new_desc(float, 7, 7, 7, **fields), a, b, c, None, byref(plan := c_int64()))
        for scale in (1, 2.0**40, 2.0**-40):
            x, y = integers(random, (2, 7, 7), float) * scale
            a[...], b[...] = put(x), put(y)
            C.plan_execute(plan, a, b, c, None, None, None, None)
            np.testing.assert_array_equal(to_host(c), x @ y)
    C.context_destroy(byref(alone))


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"struct_size": 8}, "struct_size is 8"),
        ({"dtype": 0}, r"dtype is 0.*2 \(float64\)"),
        ({"trans_a": ord("N")}, "trans_a is 78"),
        ({"m": -1}, "m must be at least 0"),
        ({"n": 1}, "disagree"),
        ({"lda": 1}, "lda is 1"),
        ({"b_offset": -1}, "b_offset"),
        ({"c_offset": 2**62}, "offset"),
        ({"algo": 118}, "algo is 118"),
        ({"blocking": 2}, "blocking"),
        ({"a_layout": layout("sharded", axis=9)}, "a_layout: axis is 9"),
        ({"bias": (None, 2, 2)}, "bias.data is NULL"),
        ({"b_layout": (0, 1)}, "b_layout: .* not its kind"),
    ],
)
def test_one_ranks_bad_descriptor_is_refused_on_all(context, put, fields, pattern):
    desc, a, c = new_desc(float, 2, 2, 2), put(np.ones(4)), put(np.zeros(4))
    for name, value in fields.items() if IS_LAST else ():
        setattr(desc, name, value)
    C.refuses("argument", f"(?=.*rank {SIZE - 1}).*{pattern}", "gemm", context, desc, a, a, c, None, None)
    C.refuses("argument", pattern, "plan_create", context, desc, a, a, c, None, byref(plan := c_int64(7)))
    assert not plan.value and not c.any()


def test_one_ranks_bad_pointers_and_settings_are_refused_on_all(context, put):
    desc, a, c = new_desc(float, 2, 2, 2), put(np.ones(5)), put(np.zeros(4))
    C.plan_create(context, desc, a, a, c, None, byref(plan := c_int64()))
    for bad, pattern in ((None, "b: the pointer is NULL"), (ctypes.c_void_p(address(a) + 4), "not aligned to 8")):
        C.refuses("argument", pattern, "plan_execute", plan, a, bad if IS_LAST else a, c, None, None, None, None)
    C.refuses("argument", "desc is NULL", "gemm", context, None if IS_LAST else desc, a, a, c, None, None)
    C.refuses("argument", "differs", "gemm", context, desc, a + RANK, a, c, None, None)
    for fields in ({"struct_size": 1}, {"backend": 3}, {"timeout": -1}, {"machine": b"/no/machine"}):
        config = new_config(**fields if IS_LAST else {})
        C.refuses("argument", next(iter(fields)), "context_create", WORLD, config, byref(c_int64()))
    C.plan_execute(plan, a, a, c, None, None, None, None)
    assert (c == 2).all()


def test_the_memory_limit(put):
    small, a = open_context(memory_limit=8), put(np.ones(64 * 64))
    desc = new_desc(float, 64, 64, 64, a_layout=layout("root"))
    C.refuses("memory", "limit", "gemm", small, desc, a, a, a.copy(), None, None)
    C.context_destroy(byref(small))


def test_operands_are_not_copied_and_any_thread_may_call():
    alone = open_context(NO_COMM, backend=constant("backend_cpu"), transport=constant("transport_mpi"))
    a, b, c = np.ones((1 << 18, 4)), np.ones((4, 4)), np.zeros((1 << 18, 4))
    thread = threading.Thread(target=C.gemm, args=(alone, new_desc(float, 1 << 18, 4, 4), a, b, c, None, None))
    tracemalloc.start()
    thread.start()
    thread.join()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (c == 4).all() and 0 < peak < a.nbytes / 2


@pytest.mark.gpu
def test_work_follows_what_was_queued_on_the_stream(context, put):
    import cupy

    a, b, c, slow = put(np.zeros((64, 64))), np.ones((64, 64)), put(np.zeros((64, 64))), put(np.ones((4096, 4096)))
    b, stream = put(b), cupy.cuda.Stream(non_blocking=True)
    C.plan_create(context, new_desc(float, 64, 64, 64, blocking=0), a, b, c, None, byref(plan := c_int64()))
    for value in (1, 2):
        cupy.cuda.Device().synchronize()
        with stream:
            for _ in range(50):
                slow += 1
            a.fill(value)
        C.plan_execute(plan, a, b, c, None, None, None, ctypes.c_void_p(stream.ptr))
        stream.synchronize()
        assert (c == 64 * value).all()


def quda_struct(size=112, is_unset=False, **fields):
    data = QudaBLASParam(**dict.fromkeys(["m", "n", "k", "lda", "ldb", "ldc"], 2) | fields, struct_size=size).to_bytes()
    return (2**64 - 2**31).to_bytes(8, "little") + data[8:] if is_unset else data


@pytest.fixture
def quda_setup():
    yield lambda comm, size=0, unit=0: QUDA.quda_setup(comm, ctypes.c_size_t(size), unit)
    QUDA.quda_setup(NO_COMM, ctypes.c_size_t(0), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("comm", [NO_COMM, WORLD], ids=["local", "distributed"])
def test_qudas_own_test_parameters_on_device_arrays(put, quda_setup, comm):
    quda_setup(comm)
    places = dict.fromkeys("mnk", 64) | dict.fromkeys(["lda", "ldb", "ldc"], 128) | {f"{x}_offset": 16 for x in "abc"}
    for number, dtype in enumerate(map(np.dtype, "fdFD")):
        drawn = np.random.default_rng(number).random((3, 16 + 20 * 64 * 128, 2)) @ [1, 1j]
        flats = (drawn if dtype.kind == "c" else drawn.real).astype(dtype)
        a, b, c = flats[:, 16:].reshape(3, 20, 64, 128)[..., :64].astype(np.clongdouble)
        alpha, beta = (1 + 2j, -3 + 1.5j) if dtype.kind == "c" else (1, -3)
        due, arrays = alpha * transposed(a, "T") @ transposed(b, "C") + beta * c, [*map(put, flats)]
        fields = {"trans_a": 1, "trans_b": 2, "alpha": 1 + 2j, "beta": -3 + 1.5j, "batch_count": 20}
        QUDA.library.blasGEMMQuda(*map(argument, arrays), 1, quda_struct(**fields, **places, data_type=number))
        result = to_host(arrays[2])[16:].reshape(20, 64, 128)[..., :64]
        assert np.linalg.norm(result - due) <= 10 * np.finfo(dtype).eps * np.linalg.norm(due)


def test_qudas_stride_units_and_struct_sizes(put, quda_setup, monkeypatch, capfd):
    fields = {"data_order": "col", "a_stride": 4, "b_stride": 4, "c_stride": 4, "batch_count": 2}
    a, b, both = (
        put(np.arange(1, 9, dtype="f")),
        put(np.arange(10, 90, 10, dtype="f")),
        [70, 100, 150, 220, 670, 780, 910, 1060],
    )

    def result(size, is_unset):
        QUDA.quda_gemm(a, b, c := put(np.zeros(8, "f")), 1, quda_struct(size, is_unset, **fields))
        return c.tolist()

    assert result(120, False) == [*both[:4], 0, 0, 0, 0]
    assert "DISTGEMM_QUDA_STRIDE_UNIT" in capfd.readouterr().err
    QUDA.refuses("argument", "struct_size is unset", "quda_gemm", a, b, a, 1, quda_struct(is_unset=True))
    monkeypatch.setenv("DISTGEMM_QUDA_STRUCT_SIZE", "120")
    monkeypatch.setenv("DISTGEMM_QUDA_STRIDE_UNIT", "elements")
    assert result(120, True) == both
    quda_setup(WORLD, 112, constant("stride_matrices"))
    assert result(112, True) == result(120, False) == [*both[:4], 0, 0, 0, 0]
    quda_setup(WORLD, 112, constant("stride_elements"))
    assert result(112, True) == both


def test_distributed_quda_calls_must_agree(put, quda_setup, monkeypatch):
    QUDA.refuses("argument", "struct_size is 7", "quda_setup", WORLD, ctypes.c_size_t(7 * IS_LAST), 0)
    quda_setup(WORLD)
    a, c, good = put(np.ones(4, "f")), put(np.zeros(4, "f")), quda_struct()
    QUDA.quda_gemm(a, a, c, 1, good)
    QUDA.refuses("argument", "differs", "quda_gemm", a + RANK, a, c, 1, good)
    QUDA.refuses("argument", "use_native", "quda_gemm", a, a, c, int(IS_LAST), good)
    QUDA.refuses("argument", "m must be at least 1", "quda_gemm", a, a, c, 1, quda_struct(m=0) if IS_LAST else good)
    QUDA.refuses("argument", "param is NULL", "quda_gemm", a, a, c, 1, None if IS_LAST else good)
    monkeypatch.setenv("DISTGEMM_QUDA_STRIDE_UNIT", "elements" if IS_LAST else "")
    QUDA.refuses("argument", "disagree on stride_unit", "quda_gemm", a, a, c, 1, good)
    assert (c == 2).all()
