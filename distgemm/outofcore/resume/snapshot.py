"""Detects changes to the files that a job reads, which must stay as they are until its result has its name."""

from os.path import realpath
from pathlib import Path

from distgemm.outofcore.files.arrays import reading
from distgemm.outofcore.inputs import Input
from distgemm.outofcore.resume.record import InputFingerprint, identity, stamp
from distgemm.outofcore.resume.samples import array_sample


class Snapshot:
    """The state of the inputs as the job begins, and of their converted copies once those are whole."""

    def __init__(self, inputs: dict[str, Input]) -> None:
        self._arrays = {role: each.stored for role, each in inputs.items()}
        self._stamps: dict[Path, tuple[int, str]] = {}
        paths = [Path(realpath(path)) for each in inputs.values() for path in (each.locator.path, *each.stored.paths)]
        with reading("an input", "readable"):
            self.files = {str(path): identity(path) for path in paths}
            for path in paths:
                self.add(path)
            self.fingerprints = {
                role: InputFingerprint(realpath(array.paths[0]), array.decoding, array_sample(array))
                for role, array in self._arrays.items()
            }

    def add(self, path: Path) -> None:
        with reading(path, "readable"):
            self._stamps[path] = path.stat().st_ino, stamp(path)

    def _is_in_place(self, path: Path) -> bool:
        return path in self._stamps and path.exists() and path.stat().st_ino == self._stamps[path][0]

    def replaced(self) -> Path | None:
        """A file that was removed or replaced, which matters only until the ranks have mapped it."""
        with reading("an input", "readable"):
            return next((path for path in self._stamps if not self._is_in_place(path)), None)

    def written_to(self) -> Path | None:
        """A file whose size or time has changed."""
        with reading("an input", "readable"):
            stamps = self._stamps.items()
            return next((path for path, (_, old) in stamps if self._is_in_place(path) and stamp(path) != old), None)

    def resampled(self) -> Path | None:
        """A file whose contents have changed, as they can through a map while its times stay."""
        with reading("an input", "readable"):
            for role, array in self._arrays.items():
                is_in_place = all(self._is_in_place(Path(realpath(path))) for path in array.paths)
                if is_in_place and array_sample(array) != self.fingerprints[role].sample:
                    return Path(self.fingerprints[role].path)
        return None
