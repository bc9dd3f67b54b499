"""The choice among cuBLASLt's candidates: by number, by rule, or by timing them."""

import re
from statistics import median

import numpy as np
from cupy.cuda import runtime

from distgemm.backends.cuda.cublaslt import tuning_cache
from distgemm.backends.cuda.cublaslt.descriptors import Candidate, Descriptors
from distgemm.backends.cuda.cublaslt.signature import MatrixLayout, Signature
from distgemm.backends.cuda.driver import DeviceMemory, Event, copy_bytes
from distgemm.backends.host import Array, store
from distgemm.errors import MemoryLimitError, UnsupportedError
from distgemm.ir.operations import BUFFER_ALIGNMENT, aligned
from distgemm.problem.elements import INT8
from distgemm.problem.options import GemmAlgo

_PATTERN_ELEMENTS = 65521  # prime, so that no two rows of a matrix repeat each other
_CLEAR_WIN = 0.98
_CHECKED_ELEMENTS = 1 << 22  # results are compared in pieces of this many
_STREAM = 0
_FAIR_TILE = 128 * 128
_LONG_SIDE, _ENTRIES_PER_SM = 1024, 4 * 128 * 256  # from here on, the largest tiles leave few lanes and few SMs idle


def untimed_candidate(descriptors: Descriptors, algo: GemmAlgo | str, sm_count: int) -> Candidate:
    """The candidate that `algo` names, or that autotune starts from."""
    is_large_int8 = _is_batch_of_large_int8(descriptors.signature, sm_count)
    if algo is GemmAlgo.DEFAULT and not is_large_int8:
        assert descriptors.first is not None
        return descriptors.first
    candidates = descriptors.candidates
    if algo.endswith("tensor_op"):
        candidates = [each for each in candidates if each.uses_tensor_cores] or candidates
    if not (match := re.search(r"\d+", algo)):
        if not is_large_int8 or candidates[0].tile_area >= _FAIR_TILE:
            return candidates[0]
        # cuBLASLt's first choice is often too small a tile for these, and then takes up to 40% longer.
        return max((each for each in candidates if each.is_akin_to(candidates[0])), key=lambda each: each.tile_area)
    if (number := int(match[0])) >= len(candidates):
        raise UnsupportedError(
            f"algo is '{algo}', but cuBLASLt offers only {len(candidates)} such candidate(s) for this rank's "
            f"product; use a number below {len(candidates)}, 'default' or 'autotune'"
        )
    return candidates[number]


def _is_batch_of_large_int8(signature: Signature, sm_count: int) -> bool:
    left, _, _, d = signature.operands[:4]
    assert left and d
    if left.type is not INT8 or signature.batch == 1:
        return False
    return min(d.rows, d.columns) >= _LONG_SIDE and signature.batch * d.rows * d.columns >= sm_count * _ENTRIES_PER_SM


def tuned_candidate(descriptors: Descriptors, default: Candidate, key: str, room: int, notes: list[str]) -> Candidate:
    """The fastest candidate, from the tuning cache or from a trial that may take `room` bytes."""
    configuration = tuning_cache.load(key)
    for candidate in descriptors.candidates:
        if candidate.configuration == configuration:
            notes.append("autotune took its choice from the cache")
            return candidate
    winner = _Trial(descriptors, room).winner(default)
    notes.append(f"autotune timed {len(descriptors.candidates)} candidates")
    try:
        tuning_cache.save(key, winner.configuration)
    except OSError as error:
        notes.append(f"autotune could not save its choice: {error}")
    return winner


