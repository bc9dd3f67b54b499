"""Sizes, scalars and times, as people write and read them, and division that rounds up."""

import cmath
import re
from decimal import Decimal
from typing import Any, TypeVar

from distgemm.errors import ArgumentError

_Whole = TypeVar("_Whole")
_SIZE = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?(b|bytes?)?\s*", re.I | re.ASCII)


def ceil_div(dividend: _Whole, divisor: Any) -> _Whole:
    """The quotient rounded up, of integers or of arrays of them."""
    return -(-dividend // divisor)  # type: ignore[no-any-return, operator]


def round_up(value: _Whole, multiple: Any) -> _Whole:
    return ceil_div(value, multiple) * multiple  # type: ignore[no-any-return]


def parse_bytes(value: Any, what: str) -> int:
    """Bytes from a number or a text. GB is 10⁹; GiB and a bare G, as in SLURM, are 2³⁰."""
    match = _SIZE.fullmatch(str(value))
    if not match or len(match[1]) > 30:
        raise ArgumentError(f"{what} is {value!r}; give a number of bytes or a size such as '20GiB'")
    number, prefix, binary, unit = match.groups()
    base = 1024 if binary or not unit else 1000
    # Beyond 2⁶² a size means "no limit" just as well, and still fits the 64 bits in which sizes are added.
    return min(int(Decimal(number.replace("_", "")) * base ** " kmgtp".index((prefix or " ").lower())), 2**62)


def parse_scalar(text: str) -> float | complex:
    """A real or complex number, written as 2, 1d-3, 1+2i, 1+2j or (1,2)."""
    plain = re.sub(r"\s*([-+,()])\s*", r"\1", text.strip().lower().replace("−", "-"))
    plain = re.sub(r"(?<=[\d.])d(?=[-+]?\d)", "e", plain)
    try:
        if "," in plain and plain.startswith("(") and plain.endswith(")"):
            real, imaginary = plain[1:-1].split(",")
            value = complex(float(real), float(imaginary))
        else:
            value = complex(re.sub(r"\s*\*?\s*(?:im?|j)(\)?)$", r"j\1", plain))
    except ValueError:
        raise ArgumentError(f"{text!r} is not a number; write it as 2, -0.5, 1+2i or (1,2)") from None
    if cmath.isinf(value) and "inf" not in plain:
        raise ArgumentError(f"{text!r} is beyond the range of float64")
    return value if value.imag else value.real


def format_bytes(count: float) -> str:
    for power, unit in ((5, "PiB"), (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.4g} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"
