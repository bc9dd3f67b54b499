"""A file job from start to end: open, convert, multiply and save part by part, verify, publish."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, MemoryLimitError
from distgemm.layout.indices import Shape
from distgemm.outofcore.bus_errors import naming_bus_errors
from distgemm.outofcore.files.arrays import Array, Contiguous, Encoded, Window, reading, writing
from distgemm.outofcore.files.registry import destination_for
from distgemm.outofcore.inputs import Input, notes_on, open_inputs
from distgemm.outofcore.parts import elements_in, parts_of
from distgemm.outofcore.product import FileProduct
from distgemm.outofcore.resume.output import Output, output_lock
from distgemm.outofcore.resume.record import Fingerprint
from distgemm.outofcore.resume.snapshot import Snapshot
from distgemm.outofcore.settings import JobSettings
from distgemm.outofcore.shared_file import SharedFile, check_room
from distgemm.outofcore.supervisor import Signals, Stopped, Supervisor
from distgemm.outofcore.verification import verify_file
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import unanimous
from distgemm.quantities import format_bytes
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources
from distgemm.verify import Outcome, Verdict

_LOADED_BYTES = 1 << 20  # an input that needs converting is held in memory up to this size
_SAVE_SECONDS = (0.1, 30)  # the least and most between two saves; between them, saving gets a tenth of the time


class JobResult(NamedTuple):
    """What a job that has finished did."""

    outcome: Outcome
    type_a: ElementType
    type: ElementType  # of the result
    shape: Shape
    part: Shape
    parts: int  # how many this run has multiplied
    resumed: float  # the fraction that earlier runs had saved
    is_kept: bool  # whether an earlier run had also given the result its name


def run_job(context: Context, settings: JobSettings, signals: Signals) -> JobResult | None:
    """The job's result, or None on every rank if a signal has stopped it. Collective."""
    supervisor = Supervisor(Resources(context).team, signals, settings.progress)
    with ExitStack() as cleanup:
        job = _Job(context, settings, supervisor, cleanup)
        try:
            return job.run()
        except Stopped as reason:
            supervisor.note(
                f"stopped by {reason} with {job.finished:.1%} of the result saved; --resume goes on from there"
            )
    return None