class _Trial:
    """Runs candidates on random scratch operands with the real ones' strides and alignments."""

    def __init__(self, descriptors: Descriptors, room: int) -> None:
        self.descriptors, signature = descriptors, descriptors.signature
        workspace_bytes = max(each.workspace for each in descriptors.candidates)
        self.counts = [
            each.batch_stride * (signature.batch - 1) + each.ld * (each.columns - 1) + each.rows if each else 0
            for each in signature.operands
        ]
        sizes = [
            aligned(n * each.type.size) + BUFFER_ALIGNMENT if each else 0
            for n, each in zip(self.counts, signature.operands)
        ]
        if (need := sum(sizes) + workspace_bytes) > room:
            raise MemoryLimitError(
                f"autotune needs {need} bytes for scratch operands, but the limit is {room}; raise memory_limit, "
                "or use algo='default'"
            )
        self.memory = DeviceMemory(need)
        self.pointers, address = [], self.memory.address
        for operand, size, count in zip(signature.operands, sizes, self.counts):
            self.pointers.append(address + (operand.alignment if operand else 0))
            address += size
            if operand:
                _fill_randomly(self.pointers[-1], operand, count, seed=len(self.pointers))
        self.workspace = address
        has_c = signature.operands[2] is not None
        self.pointers[2] = self.pointers[2 if has_c else 3]
        descriptors.set_scalars(1, int(has_c))

    def _run(self, candidate: Candidate, repeats: int = 1) -> None:
        run = self.descriptors.runner(candidate)
        for _ in range(repeats):
            run(_STREAM, self.workspace, *self.pointers[:4], self.pointers[4:])

    def _milliseconds(self, candidate: Candidate, repeats: int) -> float:
        start = Event(runtime.eventDefault).record(_STREAM)
        self._run(candidate, repeats)
        stop = Event(runtime.eventDefault).record(_STREAM)
        stop.synchronize()
        return float(runtime.eventElapsedTime(start.handle, stop.handle)) / repeats

    def _race(self, candidates: list[Candidate], rounds: int, repeats: int) -> list[float]:
        """The candidates' median times. They take turns, because a card slows down as it heats up."""
        times = [[self._milliseconds(each, repeats) for each in candidates] for _ in range(rounds)]
        return [median(column) for column in zip(*times)]

    def winner(self, default: Candidate) -> Candidate:
        try:
            candidates = self.descriptors.candidates
            rivals = [each for each in candidates if each is not default]
            first = self._race(candidates, 1, 1)  # also loads the kernels
            repeats = min(50, max(1, int(2 / max(min(first), 1e-3))))
            heats = self._race(rivals, 1, repeats)
            finalists = [default, *(rivals[i] for i in np.argsort(heats)[:3])]
            times = self._race(finalists, 7, repeats)
            for index in sorted(range(len(times)), key=times.__getitem__):
                if times[index] < _CLEAR_WIN * times[0] and self._agree(finalists[index], default):
                    return finalists[index]
            return default
        finally:
            self.memory.free()

    def _result(self, candidate: Candidate) -> Array:
        d = self.descriptors.signature.operands[3]
        assert d is not None
        runtime.memsetAsync(self.pointers[3], 0x33, self.counts[3] * d.type.size, _STREAM)
        self._run(candidate)
        result = np.empty(self.counts[3], d.type.dtype)
        copy_bytes(result.ctypes.data, self.pointers[3], result.nbytes, _STREAM)
        runtime.streamSynchronize(_STREAM)
        return result

    def _agree(self, candidate: Candidate, default: Candidate) -> bool:
        """Whether two results differ at most in the last rounding, as they must on these small integers."""
        mine, theirs = self._result(candidate), self._result(default)
        d = self.descriptors.signature.operands[3]
        tolerance = 4 * d.type.roundoff if d else 0
        for start in range(0, len(mine), _CHECKED_ELEMENTS):
            x, y = (each[start : start + _CHECKED_ELEMENTS] for each in (mine, theirs))
            if x.tobytes() != y.tobytes() and not np.allclose(
                x.astype(complex), y.astype(complex), tolerance, tolerance
            ):
                return False
        return True


def _fill_randomly(address: int, operand: MatrixLayout, count: int, seed: int) -> None:
    type_, random = operand.type, np.random.default_rng(seed)
    values = random.integers(-4, 5, (2, min(count, _PATTERN_ELEMENTS))).astype(float)
    pattern = np.empty(values.shape[1], type_.dtype)
    store(pattern, type_, values[0] + 1j * values[1] if type_.is_complex else values[0])
    filled, nbytes = pattern.nbytes, count * type_.size
    copy_bytes(address, pattern.ctypes.data, filled, _STREAM)
    while filled < nbytes:
        copy_bytes(address + filled, address, min(filled, nbytes - filled), _STREAM)
        filled *= 2
