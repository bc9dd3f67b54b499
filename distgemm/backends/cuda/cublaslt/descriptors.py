"""Strided-batched products through cuBLASLt, on the memory where the operands lie."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
from nvmath.bindings import cublasLt as lt

from distgemm.backends.blas import BlasCall, as_matrix
from distgemm.backends.cuda.driver import owned
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import CublasRules, alignment, batch_strides
from distgemm.cluster.cublas_bugs import Choice, bugs_of, is_trusted
from distgemm.ir.operations import Multiply, Ref
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import ComputeType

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
_COMPUTE_TYPES = {el.FLOAT16: 64, el.FLOAT32: 68, el.FLOAT64: 70, el.INT32: 72}
_FAST_COMPUTE_TYPES = {
    ComputeType.COMPUTE_32F_FAST_16F: 74,
    ComputeType.COMPUTE_32F_FAST_16BF: 75,
    ComputeType.COMPUTE_32F_FAST_TF32: 77,
}
_TENSOR_OP_FLAGS = 0xFE
# Gauss's three-multiplication kernels lose a real or imaginary part that is much smaller than the other.
_GAUSSIAN_FLAG = 1 << 32
_MOST_CANDIDATES = 32
_ALGORITHM, _TILE, _SPLIT_K = range(3)  # places in a configuration
_TILE_NAMES = {tile.value: tile.name for tile in lt.MatmulTile}  # such as TILE_128x256
_MOST_ALGORITHMS = 128
Desc, Preference = lt.MatmulDescAttribute, lt.MatmulPreferenceAttribute


class Operand(NamedTuple):
    """A column-major matrix, or a vector with one column."""

    type: ElementType
    rows: int
    columns: int
    ld: int
    batch_stride: int
    alignment: int


class Signature(NamedTuple):
    """Everything that cuBLASLt's choice of kernel depends on."""

    operands: tuple[Operand | None, ...]  # left, right, c, d, bias, left scale, right scale
    ops: str
    batch: int
    sums: ElementType
    compute: int
    activation: str | None
    fast_accum: bool
    workspace: int
    sm_target: int  # 0 for all


class Candidate(NamedTuple):
    algo: Any  # the opaque struct, as an array
    workspace: int
    configuration: tuple[int, ...]
    uses_tensor_cores: bool

    @property
    def tile_area(self) -> int:
        sides = re.findall(r"\d+", _TILE_NAMES.get(self.configuration[_TILE], ""))
        return prod(map(int, sides))

    @property
    def splits_k(self) -> bool:
        return self.configuration[_SPLIT_K] not in (0, 1)

    def is_akin_to(self, other: "Candidate") -> bool:
        return all(self.configuration[place] == other.configuration[place] for place in (_ALGORITHM, _SPLIT_K))


class Handle:
    def __init__(self, compute_capability: tuple[int, int]) -> None:
        self.pointer: int = lt.create()
        self.close = owned(self, lt.destroy, self.pointer)
        self.version: int = lt.get_version()
        self.bugs = bugs_of(compute_capability, self.version)


def operand_refs(product: Multiply, call: BlasCall) -> list[Ref | None]:
    epilog = product.epilog
    scales = [epilog.b_scale, epilog.a_scale] if call.swapped else [epilog.a_scale, epilog.b_scale]
    return [call.left.ref, call.right.ref, epilog.c, product.dest, epilog.bias, *scales]


def signature(
    product: Multiply, call: BlasCall, rules: CublasRules, axis: int, batch: int, config: KernelConfig, sm_target: int
) -> Signature:
    """`axis` is the batch axis that cuBLASLt walks, `batch` matrices at a time."""
    refs = operand_refs(product, call)
    matrices = [call.left, call.right, refs[2] and as_matrix(refs[2], call.swapped, "N"), call.d]
    operands: list[Operand | None] = []
    for ref, matrix in zip(refs, [*matrices, None, None, None]):
        if ref is None:
            operands.append(None)
            continue
        length = ref.view.distinct().size
        shape = (matrix.rows, matrix.columns, matrix.ld) if matrix else (length, 1, length)
        aligned = alignment(ref, rules.alignments, *batch_strides(ref))
        operands.append(Operand(ref.type, *shape, ref.view.strides[axis] * (batch > 1), aligned))
    sums = rules.packing(product.a.type, product.b.type).sums
    compute = _COMPUTE_TYPES[sums.real]
    if product.a.type.real is el.FLOAT32:
        compute = _FAST_COMPUTE_TYPES.get(rules.precision.compute, compute)
    fast_accum = config.options.fast_accum and product.a.type in el.FP8
    ops = call.left.op + call.right.op
    return Signature(
        tuple(operands), ops, batch, sums, compute, product.epilog.activation, fast_accum, config.workspace, sm_target
    )


