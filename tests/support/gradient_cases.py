"""Random calls of distgemm.torch, with gradients checked against one-process PyTorch. All ranks draw alike."""

import itertools
import os
from contextlib import contextmanager

import numpy as np
import torch

import distgemm as dg
import distgemm.torch as dgt
from support.array_cases import whole_numbers
from support.pieces import ALL_KINDS, piece, pieces, random_layouts

SUBSCRIPTS = "abc,cbd->da", "...ij,...jk->...ik", "ii,ij->j", "ij,k->ik", "ij,jk,kl->li", "ij,ij->", "iij->ji"


def on_engine(world, values):
    return torch.tensor(values, device=f"cuda:{world.context.device}" if world.on_gpu else "cpu")


def assert_close(tensor, expected):
    torch.testing.assert_close(tensor.detach().cpu(), torch.as_tensor(expected).detach(), rtol=1e-11, atol=1e-9)


class Leaf:
    """A random tensor that needs a gradient: whole for the oracle, and this rank's piece."""

    def __init__(self, world, random, shape, dtype, kinds=ALL_KINDS):
        x = whole_numbers(random, shape, dtype)
        layouts = random_layouts(random, shape, world.size, [k for k in kinds if k != "cyclic" or len(shape) > 1])
        self.world, self.layout, self.whole = world, layouts[world.rank], torch.tensor(x, requires_grad=True)
        own = pieces(x, layouts, random)[world.rank]
        self.local = None if own is None else on_engine(world, own).requires_grad_()

    def array(self):
        return dg.Array(self.local, self.layout)

    def check(self):
        if self.local is not None:
            due = piece(self.whole.grad.resolve_conj().numpy(), self.layout, self.world.rank, self.world.size)
            assert_close(self.local.grad, due)


def check_backward(world, random, local, layout, expected, leaves):
    """`local` is this rank's piece of the result."""
    upstream = whole_numbers(random, expected.shape, complex if expected.is_complex() else float)
    own = piece(np.asarray(upstream), layout, world.rank, world.size) if expected.ndim else upstream
    assert_close(dg.Array(local.detach(), layout).gather(), expected)
    local.backward(torch.zeros_like(local) if own is None else on_engine(world, own))
    expected.backward(torch.tensor(upstream))
    for leaf in leaves:
        leaf.check()


def check_matmul(world, random, kinds=(ALL_KINDS, ALL_KINDS), may_be_vectors=True):
    dtype, (m, n, k) = (float, complex)[random.integers(2)], random.integers(1, 7, 3)
    choices = 5 if may_be_vectors else 4
    left = [(m, k), (m, k), (3, m, k), (2, 1, m, k), (k,)][random.integers(choices)]
    right = [(k, n), (k, n), (3, k, n), (1, k, n), (k,)][random.integers(choices)]
    flags, factors, wholes = {}, [], []
    for role, shape, allowed in zip("ab", (left, right), kinds):
        flag = random.choice(["", "transpose", "conjugate_transpose"]) if len(shape) > 1 else ""
        stored = (*shape[:-2], shape[-1], shape[-2]) if flag else shape
        factors.append(leaf := Leaf(world, random, stored, dtype if random.integers(4) else float, allowed))
        wholes.append(leaf.whole.mH if "conj" in flag else leaf.whole.mT if flag else leaf.whole)
        flags |= {f"{flag}_{role}": True} if flag else {}
    dtype = complex if any(each.is_complex() for each in wholes) else float
    alpha, beta = (2 - 1j, 3j) if dtype is complex else (0.5, -3)
    product = torch.matmul(*(each.to(torch.complex128 if dtype is complex else torch.float64) for each in wholes))
    expected, shape, leaves = alpha * 0.25 * product, tuple(product.shape), list(factors)
    keywords, layout = {"alpha": alpha, "b_scale": 0.25}, dg.Replicated()
    if shape:
        kinds = [kind for kind in ALL_KINDS if kind != "cyclic" or len(shape) > 1]
        layout = random_layouts(random, shape, world.size, kinds)[world.rank]
    if shape and random.integers(2):
        broadcast = shape[-1:], dtype, ["replicated"]
        leaves.append(c := Leaf(world, random, *((shape, dtype) if random.integers(3) else broadcast)))
        keywords |= {"c": c.local, "c_layout": c.layout, "beta": beta}
        expected = expected + beta * c.whole
    if len(right) > 1 and random.integers(2):
        leaves.append(bias := Leaf(world, random, (n,), dtype))
        keywords["bias"], expected = bias.array(), expected + bias.whole
    if dtype is float and not isinstance(layout, dg.Partial) and random.integers(2):
        flags["epilog"], keywords["d_scale"] = str(random.choice(["relu", "gelu"])), 3
        gelu = torch.nn.functional.gelu(expected, approximate="tanh")
        expected = 3 * (gelu if flags["epilog"] == "gelu" else expected.relu())
    keywords |= {"options": dg.MatmulOptions(**flags), "out_layout": layout}
    a, b = factors
    if random.integers(3):
        local = dgt.matmul(a.local, b.local, a_layout=a.layout, b_layout=b.layout, **keywords)
    else:
        local = dgt.matmul(a.array(), b.array(), **keywords).local
    check_backward(world, random, local, layout, expected, leaves)


