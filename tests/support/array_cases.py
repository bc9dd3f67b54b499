"""Random Arrays, views and products of them, each checked against NumPy. All ranks draw the same numbers."""

import numpy as np

import distgemm as dg
from support.memory import to_host
from support.pieces import ALL_KINDS, pieces, random_layouts


def whole_numbers(random, shape, dtype):
    values = random.integers(-9, 10, shape).astype(dtype)
    return values + 1j * random.integers(-9, 10, shape) if dtype is complex else values


def layouts_for(world, random, shape):
    kinds = [kind for kind in ALL_KINDS if kind != "cyclic"] + ["cyclic"] * 3 * (len(shape) > 1)
    return random_layouts(random, shape, world.size, kinds)


def make(world, random, x):
    """An Array of `x`, from pieces that were cut without distgemm."""
    layouts = layouts_for(world, random, x.shape)
    piece, shape = pieces(x, layouts, random)[world.rank], x.shape if random.integers(2) else None
    return dg.Array(None if piece is None else world.put(piece), layouts[world.rank], shape)


def check_holds(world, array, expected):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    if expected.ndim:
        indices = [array.indices(axis) for axis in range(array.ndim)]
        assert array.local.shape == tuple(map(len, indices))
        if not isinstance(array.layout, dg.Partial):
            np.testing.assert_array_equal(to_host(array.local), expected[np.ix_(*indices)])
    np.testing.assert_array_equal(to_host(array.gather()), expected, strict=True)


def random_view(random, array, x):
    step = random.choice(["slice", "slice", "slice", "T", "mT", "H"][: 6 if x.ndim > 1 else 4])
    if step != "slice":
        return getattr(array, step), x.mT.conj() if step == "H" else getattr(x, step)
    starts = [(None, 1, 2, -n - 3, 1 - n, random.integers(n + 2))[random.integers(6)] for n in x.shape]
    stops = [(None, -1, n + 5, random.integers(n + 2))[random.integers(4)] for n in x.shape]
    key = tuple(map(slice, starts, stops))
    key = (key, key[:1], (..., key[-1]))[random.integers(3)]
    return array[key], x[key]


def check_views(world, random):
    x = whole_numbers(random, random.integers(5, 15, random.integers(1, 4)), complex)
    array = make(world, random, x)
    for _ in range(random.integers(1, 5)):
        array, x = random_view(random, array, x)
    check_holds(world, array, x)
    check_holds(world, dg.Array(array.local, array.layout), x)
    np.testing.assert_array_equal(to_host(dg.redistribute(array.local, array.layout, dg.Replicated())), x)
    again = dg.distribute(world.put(x), array.layout)
    assert all(np.array_equal(again.indices(axis), array.indices(axis)) for axis in range(x.ndim))
    check_holds(world, again.to(layouts_for(world, random, x.shape)[world.rank]), x)


def embedded(world, random, shape, dtype):
    """A view of that shape and its values, and the larger Array with a function that gives its values for new ones."""
    flip = random.choice(["", "T", "mT", "H"]) if len(shape) > 1 else ""
    turn = {"": lambda x: x, "T": lambda x: x.T, "mT": lambda x: x.mT, "H": lambda x: x.mT.conj()}[flip]
    margins = random.integers(0, 5, (len(shape), 2))
    key = tuple(slice(low, low + n) for (low, _), n in zip(margins, shape))
    x = whole_numbers(random, np.add(shape, margins.sum(axis=1)), dtype)
    parent = make(world, random, turn(x))

    def parent_with(values):
        changed = x.copy()
        changed[key] = values
        return turn(changed)

    return (getattr(parent, flip) if flip else parent)[key], x[key], parent, parent_with


def check_product(world, random):
    dtype, (m, n, k) = (float, complex)[random.integers(2)], random.integers(random.integers(8) > 0, 9, 3)
    left = [(m, k), (m, k), (m, k), (k,), (3, m, k)][random.integers(5)]
    right = [(k, n), (k, n), (k, n), (k,), (3, k, n), (1, k, n)][random.integers(6)]
    (a, x, *_), (b, y, *_) = embedded(world, random, left, dtype), embedded(world, random, right, dtype)
    expected = np.asarray(x @ y)
    form = random.choice(["@", "@", "plain", "out_layout", "c", "out", "update"]) if expected.ndim else "@"
    if form == "@":
        result = a @ b
        assert type(result.layout) is not dg.Partial
    elif form == "plain":
        result = dg.matmul(a.local, b, a_layout=a.layout) if random.integers(2) else world.put(x) @ b
    else:
        c, z, parent, parent_with = embedded(world, random, expected.shape, dtype)
        if form == "out_layout":
            result = dg.plan(a, b, out_layout=c.layout)(a, b)
        elif form == "out":
            result = dg.matmul(a, b, out=c)
        else:
            result, expected = dg.matmul(a, b, c, beta=-2, out=c if form == "update" else None), expected - 2 * z
        # Shards without sizes follow a factor's.
        assert result.layout == c.layout or (form == "out_layout" and c.layout.sizes is None)
        check_holds(world, parent, parent_with(expected if form in ("out", "update") else z))
    check_holds(world, result, expected)
