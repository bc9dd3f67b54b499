"""A result on its way to its name: the hidden files beside it, and the order in which they reach the disk.

A record never names a part before that part is synced, and the output gets its name only when it is whole. One rank
calls these methods, under `output_lock`. The others only write elements, into the `Contiguous` that it passes on.
"""

import hashlib
import os
import re
import secrets
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from distgemm.atomic_files import rename_synced, write_synced
from distgemm.errors import ArgumentError, DistGemmError
from distgemm.outofcore.files import raw
from distgemm.outofcore.files.arrays import Contiguous, Window, writing
from distgemm.outofcore.files.registry import Destination
from distgemm.outofcore.resume import history, lock
from distgemm.outofcore.resume import record as records
from distgemm.outofcore.resume.record import AFRESH, Checkpoint, Fingerprint, FinishedJob, Record, identity, stamp
from distgemm.outofcore.resume.samples import array_sample, surroundings_sample
from distgemm.outofcore.shared_file import check_room, reserve

_LONGEST_NAME = 200


def _key(final: Path) -> str:
    return hashlib.sha256(os.fsencode(final)).hexdigest()[:12]


def _hidden(final: Path, suffix: str) -> Path:
    return final.parent / f".{final.name if len(os.fsencode(final.name)) <= _LONGEST_NAME else _key(final)}.{suffix}"


def output_lock(path: Path) -> AbstractContextManager[None]:
    """The lock to hold before a job looks at any file, since the output may be an input or hold other arrays."""
    return lock.locked(_hidden(Path(os.path.realpath(path)), "lock"), path)


def _is_readable(destination: Destination, array: Contiguous) -> bool:
    """Whether the reader of the format finds the array in its place, which is all that version 1 can be held to."""
    kind = destination.locator.format
    if kind is None or kind is raw.FORMAT:
        return True
    try:
        found = kind.open(array.path, destination.locator.name)
    except DistGemmError:
        return False
    if 0 in array.shape:
        return found.shape == array.shape
    # A format that has no name for a type holds it as plain bytes.
    is_typed = found.dtype in (array.dtype, f"V{array.dtype.itemsize}")
    return is_typed and replace(found, dtype=array.dtype) == array


