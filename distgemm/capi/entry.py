"""The functions that the C libraries call, by name. Pointers arrive as addresses, and results go back through them."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from distgemm import api, errors
from distgemm.capi import host, structs
from distgemm.capi.grouped import GroupedProduct
from distgemm.capi.host import end_job
from distgemm.capi.legacy import pgemm
from distgemm.capi.pblas import multiply_submatrices, open_grid
from distgemm.capi.products import Pointers, Product
from distgemm.capi.quda import quda_gemm, quda_setup
from distgemm.capi.structs import choice, not_null, unless_unset
from distgemm.errors import ArgumentError, DistGemmError
from distgemm.runtime.context import Context

__all__ = ["end_job", "multiply_submatrices", "open_grid", "pgemm", "quda_gemm", "quda_setup"]

STATUSES = {
    errors.ArgumentError: 1,
    errors.UnsupportedError: 2,
    errors.MemoryLimitError: 3,
    MemoryError: 3,
    errors.CommunicationError: 4,
    BaseException: 6,
}
_Object = TypeVar("_Object")


@dataclass
class _Plan:
    """What a `distgemm_plan` stands for."""

    context: Context
    product: Product | GroupedProduct
    planned: api.GemmPlan
    text: ctypes.Array[ctypes.c_char] | None = None  # the caller points into it


class _Handles(dict[int, _Object]):
    """The objects that the caller holds, by the ids in its handles."""

    _ids = count(1)

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __missing__(self, key: int) -> _Object:
        raise ArgumentError(f"the {self.kind} (id {key}) was never created, or has been destroyed")

    def add(self, item: _Object, address: int) -> None:
        self[key := next(self._ids)] = item
        ctypes.c_int64.from_address(address).value = key

    def remove(self, key: int) -> _Object:
        item = self[key]
        del self[key]
        return item


_contexts: _Handles[Context] = _Handles("context")
_plans: _Handles[_Plan] = _Handles("plan")


def failure(error: BaseException) -> tuple[int, bytes]:
    """The `distgemm_status` and the message that an exception becomes."""
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    message = str(error) if isinstance(error, DistGemmError) else f"{type(error).__name__}: {error}"
    return status, message.replace("\0", "").encode(errors="replace")


def _context_keywords(address: int) -> dict[str, Any]:
    config = structs.struct_at(structs.Config, address)
    return {
        "backend": choice(config.backend, structs.BACKENDS, "backend"),
        "transport": choice(config.transport, structs.TRANSPORTS, "transport"),
        "check_replicas": choice(config.check_replicas, structs.CHECKS, "check_replicas"),
        "device": unless_unset(config.device),
        "memory_limit": unless_unset(config.memory_limit),
        "timeout": config.timeout or None,
        "machine": None if config.machine is None else os.fsdecode(config.machine),
    }


def context_create(handle: int, config: int, result: int, current_device: int) -> None:
    comm = host.communicator(handle)
    try:
        not_null(result, "context")
        keywords = _context_keywords(config) if config else {}
    except ArgumentError as error:
        # The other ranks are opening the context, and hear of the error as that of a choice which none can be.
        try:
            host.open_context(comm, current_device, backend=f"unknown, since {error}")
        finally:
            raise error from None
    _contexts.add(host.open_context(comm, current_device, **keywords), result)


def context_destroy(key: int) -> None:
    context = _contexts.remove(key)
    for number, plan in list(_plans.items()):
        if plan.context is context:
            plan_destroy(number)
    context.close()


def context_info(key: int, *results: int) -> None:
    context = _contexts[key]
    backend = structs.number_of(context.backend, structs.BACKENDS)
    transport = structs.number_of(context.transport, structs.TRANSPORTS)
    for address, value in zip(results, (backend, transport, -1 if context.device is None else context.device)):
        if address:
            ctypes.c_int64.from_address(address).value = value


def local_shape(key: int, desc: int, operand: int, result: int) -> None:
    context = _contexts[key]
    shape = Product(desc, context.size).local_shape(operand, context.rank, context.size)
    (ctypes.c_int64 * 3).from_address(not_null(result, "shape"))[:] = list(shape)


def _call(
    function: Callable[..., _Object],
    context: Context,
    product: Product | GroupedProduct,
    pointers: Pointers,
    stream: int,
) -> _Object:
    """Calls `gemm` or `plan_gemm`, which take the same arguments."""
    operands, queue = product.operands(pointers), host.stream_for(context, stream)
    return function(product.desc, *operands, **product.keywords, **product.vectors, stream=queue, comm=context)


def gemm(key: int, desc: int, pointers: Pointers, stream: int, is_grouped: int = False) -> None:
    context = _contexts[key]
    try:
        product = GroupedProduct(desc) if is_grouped else Product(desc, context.size)
    except Exception as error:
        context._dispatcher.refuse(error)
    _call(api.gemm, context, product, pointers, stream)


def plan_create(key: int, desc: int, pointers: Pointers, result: int, is_grouped: int = False) -> None:
    context = _contexts[key]
    try:
        product = GroupedProduct(desc) if is_grouped else Product(desc, context.size)
        not_null(result, "plan")
    except Exception as error:
        context._dispatcher.refuse(error)
    _plans.add(_Plan(context, product, _call(api.plan_gemm, context, product, pointers, 0)), result)


def plan_execute(key: int, pointers: Pointers, alpha: int, beta: int, stream: int) -> None:
    plan = _plans[key]
    plan.planned(
        *plan.product.operands(pointers),
        alpha=structs.Scalar.from_address(alpha).value if alpha else None,
        beta=structs.Scalar.from_address(beta).value if beta else None,
        stream=stream or None,
        **plan.product.vectors,
    )


def plan_explain(key: int, result: int) -> None:
    plan = _plans[key]
    plan.text = ctypes.create_string_buffer(plan.planned.explain().encode())
    ctypes.c_void_p.from_address(not_null(result, "text")).value = ctypes.addressof(plan.text)


def plan_destroy(key: int) -> None:
    # A plan that went with its context leaves a handle behind, which may still be destroyed.
    if plan := _plans.pop(key, None):
        plan.planned.close()


def synchronize(key: int) -> None:
    api.synchronize(_contexts[key])
