"""The public functions. Every rank of the communicator makes each call."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from distgemm.api.array_calls import (
    UNSTATED,
    check_layout,
    comm_and_context,
    product_of,
    read_planned,
    read_product,
)
from distgemm.api.arrays import Array
from distgemm.api.communicators import common_comm, refusing
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.compiler.explain import Stats, fact_lines
from distgemm.grouped.descriptor import GroupedDesc
from distgemm.grouped.forms import Described
from distgemm.layout.layouts import CHEAPEST, Layout, Replicated
from distgemm.problem.descriptor import GemmDesc
from distgemm.problem.options import MatmulOptions
from distgemm.runtime import selection
from distgemm.runtime.adapters.torch_tensors import TORCH, untraced, warn_of_dropped_gradient
from distgemm.runtime.arguments import Keywords, as_scalar, is_host_scalar
from distgemm.runtime.context import context_for, opened_context_for
from distgemm.runtime.plan_cache import PlanCache

_Split = str | Mapping[str, int]


@untraced
def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: complex = 1,
    beta: complex | None = None,
    out: Any = None,
    a_layout: Layout = UNSTATED,
    b_layout: Layout = UNSTATED,
    c_layout: Layout | None = None,
    out_layout: Layout = UNSTATED,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    d_scale: Any = None,
    options: MatmulOptions = MatmulOptions(),
    split: _Split = "auto",
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """This rank's part of D = epilog(alpha · op(A) · op(B) + beta · C + bias).

    Plain arguments and results are this rank's own arrays, as the layouts describe them. With an Array among A and B
    the result is an Array: in the layout of `out`, `out_layout` or `c`, or else in the one that costs least.
    `beta=None` means 1 if any rank passes `c`, else 0. With `mpirun -n 4`, and a stripe of k on each rank:

        d = matmul(x, w, a_layout=Sharded("k"), b_layout=Sharded("k"), out_layout=Sharded("m"))
    """
    keywords = Keywords(a_layout, b_layout, c_layout, out_layout, options, split)
    operands = a, b, c, out, bias, a_scale, b_scale, d_scale
    if Array in map(type, operands):
        comm, context = comm_and_context(operands, comm)
        dispatcher = context._dispatcher
        keywords, arrays = read_product(keywords, operands, comm, stream)
        local, result = dispatcher.call_for_result(dispatcher.cache, keywords, arrays, alpha, beta, stream)
        product = product_of(local, result, operands, keywords, comm, context)
        warn_of_dropped_gradient(arrays)
        return product
    dispatcher = context_for(comm, a)._dispatcher
    product = dispatcher.call(dispatcher.cache, keywords, operands, alpha, beta, stream)
    warn_of_dropped_gradient(operands)
    return product


@untraced
def gemm(
    desc: GemmDesc | GroupedDesc,
    a: Any,
    b: Any,
    c: Any,
    d: Any = None,
    *,
    a_layout: Layout = Replicated(),
    b_layout: Layout = Replicated(),
    c_layout: Layout | None = None,
    out_layout: Layout = Replicated(),
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    d_scale: Any = None,
    options: MatmulOptions = MatmulOptions(),
    split: _Split = "auto",
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """The product that `desc` describes in flat buffers. It writes and returns `d`, or without one `c`."""
    dispatcher = context_for(comm, a)._dispatcher
    keywords = Keywords(a_layout, b_layout, c_layout, out_layout, options, split, desc, is_gemm=True)
    alpha, beta = getattr(desc, "alpha", 1), getattr(desc, "beta", 0)
    arrays = a, b, *_c_and_d(c, d, beta), bias, a_scale, b_scale, d_scale
    if isinstance(desc, GroupedDesc):  # its tables are too large for the context's cache
        dispatcher.call(PlanCache(), keywords._replace(grouping=Described(desc)), arrays, alpha, beta, stream)
    else:
        dispatcher.call(dispatcher.cache, keywords, arrays, alpha, beta, stream)
    return c if d is None else d


def _c_and_d(c: Any, d: Any, beta: Any) -> tuple[Any, Any]:
    """Without a separate D, and with beta = 0, C is only the output."""
    if d is not None:
        return c, d
    return None if type(beta) in (int, float) and not beta else c, c


@untraced
def redistribute(x: Any, src: Layout | None = None, dst: Layout | None = None, *, comm: Any = None) -> Any:
    """This rank's part of an array in layout `dst`, as a new array, from its part `x` in layout `src`.

    An Array gives an Array, and needs no `src`: a lone layout is `dst`.
    """
    if type(x) is Array:
        comm = common_comm([x._comm], comm)
        if src is not None and dst is not None:
            with refusing(comm):
                check_layout(x, src, "src", {})
        return x._moved(src if dst is None else dst, comm)
    dispatcher = context_for(comm, x)._dispatcher
    keywords = Keywords(src, Replicated(), None, dst, MatmulOptions(), "auto", is_redistribution=True)
    return dispatcher.call(dispatcher.cache, keywords, (x, None, None, None), 1, None, None)


class _Planned:
    """A product that is planned once and run many times. It keeps no operand."""

    def __init__(
        self, comm: Any, keywords: Keywords, arrays: tuple[Any, ...], alpha: Any, beta: Any, stream: Any
    ) -> None:
        self._comm, self._context = comm_and_context(arrays, comm)
        self._dispatcher = self._context._dispatcher
        if not keywords.is_gemm and Array in map(type, arrays):
            keywords, plain = read_product(keywords, arrays, self._comm, stream)
            arrays = tuple(plain)
        self._keywords, self._cache = keywords, self._dispatcher.prepare(keywords, arrays, alpha, beta, stream)
        self._alpha, self._stream = as_scalar(alpha, "alpha"), stream
        self._beta = None if beta is None else as_scalar(beta, "beta")
        assert self._cache.latest
        if beta is None and (problem := self._cache.latest.report.problem) and "c" in problem.extras:
            self._beta = 1  # so that a call which forgets c is an error
        self._scales = [complex(scale) if is_host_scalar(scale) else None for scale in arrays[-3:]]
        self._has_scales = any(scale is not None for scale in self._scales)

    @untraced
    def _run(self, arrays: tuple[Any, ...], alpha: Any, beta: Any, stream: Any) -> Any:
        if self._has_scales:
            scales = (planned if given is None else given for given, planned in zip(arrays[-3:], self._scales))
            arrays = *arrays[:-3], *scales
        alpha, stream = self._alpha if alpha is None else alpha, self._stream if stream is None else stream
        if Array in map(type, arrays) and not self._keywords.is_gemm:
            return self._run_on_arrays(arrays, alpha, beta, stream)
        return self._dispatcher.call(self._cache, self._keywords, arrays, alpha, beta, stream)

    def _run_on_arrays(self, operands: tuple[Any, ...], alpha: Any, beta: Any, stream: Any) -> Any:
        context, keywords = self._context, self._keywords
        if owners := [each._comm for each in operands if type(each) is Array and each._comm is not self._comm]:
            common_comm(owners, context)
        assert self._cache.pinned
        a, b, c, out = keywords[:4]
        if out is CHEAPEST:
            out = self._cache.pinned.layouts[context.rank]
        arrays = read_planned((a, b, out if c is None else c, out), keywords.options, operands, context, stream)
        local, result = self._dispatcher.call_for_result(self._cache, keywords, arrays, alpha, beta, stream)
        return product_of(local, result, operands, keywords, self._comm, context)

    @property
    def stats(self) -> Stats:
        """`split`, `collectives`, `bytes_received`, `peak_workspace_bytes` and `kernel` of the latest call."""
        assert self._cache.latest is not None
        return self._cache.latest.stats

    def explain(self) -> str:
        """The grid, each rank's offsets and strides, the collectives, the kernel and the memory.

        It does not communicate, so one rank may call it alone.
        """
        assert self._cache.latest is not None
        facts, gap, shares = self._cache.latest.report.explain(self.stats).partition("\n\n")
        return "\n".join([facts, *fact_lines({}, self._cache.latest.outcomes)]) + gap + shares

    def close(self) -> None:
        self._cache.close()
        self._dispatcher.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


class Plan(_Planned):
    """What `plan` returns."""

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: complex | None = None,
        beta: complex | None = None,
        out: Any = None,
        bias: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        d_scale: Any = None,
        stream: Any = None,
    ) -> Any:
        """Multiplies arrays of the planned shapes and types. Scalars and the stream default to the plan's."""
        beta = self._beta if beta is None else beta
        operands = a, b, c, out, bias, a_scale, b_scale, d_scale
        product = self._run(operands, alpha, beta, stream)
        if TORCH.has_seen_gradient:
            warn_of_dropped_gradient(operands, stacklevel=3)
        return product


