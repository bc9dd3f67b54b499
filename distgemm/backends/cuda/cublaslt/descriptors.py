"""cuBLASLt's objects: the handle, the descriptors of a product, and the candidates that its heuristic offers.

A new shape pays for all that is done here before its first launch, so nothing is asked before it is needed.
"""

import ctypes
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from nvmath.bindings import cublasLt as lt

from distgemm.backends.cuda.cublaslt.signature import MatrixLayout, Signature
from distgemm.backends.cuda.driver import owned
from distgemm.cluster.cublas_bugs import SUSPECT_ALGORITHMS, Choice, bugs_of, is_trusted
from distgemm.problem import elements as el

_DATA_TYPES = {
    el.FLOAT32: 0,
    el.FLOAT64: 1,
    el.FLOAT16: 2,
    el.INT8: 3,
    el.COMPLEX64: 4,
    el.COMPLEX128: 5,
    el.INT32: 10,
    el.BFLOAT16: 14,
    el.E4M3: 28,
    el.E5M2: 29,
}
# Alpha and beta, each as a real and an imaginary part, of which a real product reads the first.
_SCALARS = {
    sums: struct.Struct("4" + code) for sums, code in zip((el.FLOAT16, el.INT32, *el.BLAS_TYPES), "eifdfd", strict=True)
}
_SCALE_MODES = {"O": "OUTER_VEC_32F", "V": "VEC128_32F", "B": "BLK128x128_32F"}
_TENSOR_OP_FLAGS = 0xFE
# Gauss's three-multiplication kernels lose a real or imaginary part that is much smaller than the other.
_GAUSSIAN_FLAG = 1 << 32
_MOST_CANDIDATES = 32
_MOST_ALGORITHMS = 128
_TILE_NAMES = {tile.value: tile.name for tile in lt.MatmulTile}  # such as TILE_128x256
Desc, Config, Reduction = lt.MatmulDescAttribute, lt.MatmulAlgoConfigAttribute, lt.ReductionScheme
_ALGORITHM_ID = Config.ID.value
_CONFIG_TYPES = {name: lt.get_matmul_algo_config_attribute_dtype(name)() for name in Config}
_VECTOR_POINTERS = Desc.BIAS_POINTER, Desc.A_SCALE_POINTER, Desc.B_SCALE_POINTER