def _set(setter: Any, dest: int, attribute: int, value: int, dtype: Any) -> None:
    word = np.array([value], dtype)
    setter(dest, attribute, word.ctypes.data, word.nbytes)


def _get(getter: Any, algo: Any, attribute: int, dtype: Any) -> int:
    word, written = np.zeros(1, dtype), np.zeros(1, np.uint64)
    getter(algo.ctypes.data, attribute, word.ctypes.data, word.nbytes, written.ctypes.data)
    return int(word[0])


class Descriptors:
    """cuBLASLt's description of one signature, and its candidates, best first.

    Only these are ever run: `algo`, the autotuner and its cache all choose among them.
    """

    def __init__(self, handle: Handle, signature: Signature) -> None:
        self._handle, self.signature = handle, signature
        left, right, c, d, bias, *scales = signature.operands
        assert left and right and d
        self._operation: int = lt.matmul_desc_create(signature.compute, _DATA_TYPES[signature.sums])
        owned(self, lt.matmul_desc_destroy, self._operation)
        for attribute, op in zip((Desc.TRANSA, Desc.TRANSB), signature.ops):
            self._set(attribute, "NTC".index(op), np.int32)
        if bias or signature.activation:
            epilog = "_".join(filter(None, (signature.activation, bias and "bias")))
            self._set(Desc.EPILOGUE, lt.Epilogue[epilog.upper()], np.uint32)
        if bias and left.type in el.FP8:
            self._set(Desc.BIAS_DATA_TYPE, _DATA_TYPES[bias.type], np.int32)
        if signature.sm_target:
            self._set(Desc.SM_COUNT_TARGET, signature.sm_target, np.int32)
        if signature.fast_accum:
            self._set(Desc.FAST_ACCUM, 1, np.int8)
        if any(scale and scale.rows > 1 for scale in scales):
            for attribute in (Desc.A_SCALE_MODE, Desc.B_SCALE_MODE):
                self._set(attribute, lt.MatmulMatrixScale.OUTER_VEC_32F, np.int32)
        attributes = Desc.BIAS_POINTER, Desc.A_SCALE_POINTER, Desc.B_SCALE_POINTER
        self._vectors = [(slot, each) for slot, each in enumerate(attributes, 4) if signature.operands[slot]]
        for slot, attribute in self._vectors:
            # The heuristic looks only at a pointer's alignment.
            self._set(attribute, (1 << 20) + getattr(signature.operands[slot], "alignment", 0), np.uint64)

        matrices = left, right, c or d, d
        self._layouts = [self._layout(matrix) for matrix in matrices]
        self.avoided_split: int | None = None  # the parts of k in the first choice, if that is not trusted
        self.candidates = self._trusted_candidates(matrices)
        self.scalars_set: tuple[complex, complex] | None = None
        self.scalars = np.array([1, 0], signature.sums.dtype)  # alpha and beta
        self._alpha, self._beta = self.scalars.ctypes.data, self.scalars[1:].ctypes.data

    def _set(self, attribute: int, value: int, dtype: Any) -> None:
        _set(lt.matmul_desc_set_attribute, self._operation, attribute, value, dtype)

    def _layout(self, matrix: Operand) -> int:
        layout: int = lt.matrix_layout_create(_DATA_TYPES[matrix.type], matrix.rows, matrix.columns, matrix.ld)
        owned(self, lt.matrix_layout_destroy, layout)
        if self.signature.batch > 1:
            setter, names = lt.matrix_layout_set_attribute, lt.MatrixLayoutAttribute
            _set(setter, layout, names.BATCH_COUNT, self.signature.batch, np.int32)
            _set(setter, layout, names.STRIDED_BATCH_OFFSET, matrix.batch_stride, np.int64)
        return layout

    def _trusted_candidates(self, matrices: Sequence[Operand]) -> list[Candidate]:
        signature, schemes = self.signature, lt.ReductionScheme
        is_narrow = matrices[-1].type is not signature.sums
        # The other kernels round to the output's type, and apply the epilog in a second pass.
        needs_tensor_cores = is_narrow and bool(signature.activation or signature.operands[4])
        ld_bytes = max(matrix.ld * matrix.type.size for matrix in matrices)

        def trusted(candidate: Candidate) -> bool:
            choice = Choice(candidate.configuration[_ALGORITHM], candidate.splits_k, ld_bytes)
            return is_trusted(choice, self._handle.bugs)

        def usable(candidates: list[Candidate]) -> list[Candidate]:
            return [each for each in candidates if trusted(each) and (each.uses_tensor_cores or not needs_tensor_cores)]

        # The other schemes would round the parts of a split k to the output's type.
        offered = self._heuristic(matrices, schemes.COMPUTE_TYPE if is_narrow else schemes.MASK)
        if not offered or trusted(offered[0]):
            return usable(offered)
        if offered[0].splits_k:
            self.avoided_split = max(2, abs(offered[0].configuration[_SPLIT_K]))
            offered = self._heuristic(matrices, schemes.NONE)
        # The heuristic's short list may hold a single algorithm.
        return usable(offered) or usable(self._best_of_each_algorithm(matrices))

    def _best_of_each_algorithm(self, matrices: Sequence[Operand]) -> list[Candidate]:
        """cuBLASLt does not rank these, so tensor cores and large tiles come first."""
        types = self.signature.compute, _DATA_TYPES[self.signature.sums], *(_DATA_TYPES[each.type] for each in matrices)
        numbers = lt.matmul_algo_get_ids(self._handle.pointer, *types, _MOST_ALGORITHMS)
        found = []
        for number in numbers:
            results = np.zeros(1, lt.matmul_heuristic_result_dtype)
            with suppress(lt.cuBLASLtError):
                lt.matmul_algo_init(self._handle.pointer, *types, number, results.ctypes.data)
                found += self._heuristic(matrices, lt.ReductionScheme.NONE, results)
        return sorted(found, key=lambda each: (not each.uses_tensor_cores, -each.tile_area))

    def _heuristic(self, matrices: Sequence[Operand], reductions: int, preset: Any = None) -> list[Candidate]:
        """With `preset`, an array of results that names algorithms, the search keeps to those."""
        setter, count = lt.matmul_preference_set_attribute, np.zeros(1, np.int32)
        results = np.zeros(_MOST_CANDIDATES, lt.matmul_heuristic_result_dtype) if preset is None else preset
        preference = lt.matmul_preference_create()
        try:
            if preset is not None:
                _set(setter, preference, Preference.SEARCH_MODE, lt.MatmulSearch.LIMITED_BY_ALGO_ID, np.uint32)
            _set(setter, preference, Preference.MAX_WORKSPACE_BYTES, self.signature.workspace, np.uint64)
            _set(setter, preference, Preference.REDUCTION_SCHEME_MASK, reductions, np.uint32)
            _set(setter, preference, Preference.IMPL_MASK, (2**64 - 1) ^ _GAUSSIAN_FLAG, np.uint64)
            for letter, matrix in zip("ABCD", matrices):
                _set(setter, preference, Preference[f"MIN_ALIGNMENT_{letter}_BYTES"], matrix.alignment, np.uint32)
            answers = len(results), results.ctypes.data, count.ctypes.data
            lt.matmul_algo_get_heuristic(self._handle.pointer, self._operation, *self._layouts, preference, *answers)
        except lt.cuBLASLtError:
            return []
        finally:
            lt.matmul_preference_destroy(preference)
        return [_candidate(result) for result in results[: count[0]] if not result["state"]]

    def runner(self, candidate: Candidate) -> Callable[..., None]:
        """A function of the stream, the workspace and a pointer for each operand. Without C, its pointer is D's."""
        matmul, handle, operation, alpha, beta = (
            lt.matmul,
            self._handle.pointer,
            self._operation,
            self._alpha,
            self._beta,
        )
        (left, right, c, d), algo, size = self._layouts, candidate.algo.ctypes.data, candidate.workspace

        def run(stream: int, workspace: int, x: int, y: int, z: int, out: int, *vectors: int) -> None:
            for slot, attribute in self._vectors:
                self._set(attribute, vectors[slot - 4], np.uint64)
            matmul(handle, operation, alpha, x, left, y, right, beta, z, c, out, d, algo, workspace, size, stream)

        return run


def _candidate(result: Any) -> Candidate:
    algo = np.array(result["algo"]["data_"])
    configuration = tuple(
        _get(lt.matmul_algo_config_get_attribute, algo, name, lt.get_matmul_algo_config_attribute_dtype(name))
        for name in lt.MatmulAlgoConfigAttribute
    )
    flags = _get(lt.matmul_algo_cap_get_attribute, algo, lt.MatmulAlgoCapAttribute.NUMERICAL_IMPL_FLAGS, np.uint64)
    return Candidate(algo, int(result["workspace_size"]), configuration, bool(flags & _TENSOR_OP_FLAGS))
