"""Long seeded runs on Arrays and gradients, which test_arrays_at_length.py starts on several ranks."""

import itertools

import numpy as np
import pytest
from ranks.conftest import world  # noqa: F401
from support.array_cases import check_product, check_views
from support.pieces import ALL_KINDS

pytestmark = pytest.mark.mpi


@pytest.fixture
def cases():
    pytest.importorskip("torch")
    from support import gradient_cases

    return gradient_cases


def test_views_and_products(world):  # noqa: F811
    for seed in range(100, 130):
        check_views(world, np.random.default_rng(seed))
        check_product(world, np.random.default_rng(seed))


def test_gradients_for_every_pair_of_layouts(world, cases):  # noqa: F811
    for seed, (left, right) in enumerate(itertools.product(ALL_KINDS, ALL_KINDS)):
        cases.check_matmul(world, np.random.default_rng(seed), ([left], [right]), may_be_vectors=False)
    for seed, subscripts in enumerate(cases.SUBSCRIPTS):
        cases.check_matmul(world, np.random.default_rng(100 + seed))
        cases.check_einsum(world, np.random.default_rng(seed), subscripts)


def test_dtensors(world, cases, tmp_path):  # noqa: F811
    from torch.distributed.tensor import init_device_mesh

    with cases.process_group(world, tmp_path):
        random = np.random.default_rng(0)
        for shape in (world.size,), (2, 2) if world.size == 4 else (1, world.size):
            mesh = init_device_mesh("cpu", shape)
            for placements in cases.placement_pairs(mesh)[:: 1 if mesh.ndim == 1 else 11]:
                cases.check_dtensors(random, mesh, placements)
