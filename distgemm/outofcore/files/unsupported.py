"""Files that are not read, but recognised, so that the error says what they are and how to convert them."""

import codecs
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from distgemm.errors import UnsupportedError
from distgemm.outofcore.files.arrays import FileArray
from distgemm.outofcore.files.interface import Format, starts_with

_ZARR_FILES = (".zarray", ".zgroup", "zarr.json")
_OLD_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # the pickle of its magic number
_SAVE = "load it with a library that reads it, and save the array with numpy.save"


def _refused(what: str, recognises: Callable[[Path, bytes], bool], remedy: str = _SAVE) -> Format:
    def refuse(path: Path, name: str | None) -> FileArray:
        raise UnsupportedError(f"{path} is {what}, which distgemm does not read; {remedy}")

    return Format(what, recognises, refuse)


def _zip_with(path: Path, head: bytes, *names: str) -> bool:
    if not (head.startswith(b"PK") and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(member.rpartition("/")[2] in names for member in archive.namelist())


def _is_zarr(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in _ZARR_FILES)
    return path.name in _ZARR_FILES or _zip_with(path, head, *_ZARR_FILES)


def _is_pickle(path: Path, head: bytes) -> bool:
    """Protocols 4 and 5 go on with a frame, and the earlier ones with an array's class or a container."""
    return bool(re.match(rb"\x80[\4\5]\x95|\x80[\2\3](cnumpy|[\]}]q\0)", head))


def _is_text(path: Path, head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        head = head.replace(b"\0", b"")
    has_numbers, has_controls = re.search(rb'\d"?[,;\s]', head), re.search(rb"[\0-\x08\x0e-\x1f]", head)
    return bool(has_numbers and not has_controls)


FORMATS = (
    _refused(
        "a PyTorch file (a pickle)",
        lambda path, head: head.startswith(_OLD_TORCH) or _zip_with(path, head, "data.pkl"),
        "load it with torch.load, and save the tensors with safetensors.torch.save_file",
    ),
    _refused("a Python pickle", _is_pickle, "if you trust it, load it and save the array with numpy.save"),
    _refused("a Zarr store", _is_zarr, "convert the array with numpy.save(new, zarr.open_array(old)[...])"),
    _refused(
        "the index of a sharded safetensors checkpoint",
        lambda path, head: head.lstrip().startswith(b"{") and b'"weight_map"' in head,
        "look the tensor up in its weight_map and name that shard, as in model-00001-of-00002.safetensors:NAME",
    ),
    _refused(
        "an Excel workbook",
        lambda path, head: _zip_with(path, head, "workbook.xml"),
        "convert it with numpy.save(new, pandas.read_excel(old, header=None).to_numpy(float))",
    ),
    _refused("NetCDF's CDF-5 format", starts_with(b"CDF\5"), "convert it with nccopy -k nc4"),
    _refused("an HDF4 file", starts_with(b"\x0e\x03\x13\x01"), "convert it with h4toh5"),
    _refused(
        "in one of Octave's own formats",
        starts_with(b"# Created by Octave", b"Octave-1-"),
        "save it with `save -hdf5` or `save -v7`",
    ),
    _refused("a Parquet file", starts_with(b"PAR1")),
    _refused("an Arrow file", starts_with(b"ARROW1")),
    _refused("a GGUF file", starts_with(b"GGUF")),
    _refused("a FITS file", starts_with(b"SIMPLE  =")),
    _refused("a Git LFS pointer", starts_with(b"version https://git-lfs"), "fetch the file with git lfs pull"),
    _refused(
        "a compressed file or an archive",
        starts_with(b"\x1f\x8b\x08", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\3\4"),
        "unpack it first",
    ),
    _refused(
        "text, such as CSV",
        _is_text,
        "convert it with numpy.save(new, numpy.loadtxt(old, delimiter=',', encoding='utf-8-sig', ndmin=2)), with the "
        "file's own delimiter and encoding, or with pandas.read_csv if it has headings or decimal commas",
    ),
)
