"""Arrays that lie awkwardly in poisoned memory, on the host or on the GPU."""

import ml_dtypes
import numpy as np

BYTES_ON_GPU = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
POISON_BYTE = 0x7F  # NaN in fp8 and float16, and huge in every other type


def to_device(array):
    """CuPy has no fp8 type, so it gets the bytes."""
    import cupy

    return cupy.asarray(array.view(np.uint8) if array.dtype in BYTES_ON_GPU else array)


def to_host(array, dtype=None):
    if array is None or isinstance(array, np.ndarray):
        return array
    host = array.get()
    return host.view(dtype) if dtype in BYTES_ON_GPU else host


def poisoned(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(int(np.prod(shape)) * dtype.itemsize, POISON_BYTE, np.uint8).view(dtype).reshape(shape)


class Embedded:
    """An array with random padding, order and direction inside a larger, poisoned one."""

    def __init__(self, random, shape, dtype, values=None, on_device=False):
        style = random.choice(["dense", "dense", "padded", "permuted", "wild"])
        order = random.permutation(len(shape)) if style in ("permuted", "wild") else np.arange(len(shape))
        steps = random.choice([1, 1, 2, -1], len(shape)) if style == "wild" else [1] * len(shape)
        margins = random.integers(0, 3, (len(shape), 2)) * (style in ("padded", "wild"))
        spans = [shape[axis] * abs(step) for axis, step in zip(order, steps)]

        def select(parent):
            inner = parent[tuple(slice(low, low + span) for (low, _), span in zip(margins, spans))]
            return inner[tuple(slice(None, None, int(step)) for step in steps)].transpose(*np.argsort(order).tolist())

        self._select, self.dtype = select, np.dtype(dtype)
        self._before = poisoned([span + margin.sum() for span, margin in zip(spans, margins)], dtype)
        if values is not None:
            select(self._before)[...] = values
        self._parent = to_device(self._before) if on_device else self._before.copy()
        self.array, self.written = select(self._parent), np.ones(shape, bool)

    def values(self):
        return self._select(to_host(self._parent, self.dtype))

    def is_untouched(self):
        return to_host(self._parent, self.dtype).tobytes() == self._before.tobytes()

    def surroundings_are_untouched(self):
        after = to_host(self._parent, self.dtype).copy()
        self._select(after)[self.written] = self._select(self._before)[self.written]
        return after.tobytes() == self._before.tobytes()
