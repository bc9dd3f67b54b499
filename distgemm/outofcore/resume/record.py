"""The record from which an interrupted job goes on, and its format."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape
from distgemm.outofcore.files.arrays import Window

FORMAT, FORMAT_VERSION = "distgemm-resume", 2
AFRESH = "run without --resume to start afresh"
_MOST_BYTES = 256 << 20


class InputFingerprint(NamedTuple):
    """What tells one input array from another."""

    path: str  # the real one of the file that holds it
    decoding: str
    sample: str


class Fingerprint(NamedTuple):
    """All that the values of a result depend on."""

    options: dict[str, str]
    files: dict[str, str]  # the identity of each, by its real path
    inputs: dict[str, InputFingerprint] | None  # by role; version 1 has none, and its release applied no decoding


class Checkpoint(NamedTuple):
    """How far the latest job for a file has come."""

    job: Fingerprint
    token: str  # in the name of the partial file
    offset: int  # of the result's elements in that file
    size: int  # of that file
    surroundings: str | None  # a sample of all else in that file; version 1 has none
    unfinished: list[Window]  # the rest of the result is on the disk
    name: str | None = None  # of the result in that file, or "" in a format without names; version 1 has none
    published: str | None = None  # the stamp with which the file gets its name
    sample: str | None = None  # of the result then; version 1 has none
    verified: bool = False  # whether it passed --verify before that


class FinishedJob(NamedTuple):
    """An earlier job that has written into the file."""

    options: str  # their digest, or "" once the job has been started afresh
    files: str  # a digest of the other files' identities
    inputs: str | None  # a digest of the inputs in those files
    name: str
    sample: str | None
    stamp: str  # of the file after this job, and after each later one for as long as nothing else wrote to it
    is_update: bool  # whether the file was also an input
    verified: bool


class Record(NamedTuple):
    checkpoint: Checkpoint | None = None
    history: Sequence[FinishedJob] = ()  # the jobs before that one, oldest first


def stamp(path: Path) -> str:
    """A file's size and time, which change when it is written to, and not when it is renamed."""
    status = path.stat()
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"


def identity(path: Path) -> str:
    """The stamp and the time of the last change, which tools cannot set back."""
    return f"{stamp(path)}, changed at {path.stat().st_ctime_ns} ns"


def checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def encode(record: Record) -> bytes:
    fields: dict[str, Any] = {"format": FORMAT, "version": FORMAT_VERSION}
    if checkpoint := record.checkpoint:
        fields |= checkpoint.job._asdict() | checkpoint._asdict()
        del fields["job"]
    fields["history"] = [each._asdict() for each in record.history]
    return json.dumps({**fields, "sha256": checksum(fields)}, indent=1).encode() + b"\n"


def _numbers(values: Any) -> Shape:
    if not isinstance(values, list) or any(type(value) is not int or not 0 <= value < 2**62 for value in values):
        raise ValueError("a count is not a whole number")
    return tuple(values)


def _check_words(required: Sequence[Any], optional: Sequence[Any] = ()) -> None:
    if not all(isinstance(text, str) for text in (*required, *(text for text in optional if text is not None))):
        raise ValueError("a job is not described in words")


def _checkpoint(fields: dict[str, Any]) -> Checkpoint:
    options, files, inputs, token = (fields[key] for key in ("options", "files", "inputs", "token"))
    texts = {key: fields[key] for key in ("surroundings", "name", "published", "sample")}
    _check_words([*options.values(), *files.values()], list(texts.values()))
    if inputs is not None:
        inputs = {role: InputFingerprint(*source) for role, source in inputs.items()}
        _check_words([text for source in inputs.values() for text in source])
    if not re.fullmatch(r"[0-9a-f]{8}", token):
        raise ValueError("the token is not eight hexadecimal digits")
    unfinished = [(_numbers(starts), _numbers(extents)) for starts, extents in fields["unfinished"]]
    offset, size = _numbers([fields["offset"], fields["size"]])
    job, verified = Fingerprint(options, files, inputs), fields.get("verified") is True
    return Checkpoint(job, token, offset, size, unfinished=unfinished, verified=verified, **texts)


def _finished(fields: dict[str, Any]) -> FinishedJob:
    each = FinishedJob(**fields)
    _check_words([each.options, each.files, each.name, each.stamp], [each.inputs, each.sample])
    return each


def load(path: Path) -> Record:
    """The record in a file, or an empty one if there is no such file."""
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(min(path.stat().st_size, _MOST_BYTES)))
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        if (version := fields.get("version")) not in (1, FORMAT_VERSION):
            raise ValueError(f"its version is {version!r:.20}, and this release reads 1 to {FORMAT_VERSION}")
        if fields.pop("sha256", None) != checksum(fields):
            raise ValueError("its checksum is wrong")
        if version == 1:
            fields |= {"inputs": None, "surroundings": None, "name": None, "sample": None, "history": []}
        return Record(
            _checkpoint(fields) if "token" in fields else None, [_finished(each) for each in fields["history"]]
        )
    except FileNotFoundError:
        return Record()
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ArgumentError(f"cannot resume from {path}: {error}; {AFRESH}") from None


def changes(before: Fingerprint, now: Fingerprint) -> list[str]:
    """Why the parts of the one job do not fit the other."""
    options = [
        f"{flag} was {before.options.get(flag, 'not given')}, but is now {now.options.get(flag, 'not given')}"
        for flag in before.options | now.options
        if before.options.get(flag) != now.options.get(flag)
    ]
    paths = before.files | now.files
    files = [f"{path} has changed" for path in paths if before.files.get(path) != now.files.get(path)]
    inputs = []
    for role, source in (now.inputs or {}).items():
        old = (before.inputs or {}).get(role, source._replace(decoding=""))
        if old.decoding != source.decoding:
            inputs.append(
                f"{source.path} is now read differently than when the job stopped "
                f"(then {old.decoding or 'as stored'}, now {source.decoding or 'as stored'})"
            )
        elif old.sample != source.sample:
            inputs.append(f"{source.path} has changed, though its times have not")
    return options or files or list(dict.fromkeys(inputs))