def check_einsum(world, random, subscripts):
    dtype, extents = (float, complex)[random.integers(2)], dict(zip("abcdijkl", random.integers(2, 6, 8)))
    terms = subscripts.partition("->")[0].split(",")
    batches = [(2, 1), (3,), ()]
    shapes = [batch * ("." in term) + tuple(extents[i] for i in term.strip(".")) for term, batch in zip(terms, batches)]
    leaves = [Leaf(world, random, shape, dtype) for shape in shapes]
    expected = 2 * torch.einsum(subscripts, *(each.whole for each in leaves))
    result = dgt.einsum(subscripts, *(each.array() for each in leaves), alpha=2)
    check_backward(world, random, result.local, result.layout, expected, leaves)


@contextmanager
def process_group(world, folder):
    """PyTorch's own group over the same ranks, on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{world.gather(str(folder))[0]}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=world.rank, world_size=world.size)
    try:
        yield
    finally:
        world.gather(None)
        torch.distributed.destroy_process_group()


def placement_pairs(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard

    each = list(itertools.product([Shard(0), Shard(1), Replicate(), Partial()], repeat=mesh.ndim))
    return list(itertools.product(each, each))


def _dtensor(whole, mesh, placements):
    """Partial addends differ from rank to rank, and add up to the value."""
    from torch.distributed.tensor import DTensor

    local = whole.detach()
    for placement, count, place in zip(placements, mesh.shape, mesh.get_coordinate()):
        if placement.is_shard():
            chunk = -(-local.shape[placement.dim] // count)
            local = local[(slice(None),) * placement.dim + (slice(place * chunk, (place + 1) * chunk),)]
        elif placement.is_partial():
            local = local * (2 - count if place == 0 else 1)
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride())


def check_dtensors(random, mesh, placements):
    m, n, k = random.integers(1, 8, 3)
    wholes = [torch.tensor(whole_numbers(random, shape, float), requires_grad=True) for shape in ((m, k), (k, n))]
    a, b = (_dtensor(whole, mesh, each).requires_grad_() for whole, each in zip(wholes, placements))
    layout = [None, None, None, dg.Replicated(), dg.Partial(), dg.Sharded(0), dg.Sharded(-1)][random.integers(7)]
    keywords = {"out_layout": layout} if layout else {}
    result = dgt.matmul(a, b, **keywords) if random.integers(3) else dgt.einsum("ij,jk", a, b, **keywords)
    assert any(each.is_partial() for each in result.placements) == (layout == dg.Partial())
    full, expected = result.full_tensor(), wholes[0] @ wholes[1]
    assert_close(full, expected)
    full.square().sum().backward()
    expected.square().sum().backward()
    for dtensor, whole in zip((a, b), wholes):
        assert_close(dtensor.grad.full_tensor(), whole.grad)
        for old, new, count in zip(dtensor.placements, dtensor.grad.placements, mesh.shape):
            # Older PyTorch replicates an uneven shard whenever it copies a gradient to other strides.
            may_change = torch.__version__ < "2.13" and old.is_shard() and whole.shape[old.dim] % count
            assert old == new or old.is_partial() or may_change, (placements, whole.shape, dtensor.grad.placements)
