"""Large products of half types and int8 on Hopper: runs of A's rows, each by its own matrix of B.

Only `bind` needs a GPU.
"""

import struct
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.backends.protocols import Frame, Launch
from distgemm.backends.rules import VECTOR_BYTES, Alignments, alignment
from distgemm.ir.operations import Accesses, CustomOperation, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

ROWS, COLUMNS = 128, 256  # of a tile
_LINE_BYTES, _STAGES, _THREADS = 128, 4, 384
_SHARED_BYTES = _STAGES * (ROWS + COLUMNS) * _LINE_BYTES + (20 << 10)
_MOST_GROUPS = 184  # a kernel's parameter has at most 4 KiB
_MAP_BYTES = 128
_HEAD = struct.Struct("qd4q")
_PARAMETER_BYTES = 4032
_LARGEST_EXTENT = 2**30
_RESULTS = {el.INT8: (el.INT8, el.INT32), el.FLOAT16: (el.FLOAT16, el.FLOAT32), el.BFLOAT16: (el.BFLOAT16, el.FLOAT32)}


@dataclass(frozen=True, eq=False)
class MultiplyRuns(CustomOperation):
    """dest = alpha · a · b in consecutive runs of rows, of which run g has `sizes[g]` and takes `b[matrices[g]]`."""

    a: Ref  # (rows, k)
    b: Ref  # (matrices, k, n)
    dest: Ref  # (rows, n)
    sizes: NDArray[np.int64]  # none is 0
    matrices: NDArray[np.int64]
    moduli: NDArray[np.int64] | None = None  # of at most 256, by which an int8 result is reduced
    is_scaled: bool = False

    def accesses(self) -> Accesses:
        return [self.a, self.b], [self.dest]


def takes(runs: MultiplyRuns, alignments: Alignments) -> bool:
    """Whether the kernel takes the operands as they lie."""
    a, b, dest = runs.a, runs.b, runs.dest
    if a.type is not b.type or dest.type not in _RESULTS.get(a.type, ()):
        return False
    (lda, a_step), (matrix, *b_strides), (ldd, d_step) = a.view.strides, b.view.strides, dest.view.strides
    is_ordered = a_step == d_step == 1 and (b_strides[0] == 1 or (b_strides[1] == 1 and not a.type.is_integer))
    pitches = (a, lda), (b, max(b_strides), matrix), (dest, ldd, dest.view.shape[1])
    return (
        is_ordered
        and min(lda, *b_strides, matrix + (b.view.shape[0] == 1)) > 0
        and all(alignment(ref, alignments, *strides) >= VECTOR_BYTES for ref, *strides in pitches)
        and max(*a.view.shape, *b.view.shape, *dest.view.shape, lda, *b_strides, matrix >> 8) <= _LARGEST_EXTENT
    )


@cache
def source_of(input_: ElementType, dest: ElementType, b_along_k: bool, cluster: int) -> Source:
    constants = {"STAGES": _STAGES, "CLUSTER": cluster, "MOST_GROUPS": _MOST_GROUPS, "SHARED_BYTES": _SHARED_BYTES}
    constants |= {"IS_INTEGER": input_.is_integer, "IS_BFLOAT16": input_ is el.BFLOAT16, "B_ALONG_K": b_along_k}
    constants["PARAMETER_BYTES"] = _PARAMETER_BYTES
    text = specialised([KERNELS + "wgmma.cu"], {"Input": input_, "Dest": dest}, constants)
    return Source(text, "wgmma", _THREADS, _SHARED_BYTES, is_specific=True)


def cluster_size(runs: MultiplyRuns) -> int:
    """Two blocks that share B save a third of the traffic from the L2 cache, but pad each run to 256 rows."""
    return 2 if runs.sizes.sum() >= 3 * ROWS * len(runs.sizes) else 1


def bind(runs: MultiplyRuns, device: int, sm_count: int, queue: Queue) -> Launch:
    from distgemm.backends.cuda.driver import KernelCall, compiled, tensor_map

    a, b, dest = runs.a, runs.b, runs.dest
    (count, k, n), (matrix, k_stride, n_stride), size = b.view.shape, b.view.strides, a.type.size
    cluster, terms = cluster_size(runs), _LINE_BYTES // size
    source = source_of(a.type, dest.type, k_stride == 1, cluster)
    rows, lda = a.view.shape[0], a.view.strides[0]
    a_layout = size, (k, rows, 1), (lda, lda), (terms, ROWS, 1)
    if k_stride == 1:
        b_layout = size, (k, n, count), (n_stride, matrix or n_stride), (terms, COLUMNS // cluster, 1)
    else:
        b_layout = size, (n, k, count), (k_stride, matrix or k_stride), (terms, terms, 1)

    tiles = ceil_div(runs.sizes, cluster * ROWS) * ceil_div(n, COLUMNS)
    moduli = tiles * 0 if runs.moduli is None else runs.moduli
    table = np.array([tiles, runs.sizes, runs.sizes.cumsum() - runs.sizes, runs.matrices, moduli], np.int32).T
    calls = []
    for first in range(0, len(table), _MOST_GROUPS):
        groups, words = table[first : first + _MOST_GROUPS], bytearray(_PARAMETER_BYTES)
        groups[:, 0] = groups[:, 0].cumsum()
        start, total = 2 * _MAP_BYTES + _HEAD.size, int(groups[-1, 0])
        words[start : start + groups.nbytes] = groups.tobytes()
        blocks = min(total, sm_count // cluster) * cluster
        calls.append((KernelCall(compiled(source, device), words, blocks, source), total))

    def launch(frame: Frame) -> None:
        x, y, z = (frame.addresses[ref.buffer] + ref.byte_offset for ref in (a, b, dest))
        maps, alpha = tensor_map(x, *a_layout) + tensor_map(y, *b_layout), frame.alpha.real if runs.is_scaled else 1
        for call, total in calls:
            call.words[: len(maps)] = maps
            _HEAD.pack_into(call.words, len(maps), z, alpha, dest.view.strides[0], n, k, total)
            call.launch(frame.streams[queue])

    return launch
