"""Multiplies files: NumPy, HDF5, safetensors, NetCDF, MATLAB, Matrix Market or raw, also beyond memory."""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from pathlib import Path

from distgemm.cli import flags
from distgemm.cli.report import Report, table
from distgemm.diagnostics.benchmark import Outcome, headline
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, MemoryLimitError
from distgemm.layout.indices import Shape
from distgemm.outofcore.bus_errors import naming_bus_errors
from distgemm.outofcore.files.arrays import Array, Contiguous, Encoded, Window, reading, writing
from distgemm.outofcore.files.registry import Locator, destination_for, parse_locator
from distgemm.outofcore.inputs import (
    RAW_FIELDS,
    RAW_ROLES,
    ROLES,
    Input,
    add_raw_flags,
    notes_on,
    open_inputs,
    parse_order,
)
from distgemm.outofcore.parts import elements_in, parts_of
from distgemm.outofcore.product import FileProduct
from distgemm.outofcore.resume.output import Output, output_lock
from distgemm.outofcore.resume.record import Fingerprint
from distgemm.outofcore.resume.snapshot import Snapshot
from distgemm.outofcore.shared_file import SharedFile, check_room
from distgemm.outofcore.supervisor import STYLES, Stopped, Supervisor, noted_signals
from distgemm.outofcore.verification import verify_file
from distgemm.problem.operands import unanimous
from distgemm.problem.options import TYPE_FIELDS
from distgemm.quantities import format_bytes, parse_scalar
from distgemm.runtime.context import Context

_LOADED_BYTES = 1 << 20  # an input that needs converting is held in memory up to this size
_SAVE_SECONDS = (0.1, 30)  # the least and most between two saves; between them, saving gets a tenth of the time
# Everything that says what the result is. How it is computed (ranks, layouts, memory, kernels) may change on resuming.
_DECISIVE = (
    *ROLES,
    *("alpha", "beta", "trans_a", "trans_b", "epilog", "compute_type", "fast_accum", "reproducible", *TYPE_FIELDS),
    *(f"{role}_{field}" for role in RAW_ROLES for field in RAW_FIELDS),
    *("output", "out_order"),
)


def _number_or_file(text: str) -> complex | Locator:
    try:
        return parse_scalar(text)
    except ArgumentError:
        locator = parse_locator(text)
        if locator.format or os.path.exists(locator.path):
            return locator
        raise


def add_flags(parser: argparse.ArgumentParser) -> None:
    locator = flags.value(parse_locator)
    parser.add_argument("a", type=locator, metavar="A", help="a file, or FILE:NAME for one of its arrays")
    parser.add_argument("b", type=locator, metavar="B")
    parser.add_argument(
        "-o", "--output", type=locator, required=True, metavar="D", help=".npy, .h5, .safetensors or .raw"
    )
    parser.add_argument("--c", type=locator, metavar="C", help="added times beta, which is then 1 by default")
    parser.add_argument("--bias", type=locator, metavar="FILE", help="a vector of length n")
    parser.add_argument("--verify", action="store_true", help="check the result before it gets its name")
    parser.add_argument("--resume", action="store_true", help="go on from the parts that an earlier run saved, if any")
    parser.add_argument("--progress", type=str.lower, choices=STYLES, default="auto", help="on standard error")
    parser.add_argument(
        "--out-order", type=flags.value(parse_order), default="row", metavar="ORDER", help="row (default) or col"
    )
    parser.add_argument("--scratch", type=Path, metavar="DIR", help="for converted inputs (default: beside D)")
    add_raw_flags(parser)
    flags.add_product_flags(parser, "chosen for the files", _number_or_file)
    flags.add_context_flags(parser)


def execute(options: argparse.Namespace) -> Report:
    with noted_signals() as signals, flags.open_context(options) as context, ExitStack() as cleanup:
        signals.listen()  # again, because MPICH takes SIGUSR1 as it starts
        job = _Job(context, options, Supervisor(context._dispatcher.team, signals, options.progress), cleanup)
        try:
            return job.run()
        except Stopped as reason:
            job.supervisor.note(
                f"stopped by {reason} with {job.finished:.1%} of the result saved; --resume goes on from there"
            )
    raise SystemExit(os.EX_TEMPFAIL)


