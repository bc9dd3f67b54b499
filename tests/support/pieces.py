"""Each rank's piece of an array under a layout, from the layouts' definitions, and random layouts."""

import numpy as np

import distgemm as dg


def owned_indices(layout, shape, rank, ranks):
    """A list of indices for each axis, or None where the rank holds nothing at all."""
    indices = [list(range(extent)) for extent in shape]
    if isinstance(layout, dg.Root):
        return indices if rank == layout.rank else None
    if isinstance(layout, dg.Sharded):
        line = np.arange(shape[layout.axis])
        parts = np.array_split(line, ranks) if layout.sizes is None else np.split(line, np.cumsum(layout.sizes))
        indices[layout.axis] = list(parts[rank])
    elif isinstance(layout, dg.BlockCyclic):
        rows, columns = layout.grid
        place = (rank // columns, rank % columns) if layout.order == "row" else (rank % rows, rank // rows)
        for side in (0, 1):
            indices[side - 2] = [
                i
                for i in indices[side - 2]
                if rank < rows * columns
                and (i // layout.block[side] + layout.source[side]) % layout.grid[side] == place[side]
            ]
    elif isinstance(layout, dg.Box):
        indices = [list(range(start, start + n)) for start, n in zip(layout.start, layout.shape)]
    return indices


def piece(array, layout, rank, ranks):
    indices = owned_indices(layout, array.shape, rank, ranks)
    return None if indices is None else array[np.ix_(*(np.array(each, int) for each in indices))]


def pieces(array, layouts, random=None):
    """Every rank's piece. Addends are small integers, so they add up exactly in every type."""
    ranks = len(layouts)
    if not isinstance(layouts[0], dg.Partial):
        return [piece(array, layout, rank, ranks) for rank, layout in enumerate(layouts)]
    owner = random.integers(ranks, size=array.shape)
    noise = random.integers(-1, 2, (ranks, *array.shape))
    return [array * (owner == rank) + noise[rank] - noise[rank - 1] for rank in range(ranks)]


def uneven_sizes(random, extent, ranks):
    cuts = np.sort(random.integers(0, extent + 1, ranks - 1))
    return tuple(np.diff([0, *cuts, extent]).tolist())


def random_boxes(random, shape, ranks):
    boxes = [([0] * len(shape), list(shape))]
    while len(boxes) < ranks:
        start, extents = boxes.pop(random.integers(len(boxes)))
        axis = random.integers(len(shape))
        cut = int(random.integers(0, extents[axis] + 1))
        first, second, later = list(extents), list(extents), list(start)
        first[axis], second[axis], later[axis] = cut, extents[axis] - cut, start[axis] + cut
        boxes += [(start, first), (later, second)]
    return [dg.Box(shape, *boxes[index]) for index in random.permutation(ranks)]


ALL_KINDS = ("replicated", "root", "even", "uneven", "cyclic", "box", "partial")


def random_layouts(random, shape, ranks, kinds=ALL_KINDS):
    """Each rank's layout object."""
    kind, axis = random.choice(kinds), int(random.integers(len(shape)))
    if kind == "box":
        return random_boxes(random, shape, ranks)
    if kind == "cyclic":
        rows = int(random.integers(1, ranks + 1))
        grid = rows, ranks // rows
        source = [random.integers(count) for count in grid]
        return [dg.BlockCyclic(grid, random.integers(1, 6, 2), source, str(random.choice(["row", "col"])))] * ranks
    layout = {
        "replicated": dg.Replicated(),
        "partial": dg.Partial(),
        "root": dg.Root(random.integers(ranks)),
        "even": dg.Sharded(axis, [len(part) for part in np.array_split(range(shape[axis]), ranks)]),
        "uneven": dg.Sharded(axis, uneven_sizes(random, shape[axis], ranks)),
    }[kind]
    return [layout] * ranks


def random_split(random, ranks):
    choice = random.integers(8)
    if choice < 6:
        return ("auto", "auto", "batch", "m", "n", "k")[choice]
    grid = {}
    for name in random.permutation(["batch", "m", "n", "k"]):
        grid[str(name)] = int(random.integers(1, ranks + 1))
        ranks //= grid[name]
    return grid