class Output:
    """The partial file and the record of one job. Of `result` only the shape, type and order count."""

    def __init__(self, destination: Destination, result: Contiguous, job: Fingerprint, scratch: Path) -> None:
        self._destination, self._result, self._scratch = destination, result, scratch
        self._final = final = Path(os.path.realpath(destination.locator.path))
        self._scratch_stem = f".distgemm.{_key(final)}."
        self._name = "/".join(filter(None, (destination.locator.name or "").split("/")))
        self._is_input = str(final) in job.files
        self._old = self._kept_state()
        # A file that holds several arrays is carried over, so the result depends on it too.
        carried_over = {str(final): identity(final)} if destination.locator.name and final.exists() else {}
        self._job = job._replace(files=job.files | carried_over)
        self._record_path, self._draft = _hidden(final, "resume"), _hidden(final, "resume.new")
        self._checkpoint: Checkpoint | None = None
        self._history: list[FinishedJob] = []
        self._token = secrets.token_hex(4)
        self._is_worth_keeping = False
        self.notes: list[str] = []
        self.is_verified = False  # by this run, or by the one that has published it

    def _kept_state(self) -> str | None:
        """The state of an older output whose contents go into the new one, where a later change would be lost."""
        if not self._final.exists():
            return None
        return (
            identity(self._final) if self._destination.locator.name else stamp(self._final) if self._is_input else None
        )

    @property
    def _partial(self) -> Path:
        return _hidden(self._final, f"{self._token}.part")

    @property
    def _array(self) -> Contiguous:
        assert self._checkpoint is not None
        return replace(self._result, path=self._partial, offset=self._checkpoint.offset)

    @property
    def scratch_prefix(self) -> Path:
        return self._scratch / f"{self._scratch_stem}{self._token}."

    def open(self, resume: bool) -> tuple[Contiguous, list[Window]] | None:
        """The array to fill, and what is missing from it. None if an earlier run has done it all."""
        with writing(self._destination.locator.path, ArgumentError):
            stopped = self._load(resume)
            if resume and (
                done := history.earlier_run(self._history, self._job, self._final, self._destination.locator)
            ):
                self.is_verified = done.verified
                if not stopped:
                    self._tidy_up()
                return None
            self._checkpoint = self._adopt(stopped) if resume and stopped else self._create(stopped is not None)
        return self._array, self._checkpoint.unfinished

    def _load(self, resume: bool) -> Checkpoint | None:
        """Reads the history, and returns the job that has not finished, if there is one."""
        try:
            latest, earlier = records.load(self._record_path)
        except ArgumentError:
            if resume:
                raise
            return None
        self._history = list(earlier)
        if not latest or not latest.published or _hidden(self._final, f"{latest.token}.part").exists():
            return latest
        if latest.name is None:
            named = latest.job.options.get("--output", "").removeprefix(str(self._final)).removeprefix(":")
            latest = latest._replace(name="/".join(filter(None, named.split("/"))) or self._name)
        self._history = history.extended(earlier, latest, self._final)
        return None

    def _adopt(self, checkpoint: Checkpoint) -> Checkpoint:
        if changes := records.changes(checkpoint.job, self._job):
            raise ArgumentError(f"cannot resume {self._destination.locator}: {'; '.join(changes)}; {AFRESH}")
        self._token, self._is_worth_keeping, shape = checkpoint.token, True, self._result.shape
        if not self._partial.is_file() or self._partial.stat().st_size != checkpoint.size:
            raise ArgumentError(f"cannot resume: {self._partial} is missing or has changed its size; {AFRESH}")
        if checkpoint.offset + self._result.end > checkpoint.size or not all(
            len(starts) == len(extents) == len(shape)
            and all(i < i + n <= end for i, n, end in zip(starts, extents, shape))
            for starts, extents in checkpoint.unfinished
        ):
            raise ArgumentError(f"cannot resume from {self._record_path}: its parts lie outside the result; {AFRESH}")
        lock.check_abandoned(self._partial, self._destination.locator.path)
        array = replace(self._result, path=self._partial, offset=checkpoint.offset)
        surroundings = surroundings_sample(array)
        if not (
            surroundings == checkpoint.surroundings
            if checkpoint.surroundings
            else _is_readable(self._destination, array)
        ):
            raise ArgumentError(f"cannot resume: {self._partial} is damaged outside the result's elements; {AFRESH}")
        self._remove_leftovers(self._other_partials())
        return checkpoint._replace(job=self._job, surroundings=surroundings, name=self._name)

    def _create(self, has_stopped_job: bool) -> Checkpoint:
        leftovers = self._other_partials()
        if leftovers and has_stopped_job:
            self.notes.append("starting afresh; --resume would have kept the parts that an earlier run saved")
        self._history = history.without(self._history, self._job) if self._has_updates else []
        # First, because a record whose partial file is gone may say that its job has finished.
        self.discard()
        self._remove_leftovers(leftovers)
        kept = self._final.stat().st_size if self._destination.keeps_old else 0
        check_room(
            self._final.parent, self._result.end + kept, str(self._destination.locator), "free some, or write elsewhere"
        )
        with self._partial.open("xb") as file, writing(self._destination.locator.path):
            if self._final.exists():
                shutil.copymode(self._final, self._partial)
            array = replace(self._result, path=self._partial)
            array = replace(array, offset=self._destination.create(array))
            size = max(array.end, self._partial.stat().st_size)
            reserve(file.fileno(), size)
            os.fsync(file.fileno())
        everything = [((0,) * len(array.shape), array.shape)] * all(array.shape)
        return Checkpoint(
            self._job, self._token, array.offset, size, surroundings_sample(array), everything, self._name
        )

    @property
    def _has_updates(self) -> bool:
        return self._final.exists() and any(each.is_update for each in self._history)

    def _other_partials(self) -> list[Path]:
        """The partial files of jobs that were stopped or killed."""
        pattern = re.escape(_hidden(self._final, "").name) + r"[0-9a-f]{8}\.part"
        paths = [self._final.with_name(name) for name in os.listdir(self._final.parent) if re.fullmatch(pattern, name)]
        for path in paths:
            lock.check_abandoned(path, self._destination.locator.path)
        return [path for path in paths if path != self._partial]

    def _remove_leftovers(self, partials: list[Path]) -> None:
        for path in partials:
            path.unlink(missing_ok=True)
        self._remove_scratch(self._scratch_stem)

    def _remove_scratch(self, prefix: str) -> None:
        for path in self._scratch.glob(f"{prefix}*"):
            path.unlink(missing_ok=True)

    def _write_record(self, checkpoint: Checkpoint | None) -> None:
        with writing(self._record_path):
            write_synced(self._draft, records.encode(Record(checkpoint, self._history)))
            self._is_worth_keeping = checkpoint is not None
            rename_synced(self._draft, self._record_path)

    def _check_whole(self, is_thorough: bool) -> None:
        assert self._checkpoint is not None
        with writing(self._destination.locator.path):
            is_whole = self._partial.stat().st_size == self._checkpoint.size
            if is_whole and (not is_thorough or surroundings_sample(self._array) == self._checkpoint.surroundings):
                return
            self.discard()
        raise DistGemmError(
            f"{self._partial} has been damaged during the job; {self._destination.locator} was not written"
        )

    def save(self, unfinished: list[Window]) -> None:
        """Records a checkpoint. Every rank must have synced all that is not in `unfinished`."""
        assert self._checkpoint is not None
        self._check_whole(is_thorough=False)
        self._write_record(
            self._checkpoint._replace(unfinished=unfinished, published=None, sample=None, verified=False)
        )

    def publish(self) -> None:
        assert self._checkpoint is not None
        with writing(self._destination.locator.path):
            self._check_whole(is_thorough=True)
            if self._kept_state() != self._old and (self._final.exists() or self._destination.locator.name):
                self.save([])
                raise DistGemmError(
                    f"{self._destination.locator.path} has changed during the job, and those changes would be lost; "
                    f"the result is whole in {self._partial}"
                )
            sample = array_sample(self._array)
            done = self._checkpoint._replace(
                unfinished=[], published=stamp(self._partial), sample=sample, verified=self.is_verified
            )
            self._write_record(done)
            rename_synced(self._partial, self._final)
            self._history = history.extended(self._history, done, self._final)
            self._tidy_up()

    def _tidy_up(self) -> None:
        """Removes scratch files, and the record unless a resumed job would then replace its input twice."""
        self._remove_scratch(self._scratch_stem)
        if not self._has_updates:
            self._record_path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Forgets the saved parts, so that nothing goes on from them. The history stays."""
        if self._history:
            self._write_record(None)
        else:
            self._record_path.unlink(missing_ok=True)
        self._is_worth_keeping = False

    def close(self) -> None:
        with suppress(OSError):
            if self._checkpoint:
                self._draft.unlink(missing_ok=True)
                self._remove_scratch(self.scratch_prefix.name)
            if not self._is_worth_keeping:
                self._partial.unlink()
