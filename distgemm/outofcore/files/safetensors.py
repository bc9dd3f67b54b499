"""safetensors files: a length, a JSON header, and the tensors' bytes.

The library's NumPy interface has neither bfloat16 nor fp8 and tells no offsets, so the header is read here.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.outofcore.files.arrays import Contiguous, FileArray, checked_shape, chosen_name, reading
from distgemm.outofcore.files.decoding import with_scales
from distgemm.outofcore.files.interface import Format, Writer
from distgemm.problem.elements import numpy_dtype

_MOST_HEADER_BYTES = 100_000_000  # as in the library
_ALIGNMENT = 64
_METADATA = "__metadata__"
_COPY_BYTES = 1 << 22
_DTYPES = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


def _header(path: Path) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The tensors' entries, the metadata's entry if there is one, and where the data begins."""
    with reading(path, "a whole safetensors file"), path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise ValueError(f"it has {size} bytes, and promises a header of {length}")
        entries = json.loads(file.read(length))
        if not isinstance(entries, dict):
            raise ValueError("its header is not a JSON object")
        metadata = {_METADATA: entries.pop(_METADATA)} if _METADATA in entries else {}
        for name, entry in entries.items():
            if not isinstance(entry, dict) or not {"dtype", "shape", "data_offsets"} <= set(entry):
                raise ValueError(f"{name!r} lacks a dtype, a shape or data_offsets")
        end = 0
        for (first, last), name in sorted((entry["data_offsets"], name) for name, entry in entries.items()):
            if type(first) is not int or type(last) is not int or not end == first <= last:
                raise ValueError(f"the bytes of {name!r} do not follow those of the tensor before it")
            end = last
        if (due := 8 + length + end) != size:
            fault = "is cut short" if size < due else "is too long"
            raise ArgumentError(f"{path} {fault}: it has {size} bytes, but its header promises {due}")
    return entries, metadata, 8 + length


def _recognises(path: Path, head: bytes) -> bool:
    return head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") <= _MOST_HEADER_BYTES


def names_in(path: Path) -> list[str] | None:
    """None if the file does not even begin as safetensors."""
    with reading(path, "readable"), path.open("rb") as file:
        return list(_header(path)[0]) if file.read(9)[8:] == b"{" else None


def open_safetensors(path: Path, name: str | None) -> FileArray:
    entries, _, start = _header(path)
    name = chosen_name(path, name, list(entries))
    entry, label = entries[name], f"{path}:{name}"
    if str(entry["dtype"]) not in _DTYPES:
        raise UnsupportedError(f"{label} has the type {entry['dtype']!r:.40}; those read are {', '.join(_DTYPES)}")
    dtype, (first, last) = numpy_dtype(_DTYPES[entry["dtype"]]), entry["data_offsets"]
    array = Contiguous(path, checked_shape(entry["shape"], dtype.itemsize, label), dtype, start + first)
    if array.end != start + last:
        raise ArgumentError(
            f"{label} has {last - first} bytes, but {dtype} of shape {array.shape} needs {array.end - array.offset}"
        )
    return with_scales(array, name, entries)


def type_code(dtype: np.dtype[Any]) -> str:
    for code, known in _DTYPES.items():
        if known == dtype.name:
            return code
    raise UnsupportedError(f"safetensors has no type for {dtype}; write .npy or .h5, or set --type-d complex64")


def create_safetensors(array: Contiguous, name: str, old: Path | None) -> int:
    """Writes the header and the other tensors of `old`, and returns where the elements begin."""
    if name == _METADATA:
        raise ArgumentError(f"safetensors keeps the name {name} for itself; choose another")
    entries, header, old_start = _header(old) if old else ({}, {}, 0)
    entries[name] = {"dtype": type_code(array.dtype), "shape": array.shape, "data_offsets": (0, array.end)}
    end = 0
    # Tensors may have no gaps between them, so they are aligned by putting the widest types first.
    for each in sorted(entries, key=lambda each: -numpy_dtype(_DTYPES.get(str(entries[each]["dtype"]), "u1")).itemsize):
        first, last = entries[each]["data_offsets"]
        header[each] = {**entries[each], "data_offsets": (end, end := end + last - first)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    start = 8 + len(text)
    with array.path.open("r+b") as file, (old or array.path).open("rb") as source:
        file.write(len(text).to_bytes(8, "little") + text)
        for each in entries.keys() - {name}:
            first, last = entries[each]["data_offsets"]
            source.seek(old_start + first)
            file.seek(start + header[each]["data_offsets"][0])
            for done in range(first, last, _COPY_BYTES):
                file.write(source.read(min(_COPY_BYTES, last - done)))
        file.truncate(start + end)
    offset: int = start + header[name]["data_offsets"][0]
    return offset


FORMAT = Format(
    "safetensors",
    _recognises,
    open_safetensors,
    (".safetensors",),
    writer=Writer(create_safetensors, lambda path, dtype: type_code(dtype), names_in),
)