class _HeuristicResult(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algo", ctypes.c_uint64 * 8),
        ("workspace", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


def _set(setter: Any, owner: int, attribute: int, value: int, size: int = 4) -> None:
    """Sets an attribute of `size` bytes, which are the word's first, since CUDA's hosts are little-endian."""
    word = ctypes.c_int64(value)
    setter(owner, attribute, ctypes.addressof(word), size)


def _get(getter: Any, owner: int, attribute: int, size: int, is_signed: bool = False) -> int:
    word, written = ctypes.c_uint64(), ctypes.c_size_t()
    getter(owner, attribute, ctypes.addressof(word), size, ctypes.addressof(written))
    return ctypes.c_int32(word.value).value if is_signed else word.value


class Handle:
    """A cuBLASLt handle, and the known bugs of the library on this card."""

    def __init__(self, compute_capability: tuple[int, int]) -> None:
        self.pointer: int = lt.create()
        self.close = owned(self, lt.destroy, self.pointer)
        self.version: int = lt.get_version()
        self.bugs = bugs_of(compute_capability, self.version)


class Candidate:
    """An algorithm in one configuration."""

    def __init__(self, result: _HeuristicResult) -> None:
        self._result = result  # which keeps the memory at `address` alive
        self.address = ctypes.addressof(result)
        self.workspace: int = result.workspace
        self.algorithm = _get(lt.matmul_algo_config_get_attribute, self.address, _ALGORITHM_ID, 4)

    @property
    def k_parts(self) -> int:
        return _get(lt.matmul_algo_config_get_attribute, self.address, Config.SPLITK_NUM, 4, is_signed=True)

    @cached_property
    def configuration(self) -> tuple[int, ...]:
        """All its attributes, by which the tuning cache knows it."""
        return tuple(
            _get(lt.matmul_algo_config_get_attribute, self.address, name, zero.nbytes, zero.dtype.kind == "i")
            for name, zero in _CONFIG_TYPES.items()
        )

    @property
    def uses_tensor_cores(self) -> bool:
        flags = lt.MatmulAlgoCapAttribute.NUMERICAL_IMPL_FLAGS
        return bool(_get(lt.matmul_algo_cap_get_attribute, self.address, flags, 8) & _TENSOR_OP_FLAGS)

    @property
    def tile_area(self) -> int:
        tile = _get(lt.matmul_algo_config_get_attribute, self.address, Config.TILE_ID, 4)
        return prod(map(int, re.findall(r"\d+", _TILE_NAMES.get(tile, ""))))

    @property
    def splits_k(self) -> bool:
        return self.k_parts not in (0, 1)

    def is_akin_to(self, other: "Candidate") -> bool:
        return (self.algorithm, self.k_parts) == (other.algorithm, other.k_parts)


class _Preference:
    """The limits of a heuristic search. `alignments` are those of A, B, C and D."""

    def __init__(self, workspace: int, reductions: int, alignments: tuple[int, ...], keeps_algorithm: bool) -> None:
        self.pointer: int = lt.matmul_preference_create()
        owned(self, lt.matmul_preference_destroy, self.pointer)
        setter, names = lt.matmul_preference_set_attribute, lt.MatmulPreferenceAttribute
        if keeps_algorithm:
            _set(setter, self.pointer, names.SEARCH_MODE, lt.MatmulSearch.LIMITED_BY_ALGO_ID)
        _set(setter, self.pointer, names.MAX_WORKSPACE_BYTES, workspace, 8)
        _set(setter, self.pointer, names.REDUCTION_SCHEME_MASK, reductions)
        _set(setter, self.pointer, names.IMPL_MASK, ~_GAUSSIAN_FLAG, 8)
        for letter, alignment in zip("ABCD", alignments):
            _set(setter, self.pointer, names[f"MIN_ALIGNMENT_{letter}_BYTES"], alignment)


_preference = lru_cache(maxsize=1024)(_Preference)


class Descriptors:
    """cuBLASLt's description of one signature, and its trusted candidates.

    Only these are ever run: `algo`, the autotuner and its cache all choose among them.
    """

    # Kept on the class, so that they outlive this module's names at exit. They only free host memory.
    _destroy_operation = staticmethod(lt.matmul_desc_destroy)
    _destroy_layout = staticmethod(lt.matrix_layout_destroy)

    def __init__(self, handle: Handle, signature: Signature) -> None:
        self._operation = 0
        self._layouts: list[int] = []
        self._handle, self.signature = handle, signature
        left, right, c, d = signature.operands[:4]
        assert left and right and d
        self._matrices = left, right, c or d, d
        self._vectors: list[tuple[int, int]] = []  # places among the bias and the scales, and their attributes
        self._describe_operation()
        for matrix in (left, right, c, d) if c else (left, right, d):
            self._add_layout(matrix)

        self.scalars: tuple[complex, complex] | None = None  # alpha and beta, as last set
        self._scalars = (ctypes.c_double * 4)()
        self.avoided_split = 1  # the parts of k in the library's first choice, if that is not trusted
        self._distrusts_first = False
        self.first = next(iter(self._trusted(1) or self.candidates), None)

    def __del__(self) -> None:
        for layout in self._layouts:
            self._destroy_layout(layout)
        if self._operation:
            self._destroy_operation(self._operation)

    def _set(self, attribute: int, value: int, size: int = 4) -> None:
        _set(lt.matmul_desc_set_attribute, self._operation, attribute, value, size)

    def _describe_operation(self) -> None:
        signature = self.signature
        self._operation = lt.matmul_desc_create(signature.compute, _DATA_TYPES[signature.sums])
        if signature.ops != "NN":
            self._set(Desc.TRANSA, "NTC".index(signature.ops[0]))
            self._set(Desc.TRANSB, "NTC".index(signature.ops[1]))
        if signature.sm_target:
            self._set(Desc.SM_COUNT_TARGET, signature.sm_target)
        if signature.fast_accum:
            self._set(Desc.FAST_ACCUM, 1, 1)
        if signature.activation or any(signature.operands[4:]):
            self._describe_epilog()

    def _describe_epilog(self) -> None:
        activation, (bias, *scales) = self.signature.activation, self.signature.operands[4:]
        if bias or activation:
            self._set(Desc.EPILOGUE, lt.Epilogue["_".join(filter(None, (activation, bias and "bias"))).upper()])
        if bias and self._matrices[0].type in el.FP8:
            self._set(Desc.BIAS_DATA_TYPE, _DATA_TYPES[bias.type])
        modes = self.signature.ops[2:] or "OO" * any(scale and scale.rows > 1 for scale in scales)
        for attribute, mode in zip((Desc.A_SCALE_MODE, Desc.B_SCALE_MODE), modes):
            self._set(attribute, lt.MatmulMatrixScale[_SCALE_MODES[mode]])
        for place, (vector, attribute) in enumerate(zip((bias, *scales), _VECTOR_POINTERS)):
            if vector:
                self._vectors.append((place, attribute))
                self._set(attribute, (1 << 20) + vector.alignment, 8)  # the heuristic looks only at the alignment

    def _add_layout(self, matrix: MatrixLayout) -> None:
        layout: int = lt.matrix_layout_create(_DATA_TYPES[matrix.type], matrix.rows, matrix.columns, matrix.ld)
        self._layouts.append(layout)
        if self.signature.batch > 1:
            setter, names = lt.matrix_layout_set_attribute, lt.MatrixLayoutAttribute
            _set(setter, layout, names.BATCH_COUNT, self.signature.batch)
            _set(setter, layout, names.STRIDED_BATCH_OFFSET, matrix.batch_stride, 8)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """All of them, best first."""
        # The heuristic's short list may hold a single algorithm.
        found = self._trusted(_MOST_CANDIDATES)
        return found if found or not self._distrusts_first else self._usable(self._best_of_each_algorithm())

    def _trusted(self, count: int) -> list[Candidate]:
        """The usable ones among the heuristic's first `count`."""
        # The other schemes would round the parts of a split k to the output's type.
        is_narrow = self._matrices[3].type is not self.signature.sums
        offered = self._heuristic(count, Reduction.COMPUTE_TYPE if is_narrow else Reduction.MASK)
        self._distrusts_first = bool(offered) and not self._is_trusted(offered[0])
        if self._distrusts_first and offered[0].splits_k:
            self.avoided_split = max(2, abs(offered[0].k_parts))
            offered = self._heuristic(count, Reduction.NONE)
        return self._usable(offered)

    def _is_trusted(self, candidate: Candidate) -> bool:
        if candidate.algorithm not in SUSPECT_ALGORITHMS:
            return True
        ld_bytes = max([matrix.ld * matrix.type.size for matrix in self._matrices])
        return is_trusted(Choice(candidate.algorithm, candidate.splits_k, ld_bytes), self._handle.bugs)

    def _usable(self, offered: list[Candidate]) -> list[Candidate]:
        signature = self.signature
        if self._matrices[3].type is not signature.sums and (signature.activation or signature.operands[4]):
            # The other kernels round to the output's type, and apply the epilog in a second pass.
            offered = [each for each in offered if each.uses_tensor_cores]
        return [each for each in offered if self._is_trusted(each)]

    def _best_of_each_algorithm(self) -> list[Candidate]:
        """One candidate for each algorithm. cuBLASLt does not rank these, so tensor cores and large tiles go first."""
        matrix_types = (_DATA_TYPES[each.type] for each in self._matrices)
        types = self.signature.compute, _DATA_TYPES[self.signature.sums], *matrix_types
        found = []
        for number in lt.matmul_algo_get_ids(self._handle.pointer, *types, _MOST_ALGORITHMS):
            preset = (_HeuristicResult * 1)()
            with suppress(lt.cuBLASLtError):
                lt.matmul_algo_init(self._handle.pointer, *types, number, ctypes.addressof(preset))
                found += self._heuristic(1, Reduction.NONE, preset)
        return sorted(found, key=lambda each: (not each.uses_tensor_cores, -each.tile_area))

    def _heuristic(self, count: int, reductions: int, preset: Any = None) -> list[Candidate]:
        """The library's best `count`. With `preset`, an array of results that names algorithms, it keeps to those."""
        results, found = preset or (_HeuristicResult * count)(), ctypes.c_int()
        left, right, c, d = self._matrices
        alignments = left.alignment, right.alignment, c.alignment, d.alignment
        preference = _preference(self.signature.workspace, reductions, alignments, preset is not None)
        answers = count, ctypes.addressof(results), ctypes.addressof(found)
        layouts = *self._layouts[:3], self._layouts[-1]
        try:
            lt.matmul_algo_get_heuristic(self._handle.pointer, self._operation, *layouts, preference.pointer, *answers)
        except lt.cuBLASLtError:
            return []
        return [Candidate(result) for result in results[: found.value] if not result.state]

    def set_scalars(self, alpha: complex, beta: complex) -> None:
        _SCALARS[self.signature.sums].pack_into(self._scalars, 0, alpha.real, alpha.imag, beta.real, beta.imag)
        self.scalars = alpha, beta

    def runner(self, candidate: Candidate) -> Callable[..., None]:
        """A function of the stream, the workspace and a pointer for each operand. Without C, its pointer is D's."""
        matmul, handle, operation = lt.matmul, self._handle.pointer, self._operation
        alpha = ctypes.addressof(self._scalars)
        beta = alpha + _SCALARS[self.signature.sums].size // 2
        (left, right, c), d, size = self._layouts[:3], self._layouts[-1], candidate.workspace

        # Naming `self` and `candidate` keeps alive all that the call points to.
        def run(stream: int, workspace: int, x: int, y: int, z: int, out: int, vectors: Sequence[int] = ()) -> None:
            for place, attribute in self._vectors:
                self._set(attribute, vectors[place], 8)
            algo = candidate.address
            matmul(handle, operation, alpha, x, left, y, right, beta, z, c, out, d, algo, workspace, size, stream)

        return run