class _Job:
    def __init__(
        self, context: Context, options: argparse.Namespace, supervisor: Supervisor, cleanup: ExitStack
    ) -> None:
        self.context, self.options, self.supervisor, self.cleanup = context, options, supervisor, cleanup
        if options.output.format:  # any other output is refused later
            supervisor.on_first_rank(
                lambda: cleanup.enter_context(output_lock(options.output.path)), "locking the output"
            )
        self.inputs = inputs = supervisor.alone(lambda: open_inputs(options), "opening the inputs")
        # Only the first rank keeps one, since inodes and cached times may differ between nodes.
        self.snapshot = supervisor.alone(
            lambda: None if supervisor.team.rank else Snapshot(inputs), "opening the inputs"
        )
        contents = str({role: (each.stored.shape, each.type) for role, each in inputs.items()})
        unanimous(supervisor.allgather_checked(lambda: contents, "opening the inputs"), "what the files hold")
        for note in notes_on(inputs):
            supervisor.note(note)
        self.scratch = options.scratch or Path(os.path.realpath(options.output.path)).parent
        self.product = FileProduct(context, options, inputs, supervisor, self.scratch)
        cleanup.callback(self.product.close)
        self.unfinished: list[Window] = []
        self.parts = 0

    @property
    def finished(self) -> float:
        return 1 - elements_in(self.unfinished) / max(prod(self.product.shape), 1)

    def run(self) -> Report:
        supervisor, product, options = self.supervisor, self.product, self.options
        opened = supervisor.on_first_rank(self._open_output, "creating the output")
        resumed, seconds, verdict = 1.0, 0.0, None
        if opened is None:
            if options.verify and not supervisor.on_first_rank(lambda: self.output.is_verified, "verification"):
                raise ArgumentError(
                    f"an earlier run has finished {options.output} without --verify, which checks a result only "
                    "before it gets its name; leave --verify out"
                )
            done = "finished and verified" if options.verify else "finished"
            supervisor.note(f"an earlier run has {done} {options.output}; without --resume it is computed again")
        else:
            result, self.unfinished, prefix = opened
            if (resumed := self.finished) and prod(product.shape):
                supervisor.note(f"resuming with {resumed:.1%} of the result saved")
            supervisor.stop_if_asked()
            with self._naming_changed_files(result, prefix):
                arrays = self._read_inputs(prefix)
                start = time.perf_counter()
                self._multiply(arrays, result)
                seconds = time.perf_counter() - start
                product.close()
                if options.verify:
                    verdict = verify_file(product, arrays, supervisor.alone(result.map, "verification"), supervisor)
                    if verdict.failure:
                        supervisor.on_first_rank(lambda: self.output.discard(), "verification")
                        raise DistGemmError(f"{verdict.failure}; {options.output} was not written")
            supervisor.on_first_rank(self._publish, "writing the output")

        tflops = product.problem.flops * (1 - resumed) / seconds / 1e12 if seconds else 0.0
        outcome = Outcome(product.stats, product.problem.extents, seconds, tflops, verdict)
        rows = [*outcome.columns().items(), ("parts", f"{self.parts} of shape {product.part}")]
        rows.append(("wrote" if opened else "kept", f"{options.output}: {product.type} of shape {product.shape}"))
        facts = outcome.facts(self.context) | {"parts": self.parts, "resumed": resumed * bool(prod(product.shape))}
        return Report(facts, f"{headline(self.context, outcome, self.inputs['a'].type)}\n{table(rows)}")

    def _copied(self) -> dict[str, Input]:
        """The inputs that go through scratch files."""
        return {
            role: each for role, each in self.inputs.items() if not each.is_mappable and each.nbytes > _LOADED_BYTES
        }

    def _open_output(self) -> tuple[Contiguous, list[Window], Path] | None:
        options, product = self.options, self.product
        for each in self.inputs.values():
            if isinstance(each.stored, Encoded) and each.stored.block_bytes > product.host_bytes:
                raise MemoryLimitError(
                    f"decoding a chunk of {each.locator} takes {format_bytes(each.stored.block_bytes)}, but a rank has "
                    f"{format_bytes(product.host_bytes)}; store it as HDF5 in smaller chunks, or use fewer ranks on "
                    "a node"
                )
        if options.scratch and not options.scratch.is_dir():
            raise ArgumentError(f"--scratch {options.scratch} is not a folder")
        destination = destination_for(options.output, product.type.dtype, options.out_order == "col")
        assert self.snapshot is not None
        job = Fingerprint(self._decisive_options(), self.snapshot.files, self.snapshot.sources)
        result = Contiguous(destination.locator.path, product.shape, product.type.dtype, 0, destination.is_fortran)
        with reading(options.output.path, "readable"):
            self.output = Output(destination, result, job, self.scratch)
        self.cleanup.callback(self.output.close)
        opened = self.output.open(options.resume)
        for note in self.output.notes:
            self.supervisor.note(note)
        if opened and (copied := self._copied()):
            what = f"converting {', '.join(str(each.locator) for each in copied.values())}"
            with writing(self.scratch):
                check_room(self.scratch, sum(each.nbytes for each in copied.values()), what, "name another --scratch")
        return opened and (*opened, self.output.scratch_prefix)

    def _decisive_options(self) -> dict[str, str]:
        settled = flags.settings_of(self.options, self.context.size).options
        values = vars(self.options) | {"epilog": settled.epilog, "compute_type": settled.compute_type}
        words = {}
        for name in _DECISIVE:
            if isinstance(value := values[name], Locator):
                value = value._replace(path=Path(os.path.realpath(value.path)))
            if value is not None and value is not False:
                words[name.upper() if name in ("a", "b") else flags.flag(name)] = str(value)
        return words

    def _read_inputs(self, prefix: Path) -> dict[str, Array]:
        arrays, copies = {}, dict[tuple[object, ...], Array]()
        for role, each in self.inputs.items():
            if role not in self._copied():
                arrays[role] = self.supervisor.alone(each.map if each.is_mappable else each.load, "reading the inputs")
                continue
            # A Gram matrix has one file for both operands.
            key = (each.locator, each.type, each.stored)
            if key not in copies:
                copies[key] = each.copy(path := Path(f"{prefix}{role}"), self.supervisor, self.product.spans_nodes)
                self.supervisor.alone(partial(self._note_copy, path), "reading the inputs")
            arrays[role] = copies[key]
        self.supervisor.on_first_rank(lambda: self._check_unchanged(are_mapped=False), "reading the inputs")
        return arrays

    def _note_copy(self, path: Path) -> None:
        if self.snapshot:
            self.snapshot.add(path)

    def _multiply(self, arrays: dict[str, Array], result: Contiguous) -> None:
        supervisor, product, name, total = self.supervisor, self.product, self.options.output.path, prod(result.shape)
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

        file, next_save = supervisor.alone(open_result, "creating the output"), time.monotonic() + _SAVE_SECONDS[0]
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
                    if rest or self.options.verify:
                        supervisor.stop_if_asked()
                show(total - elements_in(rest))
        supervisor.allgather_checked(file.close, "writing the output")

    def _check_unchanged(self, *, are_mapped: bool = True, by_contents: bool = False) -> None:
        """On the first rank. A file that is removed or replaced lives on in the ranks' maps."""
        assert self.snapshot is not None
        changed = self.snapshot.written_to()
        changed = changed or (None if are_mapped else self.snapshot.replaced())
        changed = changed or (self.snapshot.resampled() if by_contents else None)
        if changed:
            with writing(self.options.output.path):
                self.output.discard()
            raise DistGemmError(f"{changed} has changed during the job; {self.options.output} was not written")

    @contextmanager
    def _naming_changed_files(self, result: Contiguous, prefix: Path) -> Iterator[None]:
        """A file that changes while it is read is the cause of whichever failure or bus error follows."""
        mapped = [str(each.stored.paths[0]) for each in self.inputs.values()]
        written = {f"{prefix}{role}": each.nbytes for role, each in self._copied().items()}
        try:
            with naming_bus_errors(mapped, written | {str(result.path): result.end}, str(self.options.output)):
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
        self.output.is_verified = self.options.verify
        self.output.publish()
