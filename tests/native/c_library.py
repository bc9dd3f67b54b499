"""The C libraries as a process that runs Python sees them. LIBRARIES names their folder."""

import ctypes
import os
import re
from pathlib import Path

import numpy as np

from distgemm.capi import sources, structs

CONSTANTS = sources.constants() | sources.constants("distgemm_quda.h")


def load(name):
    return ctypes.CDLL(str(Path(os.environ["LIBRARIES"], name)))


def constant(name):
    return CONSTANTS[f"DISTGEMM_{name.upper()}"]


def address(array):
    """Of a NumPy or CuPy array."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def argument(value):
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return ctypes.c_void_p(address(value)) if hasattr(value, "dtype") else value


class Functions:
    """Each takes arrays and structs for pointers to them, and must succeed."""

    def __init__(self, name):
        self.library = load(name)
        self.library.distgemm_last_error.restype = ctypes.c_char_p

    def attempt(self, name, *arguments):
        status = getattr(self.library, f"distgemm_{name}")(*map(argument, arguments))
        return status, self.library.distgemm_last_error().decode() if status else ""

    def refuses(self, kind, pattern, name, *arguments):
        status, message = self.attempt(name, *arguments)
        assert status == constant(f"error_{kind}") and re.search(pattern, message), message

    def __getattr__(self, name):
        def call(*arguments):
            assert self.attempt(name, *arguments) == (0, "")

        return call


def new_desc(dtype, m, n, k, **fields):
    unset = [f"ld{x}" for x in "abcd"] + [f"{x}_stride" for x in "abcd"] + ["d_offset", "max_workspace_bytes"]
    defaults = dict.fromkeys(unset, structs.UNSET) | {"batch_count": 1, "blocking": 1, "alpha": scalar(1)}
    return structs.Desc(ctypes.sizeof(structs.Desc), m, n, k, dtype=type_number(dtype), **defaults | fields)


def new_config(**fields):
    unset = dict.fromkeys(["device", "memory_limit"], structs.UNSET)
    return structs.Config(**{"struct_size": ctypes.sizeof(structs.Config)} | unset | fields)


def type_number(dtype):
    return constant(np.dtype(dtype).name)


def scalar(value):
    return structs.Scalar(value.real, value.imag)


def layout(kind, **fields):
    return structs.Layout(constant(kind), **fields)


def vector(array):
    return structs.Vector(address(array), array.size, type_number(array.dtype))


def integers(random, shape, dtype):
    """Small ones, so that every product is exact."""
    parts = random.integers(-4, 5, (2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def transposed(matrices, op):
    return matrices if op == "N" else matrices.swapaxes(-1, -2).conj() if op == "C" else matrices.swapaxes(-1, -2)