class _Job:
    """One run of a job on one rank. Only the first rank has an `output` and a `snapshot`."""

    def __init__(self, context: Context, settings: JobSettings, supervisor: Supervisor, cleanup: ExitStack) -> None:
        self.settings, self.supervisor, self.cleanup = settings, supervisor, cleanup
        if settings.output.format:  # any other output is refused later
            supervisor.on_first_rank(
                lambda: cleanup.enter_context(output_lock(settings.output.path)), "locking the output"
            )
        self.inputs = inputs = supervisor.on_each_rank(lambda: open_inputs(settings), "opening the inputs")
        # Only the first rank keeps one, since inodes and cached times may differ between nodes.
        self.snapshot = supervisor.on_each_rank(
            lambda: None if supervisor.team.rank else Snapshot(inputs), "opening the inputs"
        )
        contents = str({role: (each.stored.shape, each.type) for role, each in inputs.items()})
        unanimous(supervisor.allgather_checked(lambda: contents, "opening the inputs"), "what the files hold")
        for note in notes_on(inputs):
            supervisor.note(note)
        self.scratch = settings.scratch or Path(os.path.realpath(settings.output.path)).parent
        self.product = FileProduct(context, settings, inputs, supervisor, self.scratch)
        cleanup.callback(self.product.close)
        self.unfinished: list[Window] = []
        self.parts = 0

    @property
    def finished(self) -> float:
        return 1 - elements_in(self.unfinished) / max(prod(self.product.shape), 1)

    def run(self) -> JobResult:
        product = self.product
        opened = self.supervisor.on_first_rank(self._open_output, "creating the output")
        resumed, seconds, verdict = 1.0, 0.0, None
        if opened is None:
            self._keep_earlier_result()
        else:
            result, self.unfinished, prefix = opened
            if (resumed := self.finished) and prod(product.shape):
                self.supervisor.note(f"resuming with {resumed:.1%} of the result saved")
            self.supervisor.stop_if_asked()
            with self._naming_changed_files(result, prefix):
                arrays = self._read_inputs(prefix)
                start = time.perf_counter()
                self._multiply(arrays, result)
                seconds = time.perf_counter() - start
                product.close()
                verdict = self._verify(arrays, result) if self.settings.verify else None
            self.supervisor.on_first_rank(self._publish, "writing the output")

        tflops = product.problem.flops * (1 - resumed) / seconds / 1e12 if seconds else 0.0
        outcome = Outcome(product.stats, product.extents, seconds, tflops, verdict)
        type_a, resumed = self.inputs["a"].type, resumed * bool(prod(product.shape))
        return JobResult(outcome, type_a, product.type, product.shape, product.part, self.parts, resumed, not opened)

    def _keep_earlier_result(self) -> None:
        output, verify = self.settings.output, self.settings.verify
        if verify and not self.supervisor.on_first_rank(lambda: self.output.is_verified, "verification"):
            raise ArgumentError(
                f"an earlier run has finished {output} without --verify, which checks a result only before it gets "
                "its name; leave --verify out"
            )
        done = "finished and verified" if verify else "finished"
        self.supervisor.note(f"an earlier run has {done} {output}; without --resume it is computed again")

    def _verify(self, arrays: dict[str, Array], result: Contiguous) -> Verdict:
        supervisor = self.supervisor
        verdict = verify_file(self.product, arrays, supervisor.on_each_rank(result.map, "verification"), supervisor)
        if verdict.failure:
            supervisor.on_first_rank(lambda: self.output.discard(), "verification")
            raise DistGemmError(f"{verdict.failure}; {self.settings.output} was not written")
        return verdict

    def _copied(self) -> dict[str, Input]:
        """The inputs that go through scratch files."""
        return {
            role: each for role, each in self.inputs.items() if not each.is_mappable and each.nbytes > _LOADED_BYTES
        }

    def _open_output(self) -> tuple[Contiguous, list[Window], Path] | None:
        """The array to fill, what it lacks and the prefix of scratch files, or None if an earlier run did it all."""
        settings, product = self.settings, self.product
        for each in self.inputs.values():
            if isinstance(each.stored, Encoded) and each.stored.block_bytes > product.host_bytes:
                raise MemoryLimitError(
                    f"decoding a chunk of {each.locator} takes {format_bytes(each.stored.block_bytes)}, but a rank has "
                    f"{format_bytes(product.host_bytes)}; store it as HDF5 in smaller chunks, or use fewer ranks on "
                    "a node"
                )
        if settings.scratch and not settings.scratch.is_dir():
            raise ArgumentError(f"--scratch {settings.scratch} is not a folder")
        destination = destination_for(settings.output, product.type.dtype, settings.is_fortran)
        assert self.snapshot is not None
        fingerprint = Fingerprint(settings.decisive(), self.snapshot.files, self.snapshot.fingerprints)
        result = Contiguous(destination.locator.path, product.shape, product.type.dtype, 0, destination.is_fortran)
        with reading(settings.output.path, "readable"):
            self.output = Output(destination, result, fingerprint, self.scratch)
        self.cleanup.callback(self.output.close)
        opened = self.output.open(settings.resume)
        for note in self.output.notes:
            self.supervisor.note(note)
        if opened and (copied := self._copied()):
            what = f"converting {', '.join(str(each.locator) for each in copied.values())}"
            with writing(self.scratch):
                check_room(self.scratch, sum(each.nbytes for each in copied.values()), what, "name another --scratch")
        return opened and (*opened, self.output.scratch_prefix)

    def _read_inputs(self, prefix: Path) -> dict[str, Array]:
        arrays, copies = {}, dict[tuple[object, ...], Array]()
        for role, each in self.inputs.items():
            if role not in self._copied():
                arrays[role] = self.supervisor.on_each_rank(
                    each.map if each.is_mappable else each.load, "reading the inputs"
                )
                continue
            # A Gram matrix has one file for both operands.
            key = (each.locator, each.type, each.stored)
            if key not in copies:
                copies[key] = each.copy(path := Path(f"{prefix}{role}"), self.supervisor, self.product.spans_nodes)
                self.supervisor.on_each_rank(partial(self._note_copy, path), "reading the inputs")
            arrays[role] = copies[key]
        self.supervisor.on_first_rank(lambda: self._check_unchanged(are_mapped=False), "reading the inputs")
        return arrays

    def _note_copy(self, path: Path) -> None:
        if self.snapshot:
            self.snapshot.add(path)

    def _multiply(self, arrays: dict[str, Array], result: Contiguous) -> None:
        supervisor, product, name, total = self.supervisor, self.product, self.settings.output.path, prod(result.shape)
        if not self.unfinished:
            return

        def open_result() -> SharedFile:
            if not result.path.exists():
                raise ArgumentError(f"cannot write {name}: its folder must be one that all ranks share")
            file = SharedFile(result, name, product.spans_nodes)
            self.cleanup.callback(file.close)
            return file

        def write(starts: Shape, values: Array) -> bool:
            file.write(starts, values)
            return time.monotonic() > next_save

        file, next_save = (
            supervisor.on_each_rank(open_result, "creating the output"),
            time.monotonic() + _SAVE_SECONDS[0],
        )
        with supervisor.progress("multiplying", total, total - elements_in(self.unfinished)) as show:
            for part, rest in parts_of(self.unfinished, product.part):
                product.read_ahead(arrays, part)
                for starts, extents in rest[:1]:
                    product.read_ahead(arrays, (starts, tuple(map(min, extents, product.part))))
                is_due = any(
                    supervisor.allgather_checked(partial(write, *product.multiply(arrays, part)), "writing the output")
                )
                self.parts += 1
                if is_due or supervisor.stop_reason or not rest:
                    start, self.unfinished = time.monotonic(), rest
                    supervisor.allgather_checked(file.sync, "writing the output")
                    supervisor.on_first_rank(self._save, "saving the record")
                    pause = min(max(10 * (time.monotonic() - start), _SAVE_SECONDS[0]), _SAVE_SECONDS[1])
                    next_save = time.monotonic() + pause
                    if rest or self.settings.verify:
                        supervisor.stop_if_asked()
                show(total - elements_in(rest))
        supervisor.allgather_checked(file.close, "writing the output")

    def _check_unchanged(self, *, are_mapped: bool = True, by_contents: bool = False) -> None:
        """Fails the job if an input has changed. One that is removed or replaced lives on in the ranks' maps."""
        assert self.snapshot is not None
        changed = self.snapshot.written_to()
        changed = changed or (None if are_mapped else self.snapshot.replaced())
        changed = changed or (self.snapshot.resampled() if by_contents else None)
        if changed:
            with writing(self.settings.output.path):
                self.output.discard()
            raise DistGemmError(f"{changed} has changed during the job; {self.settings.output} was not written")

    @contextmanager
    def _naming_changed_files(self, result: Contiguous, prefix: Path) -> Iterator[None]:
        """Blames a failure or bus error on a file that has changed while it was read, if one has."""
        mapped = [str(each.stored.paths[0]) for each in self.inputs.values()]
        written = {f"{prefix}{role}": each.nbytes for role, each in self._copied().items()}
        try:
            with naming_bus_errors(mapped, written | {str(result.path): result.end}, str(self.settings.output)):
                yield
        except DistGemmError as error:
            if not isinstance(error, CommunicationError) and not self.supervisor.team.failure:
                self.supervisor.on_first_rank(lambda: self._check_unchanged(by_contents=True), "reading the inputs")
            raise

    def _save(self) -> None:
        self._check_unchanged()
        self.output.save(self.unfinished)

    def _publish(self) -> None:
        self._check_unchanged(by_contents=True)
        self.output.is_verified = self.settings.verify
        self.output.publish()
