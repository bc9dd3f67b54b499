"""The arithmetic and indexing of guard.cu and residues.cu, compiled for the host, against NumPy's on a GPU's programs.

The kernels' threads are independent, so a loop can stand for the grid. This says nothing about a GPU or cuBLASLt.
"""

import numpy as np
import pytest
from support.hard_inputs import hard_operands
from support.host_cuda import independent_threads
from support.memory import poisoned

from distgemm.backends.host import array_maker
from distgemm.backends.kernel_list import rules_for
from distgemm.backends.protocols import Frame, KernelConfig
from distgemm.cluster.machine import H100_NODES
from distgemm.emulation.error_bound import Field
from distgemm.emulation.kernels.cpu import bind
from distgemm.emulation.kernels.cuda import design
from distgemm.emulation.moduli import NONFINITE_MARK, Exactness
from distgemm.emulation.operations import CrtReconstruct, ExactMultiply, Rounding, RowScales, RowStats
from distgemm.emulation.problem import residue_precision
from distgemm.emulation.tiling import Tiling
from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import resolve_precision
from distgemm.problem.refs import Ref


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    run = independent_threads(tmp_path_factory.mktemp("kernels"))

    def launch(operation, frame):
        source, words, blocks, launches = design(operation)
        for places in launches:
            for word, buffer, offset in places:
                words[word] = frame.addresses[buffer] + offset
            run(source, words, blocks)

    return launch


def in_numpy(operation, frame):
    bind(operation, 1 << 20)(frame)


def placed(frame, name, array):
    frame.addresses[name] = array.ctypes.data
    type_ = el.opaque_type(array.dtype) if array.dtype == np.int64 else el.element_type(array.dtype)
    return Ref(name, type_, View(0, array.shape, tuple(stride // array.itemsize for stride in array.strides)))


@pytest.mark.parametrize(("dtype", "order"), [(np.float32, "C"), (np.complex128, "F")])
def test_the_guards_sums_and_their_judgement(on_host, dtype, order):
    kinds = "range 4", "subnormal", "near overflow", "sparse", "zero lines"
    values = np.array([hard_operands(kind, dtype, 3, 1, 4200)[0] for kind in kinds], order=order)
    values[0, 1, 5:8] = np.inf, np.nan, -np.inf

    def tables(launch):
        frame, table = Frame(), np.zeros((len(Field), 5, 3), np.int64)
        for is_second in (False, True):
            launch(RowStats(placed(frame, "a", values), placed(frame, "table", table), is_second), frame)
        norms, spread = poisoned((15,), float), np.zeros(5)
        arrays = {"table": table.reshape(-1, 15), "norms": norms, "spread": spread}
        launch(RowScales(*(placed(frame, *each) for each in arrays.items()), 4200), frame)
        return table, norms, spread

    expected = tables(in_numpy)
    assert expected[0][Field.NONFINITE].sum() == 3 and expected[0][Field.SQUARES :, 0].all() and expected[2].all()
    np.testing.assert_equal(tables(on_host), expected)


@pytest.mark.parametrize(
    ("type_a", "type_b", "kind", "exactness", "in_planes"),
    [
        (np.float32, np.float32, "subnormal", Exactness(30), False),
        (np.float64, np.float64, "near overflow", Exactness(74), False),
        (np.complex128, np.complex128, "normal", Exactness(58, has_nonfinite=True), False),
        (np.complex64, np.float32, "positive", Exactness(30), True),
        (np.float64, np.float64, "scaled terms", Exactness(162), False),
    ],
)
def test_residues_and_rebuilding(on_host, type_a, type_b, kind, exactness, in_planes):
    a, b = hard_operands(kind, type_a, 6 * 19, 21, 37)
    a, b = a.reshape(2, 3, 19, 37), np.array([b, b[::-1]] if type_a is type_b else [b.real, b.imag])[:, None]
    a_norms, b_norms = (np.frexp(abs(x).max(axis, keepdims=True))[1] + 3.0 for x, axis in ((a, -1), (b, -2)))
    if exactness.has_nonfinite:
        a[1, 1, 2, 3], a_norms[1, 1, 2] = np.inf, NONFINITE_MARK + 1
    precision = resolve_precision(*map(el.element_type, (type_a, type_b)), None, MatmulOptions(reproducible=True))

    def result(launch):
        frame, d = Frame(), poisoned((2, 3, 21, 19), precision.sums.dtype).swapaxes(-1, -2)
        arrays = {"a": a, "b": np.broadcast_to(b, (2, 3, 37, 21)), "x": np.broadcast_to(a_norms, d.shape)}
        refs = [placed(frame, *each) for each in (arrays | {"y": np.broadcast_to(b_norms, d.shape)}).items()]
        refs[0] = refs[0]._replace(conjugated=a.dtype.kind == "c")
        sums = poisoned((exactness.planes, *d.shape), el.narrowest_holding(precision.sums, el.FLOAT64).dtype)
        planes, target = tuple(placed(frame, str(i), x) for i, x in enumerate(sums)), placed(frame, "d", d)
        product = ExactMultiply(
            *refs, exactness, precision.sums, **({"planes": planes} if in_planes else {"dest": target})
        )
        tiling = Tiling(
            product,
            rules_for(H100_NODES, KernelConfig(None, MatmulOptions(), {}, residues=residue_precision(True))),
            300_000,
        )
        packed = poisoned((tiling.need,), np.int8)
        placed(frame, "packed", packed)
        last = [CrtReconstruct(exactness, planes, Rounding(target, *refs[2:]))] * in_planes
        for operation in tiling.operations() + last:
            if isinstance(operation, Multiply):
                x, y, z = (
                    array_maker(ref.view, ref.type)(packed.ctypes.data)
                    for ref in (operation.a, operation.b, operation.dest)
                )
                z[...] = x.astype(float) @ y
            else:
                launch(operation, frame)
        return d

    expected = result(in_numpy)
    assert result(on_host).tobytes() == expected.tobytes()
    finite = np.isfinite(a).all(axis=-1)
    x, y = np.nan_to_num(a.conj(), posinf=0).astype(np.clongdouble), b.astype(np.clongdouble)
    assert (abs(expected - x @ y) <= 8 * np.finfo(type_a).eps * abs(x) @ abs(y))[finite].all()
