"""`einsum`, `plan_einsum` and `tensordot`. Every rank of the communicator makes each call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from distgemm.api.array_calls import UNSTATED, comm_and_context, product_of, read_product
from distgemm.api.arrays import Array
from distgemm.api.communicators import refusing
from distgemm.api.einsum_operands import as_arrays, factors_of, plain_product, read_einsum, tensordot_subscripts
from distgemm.api.products import Plan
from distgemm.compiler.explain import Stats
from distgemm.errors import ArgumentError
from distgemm.layout.layouts import Layout
from distgemm.problem.call import Settings
from distgemm.problem.options import MatmulOptions
from distgemm.problem.pairing import Pairing
from distgemm.runtime.adapters import ADAPTERS, adapter_for, allocate
from distgemm.runtime.adapters.torch_tensors import TORCH, untraced, warn_of_dropped_gradient
from distgemm.runtime.arguments import Keywords
from distgemm.runtime.context import Context, context_for

_NO_VECTORS = None, None, None, None  # the bias and the scales


@untraced
def einsum(
    subscripts: str,
    *operands: Any,
    out: Any = None,
    alpha: complex = 1,
    beta: complex = 0,
    out_layout: Layout | None = None,
    options: MatmulOptions = MatmulOptions(),
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """alpha times the contraction that NumPy's `subscripts` describe, plus beta times what `out` held.

    Operands are Arrays in any layout, or plain arrays, which count as replicated. With an Array among them the result
    is an Array: in the layout of `out` or `out_layout`, or else in the one that costs least. With `mpirun -n 4`:

        R = einsum("abcd,cdij->abij", distribute(v, Sharded(0)), t)
    """
    if contraction := plain_product(subscripts, operands, out):
        layout = UNSTATED if out_layout is None else out_layout
        keywords = Keywords(UNSTATED, UNSTATED, None, layout, options, "auto", None, False, False, contraction)
        arrays = *operands, _addend(out, beta), out, *_NO_VECTORS
        if Array in map(type, arrays):
            result = _contract(keywords, arrays, alpha, beta, stream, *comm_and_context(arrays, comm))
        else:
            dispatcher = context_for(comm, operands[0])._dispatcher
            result = dispatcher.call(dispatcher.cache, keywords, arrays, alpha, beta, stream)
    else:
        result = _in_pairs(subscripts, operands, out, alpha, beta, out_layout, options, stream, comm)
    warn_of_dropped_gradient(operands)
    return result


def _in_pairs(
    subscripts: Any,
    operands: Sequence[Any],
    out: Any,
    alpha: Any,
    beta: Any,
    out_layout: Layout | None,
    options: MatmulOptions,
    stream: Any,
    comm: Any,
) -> Any:
    """`einsum` of any operands. This is also where wrong subscripts are refused."""
    comm, context = comm_and_context((*operands, out), comm)
    try:
        pairings, values = read_einsum(subscripts, operands, out, out_layout, options)
    except Exception as error:
        context._dispatcher.refuse(error)
    for pairing in pairings[:-1]:
        arrays = *factors_of(pairing, values, comm, stream), None, None, *_NO_VECTORS
        values.append(_contract(_keywords(pairing, None), arrays, 1, 0, stream, comm, context))
    arrays = *factors_of(pairings[-1], values, comm, stream), _addend(out, beta), out, *_NO_VECTORS
    return _contract(_keywords(pairings[-1], out_layout), arrays, alpha, beta, stream, comm, context)


def _keywords(pairing: Pairing, out_layout: Layout | None) -> Keywords:
    layouts = UNSTATED, UNSTATED, None, UNSTATED if out_layout is None else out_layout
    return Keywords(*layouts, pairing.options, "auto", contraction=pairing.contraction)


def _addend(out: Any, beta: Any) -> Any:
    """The product's C."""
    return None if beta is None or (type(beta) in (int, float) and not beta) else out


def _contract(
    keywords: Keywords, operands: Sequence[Any], alpha: Any, beta: Any, stream: Any, comm: Any, context: Context
) -> Any:
    dispatcher = context._dispatcher
    if Array not in map(type, operands):
        return dispatcher.call(dispatcher.cache, keywords, operands, alpha, beta, stream)
    keywords, arrays = read_product(keywords, operands, comm, stream)
    local, result = dispatcher.call_for_result(dispatcher.cache, keywords, arrays, alpha, beta, stream)
    return product_of(local, result, operands, keywords, comm, context)


@untraced
def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    out: Any = None,
    alpha: complex = 1,
    beta: complex = 0,
    out_layout: Layout | None = None,
    options: MatmulOptions = MatmulOptions(),
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """The sum over the last `axes` axes of `a` and the first of `b`, or over two lists of axes, as in NumPy."""
    comm, context = comm_and_context((a, b, out), comm)
    try:
        subscripts = tensordot_subscripts(a, b, axes)
    except Exception as error:
        context._dispatcher.refuse(error)
    return einsum(
        subscripts,
        a,
        b,
        out=out,
        alpha=alpha,
        beta=beta,
        out_layout=out_layout,
        options=options,
        stream=stream,
        comm=comm,
    )


