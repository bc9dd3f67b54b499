"""The arithmetic and indexing of blocks.cu, compiled for the host. This says nothing about a GPU."""

import numpy as np
import pytest
from support.groups import Stack
from support.host_cuda import independent_threads
from support.scenarios import exact

import distgemm as dg
from distgemm.grouped.kernels.cuda import design


@pytest.mark.parametrize("first_seed", [0, 3, 5], ids=["float64", "complex64", "bfloat16"])
def test_products_and_copies(tmp_path, monkeypatch, first_seed):
    run, kinds = independent_threads(tmp_path), set()

    def bind(operation, precision, *_):
        found = design(operation, precision, None)
        (grid,) = found.grids
        kinds.add(type(operation).__name__)

        def launch(frame):
            words = found.words(grid, found.table.ctypes.data)
            found.operands.setter(words)(frame)
            run(grid.source, np.frombuffer(words), grid.blocks)

        return launch

    monkeypatch.setattr("distgemm.grouped.kernels.cpu.bind", bind)
    with dg.Context(backend="cpu") as context:
        for seed in range(first_seed, 90, 6):
            stack = Stack(seed, extents=(0, 1, 3, 16, 17, 35))
            a, b, c = stack.buffers.values()
            # In one buffer with A, the result is made in the workspace and then copied.
            both = np.concatenate([c, a])
            a, c = (both[len(c) :], both) if seed % 4 < 2 else (a, both)
            dg.gemm(stack.desc, a, b, c, comm=context)
            np.testing.assert_array_equal(exact(c[: -len(a)]), exact(stack.expected()), f"seed {seed}")
    assert kinds == {"MultiplyBlocks", "CopyBlocks"}
