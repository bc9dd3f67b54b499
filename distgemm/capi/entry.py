"""The functions that the C libraries call, by name. Pointers arrive as addresses, and results go back through them."""

import ctypes
import os
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from distgemm import api, errors
from distgemm.capi import host, structs
from distgemm.capi.host import end_job
from distgemm.capi.pblas import pgemm
from distgemm.capi.products import Pointers, Product
from distgemm.capi.quda import quda_gemm, quda_setup
from distgemm.capi.structs import choice, not_null, unless_unset
from distgemm.errors import ArgumentError, DistGemmError
from distgemm.runtime.context import Context

__all__ = ["end_job", "pgemm", "quda_gemm", "quda_setup"]

STATUSES = {
    errors.ArgumentError: 1,
    errors.UnsupportedError: 2,
    errors.MemoryLimitError: 3,
    MemoryError: 3,
    errors.CommunicationError: 4,
    BaseException: 6,
}
_Held = TypeVar("_Held")


@dataclass
class _Plan:
    context: Context
    product: Product
    planned: api.GemmPlan
    text: ctypes.Array[ctypes.c_char] | None = None  # the caller points into it


class _Handles(dict[int, _Held]):
    _ids = count(1)

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __missing__(self, key: int) -> _Held:
        raise ArgumentError(f"the {self.kind} (id {key}) was never created, or has been destroyed")

    def add(self, held: _Held, address: int) -> None:
        self[key := next(self._ids)] = held
        ctypes.c_int64.from_address(address).value = key

    def remove(self, key: int) -> _Held:
        held = self[key]
        del self[key]
        return held


_contexts: _Handles[Context] = _Handles("context")
_plans: _Handles[_Plan] = _Handles("plan")


def failure(error: BaseException) -> tuple[int, bytes]:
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
    backend = next(number for number, name in structs.BACKENDS.items() if name == context.backend)
    transport = next(number for number, name in structs.TRANSPORTS.items() if name == context.transport)
    for address, value in zip(results, (backend, transport, -1 if context.device is None else context.device)):
        if address:
            ctypes.c_int64.from_address(address).value = value


def local_shape(key: int, desc: int, operand: int, result: int) -> None:
    context = _contexts[key]
    shape = Product(desc, context.size).local_shape(operand, context.rank, context.size)
    (ctypes.c_int64 * 3).from_address(not_null(result, "shape"))[:] = list(shape)


def gemm(key: int, desc: int, pointers: Pointers, stream: int) -> None:
    context = _contexts[key]
    product = host.together(context, lambda: Product(desc, context.size))
    keywords = product.keywords | product.vectors
    api.gemm(
        product.desc, *product.operands(pointers), **keywords, stream=host.stream_for(context, stream), comm=context
    )


def plan_create(key: int, desc: int, pointers: Pointers, result: int) -> None:
    context = _contexts[key]
    product, _ = host.together(context, lambda: (Product(desc, context.size), not_null(result, "plan")))
    keywords = product.keywords | product.vectors
    stream = host.stream_for(context, 0)
    planned = api.plan_gemm(product.desc, *product.operands(pointers), **keywords, stream=stream, comm=context)
    _plans.add(_Plan(context, product, planned), result)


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
