"""Random products as the kernels are given them: refs into awkward, poisoned memory."""

import numpy as np

from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem.elements import element_type
from distgemm.problem.refs import EpilogTerms, Ref
from support.memory import poisoned


def random_view(random, shape, is_shared=False):
    """A view of a batch of matrices, and the length of a buffer that holds it with a margin."""
    style = random.choice(["dense", "dense", "dense", "spaced", "padded", "wild"])
    order = random.permutation(3) if style == "wild" else [0, *1 + random.permutation(2)]
    strides, stride = [0, 0, 0], int(random.choice([1, 2])) if style == "wild" else 1
    for level, axis in enumerate(reversed(order)):
        strides[axis] = stride * (-1 if style == "wild" and random.random() < 0.3 else 1)
        is_padded = style == "padded" or (style == "spaced" and level == 1)
        stride = stride * shape[axis] + is_padded * int(random.choice([1, 2, 4, 8]))
    view = View(0, shape, (0 if is_shared else strides[0], *strides[1:]))
    low, high = view.span
    offset = int(random.choice([8, 8, 8, 8, 9, 10]))
    return view._replace(offset=offset - low), offset + high - low + 8


def seen_through(buffer, view):
    return np.ndarray(
        view.shape, buffer.dtype, buffer, view.offset * buffer.itemsize, [s * buffer.itemsize for s in view.strides]
    )


class LocalProduct:
    """`draw(shape, dtype)` gives the values. `buffers` has A, B, C and D on the host, by the names in `operation`."""

    def __init__(self, random, dtype, dest_dtype, extents, draw, is_plain=False):
        (batch, m, n, k), shared = extents, random.choice(["a", "b", "", "", ""])
        self.buffers, refs = {}, {}
        for name, shape in zip("abcd", ((m, k), (k, n), (m, n), (m, n))):
            kind = np.dtype(dtype if name in "ab" else dest_dtype)
            view, length = random_view(random, (batch, *shape), name == shared)
            self.buffers[name] = poisoned([length], kind)
            seen_through(self.buffers[name], view)[...] = draw(view.shape, kind)
            conjugated = name in "ab" and kind.kind == "c" and random.random() < 0.5
            refs[name] = Ref(name, element_type(kind), view, conjugated)
        form = "plain" if is_plain else random.choice(["plain", "scaled", "c", "both", "in place", "accumulate"])
        c = {"c": refs["c"], "both": refs["c"], "in place": refs["d"]}.get(form)
        epilog = EpilogTerms(form in ("scaled", "both", "in place"), c=c)
        self.operation = Multiply(refs["a"], refs["b"], refs["d"], epilog, form == "accumulate")

    def values(self, ref):
        values = seen_through(self.buffers[ref.buffer], ref.view).astype(complex if ref.type.is_complex else float)
        return values.conj() if ref.conjugated else values

    def expected(self, alpha, beta):
        """D's whole buffer afterwards, by NumPy in float64."""
        operation, after = self.operation, self.buffers["d"].copy()
        due = self.values(operation.a) @ self.values(operation.b) * (alpha if operation.epilog.scaled else 1)
        if operation.accumulate:
            due += self.values(operation.dest)
        elif operation.epilog.c:
            due += beta * self.values(operation.epilog.c)
        seen_through(after, operation.dest.view)[...] = due.astype(after.dtype)
        return after


def small_integers(random):
    def draw(shape, dtype):
        real, imaginary = random.integers(-4, 5, (2, *shape))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    return draw