def transpose(x: Any, axes: Sequence[int]) -> Any:
    """The view with its axes in that order. opt_einsum asks a back end for it, beside `einsum` and `tensordot`."""
    if type(x) is Array:
        return x._permuted(tuple(axes))
    return x.permute(tuple(axes)) if ADAPTERS[type(x)] is TORCH else x.transpose(tuple(axes))


class EinsumPlan:
    """What `plan_einsum` returns: a plan for each product. It keeps no operand."""

    def __init__(
        self,
        subscripts: str,
        operands: Sequence[Any],
        out: Any,
        scalars: tuple[Any, Any],
        out_layout: Layout | None,
        options: MatmulOptions,
        stream: Any,
        comm: Any,
    ) -> None:
        self._comm, self._context = comm_and_context((*operands, out), comm)
        self._count, self._stream = len(operands), stream
        with refusing(self._context):
            self._pairings, values = read_einsum(subscripts, operands, out, out_layout, options)
        self._plans: list[Plan] = []
        for pairing in self._pairings[:-1]:
            arrays = *factors_of(pairing, values, self._comm, stream), None, None, *_NO_VECTORS
            self._plans.append(Plan(self._comm, _keywords(pairing, None), arrays, 1, 0, stream))
            values.append(self._unset_result(self._plans[-1], arrays))
        last, (alpha, beta) = self._pairings[-1], scalars
        arrays = *factors_of(last, values, self._comm, stream), _addend(out, beta), out, *_NO_VECTORS
        self._plans.append(Plan(self._comm, _keywords(last, out_layout), arrays, alpha, beta, stream))

    def _unset_result(self, plan: Plan, operands: Sequence[Any]) -> Any:
        """An array like the one that a plan's calls return, for planning the product that reads it."""
        executable, local = plan._cache.latest, None
        assert executable and executable.report.result
        with refusing(self._context):
            if spec := executable.new_array:
                local = adapter_for(spec).export(allocate(spec, 0)[0], spec)
        return product_of(local, executable.report.result, operands, plan._keywords, self._comm, self._context)

    @untraced
    def __call__(
        self,
        *operands: Any,
        out: Any = None,
        alpha: complex | None = None,
        beta: complex | None = None,
        stream: Any = None,
    ) -> Any:
        """Contracts arrays of the planned shapes, types and layouts. Scalars and the stream default to the plan's."""
        if len(operands) != self._count:
            error = ArgumentError(f"the plan takes {self._count} operand(s), not {len(operands)}; pass `out` by name")
            self._context._dispatcher.refuse(error)
        values, last = as_arrays(operands), self._plans[-1]
        stream = self._stream if stream is None else stream
        for pairing, plan in zip(self._pairings[:-1], self._plans):
            values.append(plan(*factors_of(pairing, values, self._comm, stream), stream=stream))
        a, b = factors_of(self._pairings[-1], values, self._comm, stream)
        beta = last._beta if beta is None else beta
        c = _addend(out, beta)
        return last._run((a, b, c, out, *_NO_VECTORS), alpha, beta, stream)

    @property
    def stats(self) -> Stats:
        """Those of `plan`, over all products. `split` and `kernel` are the last one's."""
        parts = [each.stats for each in self._plans]
        return replace(
            parts[-1],
            collectives=list(dict.fromkeys(name for each in parts for name in each.collectives)),
            bytes_received=sum(each.bytes_received for each in parts),
            peak_workspace_bytes=max(each.peak_workspace_bytes for each in parts),
        )

    def explain(self) -> str:
        """What `plan` tells, for each product. It does not communicate, so one rank may call it alone."""
        return "\n\n".join(each.explain() for each in self._plans)

    def close(self) -> None:
        for each in self._plans:
            each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


@untraced
def plan_einsum(
    subscripts: str,
    *operands: Any,
    out: Any = None,
    alpha: complex = 1,
    beta: complex = 0,
    out_layout: Layout | None = None,
    options: MatmulOptions = MatmulOptions(),
    stream: Any = None,
    comm: Any = None,
) -> EinsumPlan:
    """Plans `einsum` from the operands' shapes, strides, types and layouts. No element is written."""
    return EinsumPlan(subscripts, operands, out, (alpha, beta), out_layout, options, stream, comm)


def plan_contraction(settings: Settings, arrays: Mapping[str, Any], alpha: Any, beta: Any, context: Context) -> Plan:
    """The plan of one product of plain pieces, given by role, for the parts of distgemm that have no Arrays."""
    layouts = settings.a_layout, settings.b_layout, settings.c_layout, settings.out_layout
    keywords = Keywords(*layouts, settings.options, "auto", contraction=settings.contraction)
    operands = *map(arrays.get, ("a", "b", "c", "out")), *_NO_VECTORS
    return Plan(context, keywords, operands, alpha, beta, None)
