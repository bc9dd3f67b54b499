"""distgemm.torch: gradients against one-process PyTorch, DTensors, and what is refused."""

import warnings

import numpy as np
import pytest

import distgemm as dg
from distgemm.runtime.adapters.torch_tensors import TORCH

pytestmark = pytest.mark.mpi


@pytest.fixture
def cases(world):
    if world.size > 2:
        pytest.skip("importing PyTorch on many ranks is slow; tests/long has them")
    pytest.importorskip("torch")
    from support import gradient_cases

    return gradient_cases


def test_gradients_of_random_products(world, cases):
    for seed in range(12 // world.size):
        cases.check_matmul(world, np.random.default_rng([world.size, seed]))


def test_gradients_of_contractions(world, cases):
    for seed, subscripts in enumerate(cases.SUBSCRIPTS):
        cases.check_einsum(world, np.random.default_rng(seed), subscripts)


def test_gradients_reach_through_views_and_chains(world, cases):
    random = np.random.default_rng(0)
    v = cases.Leaf(world, random, (7, 5), complex, ["cyclic"])
    x, whole = v.array(), v.whole
    result = cases.dgt.matmul(x[:, :3], cases.dgt.matmul(x[2:, :3].H, x[2:, 1:]), out_layout=dg.Sharded(0))
    expected = whole[:, :3] @ (whole[2:, :3].mH @ whole[2:, 1:])
    cases.check_backward(world, random, result.local, result.layout, expected, [v])


def test_what_has_no_gradient_is_refused(world, cases):
    x = cases.on_engine(world, np.ones((3, 3))).requires_grad_()
    for pattern, wrong in {
        "alpha requires": {"alpha": x.sum()},
        "a_scale is an array": {"a_scale": np.ones(3)},
    }.items():
        world.refuses(dg.UnsupportedError, pattern, cases.dgt.matmul, x, x, **(wrong if world.is_last else {}))
    relu = dg.MatmulOptions(epilog="relu")
    world.refuses(dg.UnsupportedError, "Partial", cases.dgt.matmul, x, x, out_layout=dg.Partial(), options=relu)
    world.refuses(dg.UnsupportedError, "fill", cases.dgt.matmul, x, x, options=dg.MatmulOptions(fill="lower"))
    twice = cases.dgt.matmul(x, x).sum(), x
    world.refuses(dg.UnsupportedError, "second derivatives", cases.torch.autograd.grad, *twice, create_graph=True)
    product = cases.dgt.matmul(x, y := x * 2)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_matmul_warns_once_that_it_drops_a_gradient(world, cases, monkeypatch):
    monkeypatch.setattr(TORCH, "has_warned", False)
    x = cases.on_engine(world, np.ones((3, 3))).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cases.dgt.matmul(x, x).sum().backward()
        with cases.torch.no_grad():
            dg.matmul(x, x)
        assert not [each for each in caught if "distgemm.torch" in str(each.message)]
        assert not dg.matmul(x, x).requires_grad and not dg.matmul(x, x).requires_grad
    assert [each.filename for each in caught if "distgemm.torch" in str(each.message)] == [__file__]


def test_dtensors(world, cases, tmp_path):
    if world.size == 1:
        pytest.skip("a mesh of one rank shards nothing")
    from torch.distributed.tensor import DeviceMesh, DTensor

    with cases.process_group(world, tmp_path):
        mesh, random = DeviceMesh("cpu", [0, 1]), np.random.default_rng(0)
        for placements in cases.placement_pairs(mesh)[1::3]:
            cases.check_dtensors(random, mesh, placements)
        x = DTensor.from_local(cases.torch.ones(2, 2), mesh)
        world.refuses(dg.UnsupportedError, "distgemm.torch.matmul", dg.matmul, x, x)
        world.refuses(dg.UnsupportedError, "no DTensor has", cases.dgt.matmul, x, x, out_layout=dg.Root())
        world.refuses(dg.ArgumentError, "contradicts", cases.dgt.matmul, x, x, a_layout=dg.Sharded(0))
        world.refuses(dg.ArgumentError, "what b is", cases.dgt.matmul, x, x.to_local() if world.is_last else x)
        half = DTensor.from_local(cases.torch.ones(2, 2), DeviceMesh("cpu", [0]))
        world.refuses(dg.ArgumentError, "the mesh has PyTorch's ranks", cases.dgt.matmul, half, half)
