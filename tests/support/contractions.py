"""Random einsums of small integers, whose results are exact in every type."""

import numpy as np

LETTERS = "abcdefgAB"


def random_einsum(random, count, extents=(1, 2, 3, 4, 5, 7), most_axes=4):
    """Subscripts and shapes, with ellipses, diagonals, lone indices, broadcasting and a few empty axes."""
    letters = list(random.permutation(list(LETTERS))[: random.integers(1, 7)])
    sizes = {index: 0 if random.random() < 0.02 else int(random.choice(extents)) for index in letters}
    unnamed = [int(random.choice(extents[:3])) for _ in range(random.integers(1, 3) * (random.random() < 0.2))]
    terms, shapes = [], []
    for _ in range(count):
        length = int(random.integers(random.random() > 0.1, most_axes + 1))
        repeats = random.random() < 0.2
        term = list(random.choice(letters, length if repeats else min(length, len(letters)), replace=repeats))
        own = {index: 1 if random.random() < 0.08 else sizes[index] for index in term}
        shape = [own[index] for index in term]
        if unnamed and random.random() < 0.8:
            place = random.integers(len(term) + 1)
            shape[place:place] = [1 if random.random() < 0.2 else n for n in unnamed[random.integers(2) :]]
            term.insert(place, "...")
        terms.append("".join(term))
        shapes.append(tuple(shape))
    text = ",".join(terms)
    if random.random() < 0.15:
        return text, shapes
    output = [index for index in letters if index in text and random.random() < 0.6] + ["..."] * ("..." in text)
    return f"{text}->{''.join(random.permutation(output))}", shapes


def random_values(random, shape, dtype):
    values = random.integers(-3, 4, shape) + (1j * random.integers(-3, 4, shape) if "complex" in dtype else 0)
    return np.asarray(values).astype(dtype)


def scrambled(random, array):
    """The same values with their axes in a random order in memory, at times with gaps or backwards."""
    if not array.ndim:
        return array.copy()
    order, steps = random.permutation(array.ndim), random.choice([1, 1, 1, 1, 1, 1, 2, -1], array.ndim)
    room = np.full([array.shape[axis] * abs(steps[axis]) for axis in order], 99, array.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view
