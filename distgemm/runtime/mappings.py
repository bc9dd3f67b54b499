"""Host arrays in memory that is mapped more than once: files, and memory shared between processes."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from distgemm.errors import ArgumentError
from distgemm.layout.overlap import share_memory
from distgemm.problem.call import OUT, ROLES, ArraySpec
from distgemm.problem.operands import name_ranks
from distgemm.runtime.adapters import ADAPTERS
from distgemm.runtime.arguments import Arguments

_MEMORY_DEVICES = b"/dev/shm/", b"/dev/zero", b"/dev/hugepages"  # other devices, such as a GPU's, are not memory


class Mapping(NamedTuple):
    file: tuple[str, bytes, bytes]  # host, device and inode
    origin: int  # the address at which the file's first byte would lie
    is_shared: bool  # whether writes reach the file


class FilePlace(NamedTuple):
    """Where an array's buffer starts in a file."""

    role: str
    spec: ArraySpec
    file: tuple[str, bytes, bytes]
    offset: int


_known: dict[int, tuple[weakref.ref[object], Mapping | None]] = {}  # by the id of what keeps the memory mapped


def _mapping_at(address: int) -> Mapping | None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rest = line.split(b" ", 1)
        start, stop = (int(each, 16) for each in span.split(b"-"))
        if start <= address < stop:
            permissions, offset, device, inode, *path = rest.split(maxsplit=4)
            is_device = path and path[0].startswith(b"/dev/") and not path[0].startswith(_MEMORY_DEVICES)
            if is_device or not path or path[0].startswith(b"["):
                return None
            return Mapping((os.uname().nodename, device, inode), start - int(offset, 16), b"s" in permissions)
    return None


def mapping_of(arguments: Arguments, place: int) -> Mapping | None:
    """Asks Linux once for each object that borrows its memory."""
    spec, owner = arguments.specs[place], arguments.owners[place]
    if spec is None or spec.device is not None or (holder := ADAPTERS[type(owner)].borrowed_memory(owner)) is None:
        return None
    key = id(holder)
    if key not in _known:
        _known[key] = weakref.ref(holder, lambda _: _known.pop(key)), _mapping_at(arguments.addresses[place])
    return _known[key][1]


def addresses_beside(out: Mapping, arguments: Arguments) -> list[int]:
    """The arrays' addresses as if all maps of the output's file were the output's own."""
    addresses = list(arguments.addresses)
    for place in range(len(ROLES)):
        if (mapping := mapping_of(arguments, place)) and mapping.file == out.file:
            addresses[place] += out.origin - mapping.origin
    return addresses


def file_places(arguments: Arguments, specs: Sequence[ArraySpec | None]) -> list[FilePlace]:
    """Of the inputs that lie in files, and of an output that writes to one."""
    places = []
    for place, spec in enumerate(specs):
        mapping = mapping_of(arguments, place) if spec and spec.view.size else None
        if spec and mapping and (place != OUT or mapping.is_shared):
            places.append(FilePlace(ROLES[place], spec, mapping.file, arguments.addresses[place] - mapping.origin))
    return places


def refuse_shared_writes(everyone: Sequence[Sequence[FilePlace]], rank: int) -> None:
    """Refuses this rank's output if it meets another rank's array. Ranks do not wait for each other to write."""
    for out in (place for place in everyone[rank] if place.role == "out"):
        for other, places in enumerate(everyone):
            for each in sorted(places, key=lambda place: place.role != "out"):
                if other != rank and each.file == out.file and _meet(out, each):
                    raise ArgumentError(_clash(each.role, other, rank))


def _meet(left: FilePlace, right: FilePlace) -> bool:
    distance = right.offset - left.offset
    return share_memory(left.spec.view, left.spec.itemsize, right.spec.view, right.spec.itemsize, distance)


def _clash(role: str, other: int, rank: int) -> str:
    if role == "out":
        return (
            f"out: {name_ranks(sorted([other, rank]))} map the same part of one file, and would overwrite each other; "
            "give each its own part, with an out_layout such as Sharded('m') or Root()"
        )
    return (
        f"out on rank {rank} and {role} on rank {other} map the same part of one file or shared memory, so it could "
        f"be written before it is read; write to other memory, or pass a copy of {role}"
    )
