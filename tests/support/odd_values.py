"""Seeded damage to values, texts and bytes."""

from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction

import numpy as np

from distgemm import DistGemmError

NUMBERS = [
    *(0, 1, 2, 3, 5, 8, -1, -7, True, False, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, 2**63, 2**64, 10**400),
    *(0.0, -0.0, 2.0, 2.5, 1e-320, 1e-29, 1e29, 1e308, float("inf"), float("-inf"), float("nan")),
]
TEXTS = ["", " ", "1", "-1", "1e9", "n", "T", "c", "col", "auto", "k", "İ", "²", "٣", "a\0b", "\udc80", "x" * 5000]
JSON_VALUES = [*NUMBERS, *TEXTS, None, [], [1], [[2, 3]], {}, {"float64": 1}]
ANYTHING = [
    *JSON_VALUES,
    *(1j, 2 + 0j, b"N", b"\xff", Fraction(3), Decimal(2), Decimal("sNaN"), object(), int, ..., range(2), {1, 2}),
    *((1, 1), (1, 2), (2, 1), (0, 0), (-1, 1), (1, 2**62), (1.0, 1), (1, 2, 3), ("m", 2), (None,), [("a", "b", "c")]),
    *(np.int8(2), np.uint64(2**64 - 1), np.float16(2), np.True_, np.str_("T"), np.datetime64("2020"), np.dtype("f4")),
    *(np.array(2), np.array(2.0), np.array([1]), np.array([1, 2]), np.array([]), np.eye(2), np.array(["row", "col"])),
]


def pick(random, values):
    return values[random.integers(len(values))]


def damaged_fields(random, fields, values=ANYTHING):
    """Up to two fields get an odd value: with more, nearly every case would be refused for the first."""
    return fields | {pick(random, list(fields)): pick(random, values) for _ in range(random.integers(3))}


def damaged_bytes(random, data, keeps_length=False):
    data = bytearray(data)
    for _ in range(random.integers(1, 4)):
        place, kind = random.integers(len(data) + 1), random.integers(2 if keeps_length else 5)
        if kind < 2 and place < len(data):
            data[place] = pick(random, b"\0\1\2\x7f\x80\xff-.e09") if kind else data[place] ^ 1 << random.integers(8)
        elif kind == 2:
            del data[place : place + pick(random, (1, 8, len(data)))]
        elif kind > 2:
            data[place:place] = pick(random, (b"9" * 5000, b"[" * 5000, b"e999", b'"', b" ", b"\r\n", b"\xef\xbb\xbf"))
    return bytes(data)


class RowStats:
    """Lets only DistGemmError pass, and counts, since a fuzzer whose cases all end one way tests little."""

    def __init__(self):
        self.results = self.refusals = 0

    @contextmanager
    def case(self, *description):
        try:
            yield
        except DistGemmError:
            self.refusals += 1
        except Exception as error:
            error.add_note(f"the case: {description!r:.2000}")
            raise
        else:
            self.results += 1