class GemmPlan(_Planned):
    """What `plan_gemm` returns."""

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any,
        d: Any = None,
        *,
        alpha: complex | None = None,
        beta: complex | None = None,
        bias: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        d_scale: Any = None,
        stream: Any = None,
    ) -> Any:
        """Multiplies buffers of the planned types. Alpha and beta default to the descriptor's."""
        beta = self._beta if beta is None else beta
        self._run((a, b, *_c_and_d(c, d, beta), bias, a_scale, b_scale, d_scale), alpha, beta, stream)
        return c if d is None else d


@untraced
def plan(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: complex = 1,
    beta: complex | None = None,
    out: Any = None,
    a_layout: Layout = UNSTATED,
    b_layout: Layout = UNSTATED,
    c_layout: Layout | None = None,
    out_layout: Layout = UNSTATED,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    d_scale: Any = None,
    options: MatmulOptions = MatmulOptions(),
    split: _Split = "auto",
    stream: Any = None,
    comm: Any = None,
) -> Plan:
    """Plans `matmul` from the arrays' shapes, strides and types. No element is read or written."""
    keywords = Keywords(a_layout, b_layout, c_layout, out_layout, options, split)
    return Plan(comm, keywords, (a, b, c, out, bias, a_scale, b_scale, d_scale), alpha, beta, stream)


