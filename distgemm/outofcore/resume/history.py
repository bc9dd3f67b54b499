"""The jobs that have written into one file, so that resuming never feeds a job its own result.

An array is known by the sample of its contents, whichever name or link leads to it.
"""

from collections.abc import Sequence
from pathlib import Path

from distgemm.errors import ArgumentError
from distgemm.outofcore.resume.record import Checkpoint, Fingerprint, FinishedJob, checksum, stamp


def _digests(job: Fingerprint, file: Path) -> tuple[str, str, str | None]:
    """The digests of a `FinishedJob`, without the file's own identity and inputs, which the result changes."""
    files = {path: each for path, each in job.files.items() if path != str(file)}
    inputs = {role: each for role, each in (job.inputs or {}).items() if each.path != str(file)}
    return checksum(job.options), checksum(files), None if job.inputs is None else checksum(inputs)


def _is_update(job: Fingerprint, file: Path) -> bool:
    if job.inputs is None:
        return str(file) in job.files
    return any(each.path == str(file) for each in job.inputs.values())


def _may_read(job: Fingerprint, file: Path, earlier: FinishedJob) -> bool:
    """Whether an input of the job is the result of the earlier one, or cannot be told from it."""
    if job.inputs is None or earlier.sample is None:
        return _is_update(job, file)
    return any(each.path == str(file) and each.sample == earlier.sample for each in job.inputs.values())


def extended(history: Sequence[FinishedJob], checkpoint: Checkpoint, file: Path) -> list[FinishedJob]:
    """The history once the result of `checkpoint` has its name. Without an update in it, nothing needs keeping."""
    job, name, published = checkpoint.job, checkpoint.name, checkpoint.published
    assert name is not None and published is not None
    if any(each.name == name and _may_read(job, file, each) for each in history):
        kept = [each for each in history if each.name != name or each.options]
    else:  # the array begins anew, and what was done to it before can be done again
        kept = [each for each in history if each.name != name]
    before = job.files.get(str(file), "")
    kept = [each._replace(stamp=published) if before.startswith(each.stamp) else each for each in kept]
    own = FinishedJob(
        *_digests(job, file), name, checkpoint.sample, published, _is_update(job, file), checkpoint.verified
    )
    return [*kept, own]


def without(history: Sequence[FinishedJob], job: Fingerprint) -> list[FinishedJob]:
    """The history as a job starts afresh. What an earlier run of it has written is still known."""
    options = checksum(job.options)
    return [each._replace(options="") if each.options == options else each for each in history]


def earlier_run(history: Sequence[FinishedJob], job: Fingerprint, file: Path, label: object) -> FinishedJob | None:
    """The run that has done the job, or None if it is safe to do now. Where it is neither, resuming is refused."""
    options, files, inputs = _digests(job, file)
    place = next((place for place, each in enumerate(history) if each.options == options), None)
    if place is None or not file.exists():
        return None
    own = history[place]
    if own.inputs is None:
        has_same_inputs = not any(each.decoding for each in (job.inputs or {}).values())
    else:
        has_same_inputs = own.inputs == inputs
    results_read = [each for each in history[place:] if _may_read(job, file, each)]
    is_untouched = own.stamp == stamp(file)
    if is_untouched and own.files == files and has_same_inputs and all(each.name == own.name for each in results_read):
        return own
    # Of a result without a sample nothing is known once another program has written to the file.
    if any(each.sample is not None or each.stamp == stamp(file) for each in results_read):
        raise ArgumentError(
            f"an earlier run has already updated {label}, and that file or another input has changed since; leave "
            "this job out, or leave --resume out to apply the update again"
        )
    return None