@untraced
def plan_gemm(
    desc: GemmDesc | GroupedDesc,
    a: Any,
    b: Any,
    c: Any,
    d: Any = None,
    *,
    a_layout: Layout = Replicated(),
    b_layout: Layout = Replicated(),
    c_layout: Layout | None = None,
    out_layout: Layout = Replicated(),
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    d_scale: Any = None,
    options: MatmulOptions = MatmulOptions(),
    split: _Split = "auto",
    stream: Any = None,
    comm: Any = None,
) -> GemmPlan:
    """Plans `gemm`. No element is read or written."""
    keywords = Keywords(a_layout, b_layout, c_layout, out_layout, options, split, desc, is_gemm=True)
    alpha, beta = getattr(desc, "alpha", 1), getattr(desc, "beta", 0)
    arrays = a, b, *_c_and_d(c, d, beta), bias, a_scale, b_scale, d_scale
    if isinstance(desc, GroupedDesc):
        keywords = keywords._replace(grouping=Described(desc))
    return GemmPlan(comm, keywords, arrays, alpha, beta, stream)


@untraced
def synchronize(comm: Any = None) -> None:
    """Waits for this rank's calls with `blocking=False`, and raises whatever failed in them."""
    if context := opened_context_for(comm):
        context._dispatcher.synchronize()


def capabilities() -> TensorCoreCapabilities:
    """What the tensor cores of the current GPU can do. Without a GPU every flag is False."""
    return selection.current_capabilities()
