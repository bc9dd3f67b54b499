"""PyTorch's tensors, and calls from code that it compiles."""

import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from distgemm.errors import UnsupportedError
from distgemm.problem.call import ArraySpec
from distgemm.runtime.adapters.base import Adapter, NeedsCopy, Reading, refuse_own_arithmetic, respecified, spec_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _note_written(tensor: Any) -> None:
    """Autograd then refuses a backward pass that needs the old elements."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


class TorchAdapter(Adapter):
    library = "torch"
    has_seen_gradient = False  # whether any tensor that was read required one, until the warning has been given
    has_warned = False
    note_written = staticmethod(_note_written)

    def claims(self, kind: type) -> bool:
        return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor)

    def check_class(self, kind: type) -> None:
        torch = sys.modules["torch"]
        if (module := sys.modules.get("torch.distributed.tensor")) and issubclass(kind, module.DTensor):
            raise UnsupportedError(
                "it is a DTensor, whose sharding would be lost; use distgemm.torch.matmul or distgemm.torch.einsum, "
                "or pass its to_local() with its layout"
            )
        # Parameter, and classes like it, override __torch_function__ only to turn it off.
        is_off = kind.__torch_function__ is torch.nn.Parameter.__torch_function__  # type: ignore[attr-defined]
        hooks = "__torch_dispatch__", "__matmul__", "__add__", *([] if is_off else ["__torch_function__"])
        remedy = "pass the plain torch.Tensor that you mean"
        refuse_own_arithmetic(kind, torch.Tensor, hooks, remedy)

    def read(self, tensor: Any) -> Reading:
        try:
            address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
            has_elements = tensor.untyped_storage().data_ptr() or not tensor.numel()
        except RuntimeError:
            has_elements = False
        is_cuda = tensor.is_cuda
        if not has_elements or not (is_cuda or tensor.is_cpu) or tensor.layout is not sys.modules["torch"].strided:
            raise UnsupportedError(
                f"it is a {tensor.layout} tensor on {tensor.device} with no dense storage of its own, as under "
                "torch.vmap and torch.func; pass a dense CPU or CUDA one, with any batch as its first axis"
            )
        if tensor.is_neg():
            raise NeedsCopy(self, tensor, on_host=not is_cuda)
        if tensor.requires_grad:
            self.has_seen_gradient = not self.has_warned
        device = tensor.get_device() if is_cuda else None
        spec = spec_of(tensor.dtype, shape, strides, 1, "torch", device, tensor.is_conj(), True)
        return spec, address, tensor  # type: ignore[return-value]

    def identify(self, tensor: Any) -> tuple[int, Hashable]:
        address, size = tensor.data_ptr(), tensor.element_size()
        has_storage = address > tensor.storage_offset() * size
        views = tensor.is_conj(), tensor.is_neg(), has_storage, tensor.requires_grad
        return address, (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.is_cuda, views)

    def regular_copy(self, tensor: Any, stream: int | None) -> Reading:
        with on_stream(stream if tensor.is_cuda else None):
            spec, address, copy = self.read(tensor.resolve_neg())
        return respecified(spec, self.library, False), address, copy

    def allocate(self, spec: ArraySpec, stream: int) -> tuple[Any, int]:
        import torch  # a rank that passed no array gets one of another rank's kind

        dtype = getattr(torch, spec.dtype)
        try:
            if spec.device is None:
                tensor = torch.empty(spec.view.shape, dtype=dtype, device="cpu")
            else:
                with on_stream(stream):
                    tensor = torch.empty(spec.view.shape, dtype=dtype, device="cuda")
        except RuntimeError as error:
            if spec.device is not None and not isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise MemoryError(str(error).splitlines()[0].split(". ")[0]) from None
        return tensor, tensor.data_ptr()

    def current_stream(self) -> int | None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return None
        # What compiled PyTorch code calls. `current_stream` builds an object, which takes several microseconds.
        handle: int = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
        return handle

    def borrowed_memory(self, tensor: Any) -> object | None:
        storage = tensor.untyped_storage()
        return storage if storage.is_shared() or not storage.resizable() else None


TORCH = TorchAdapter()


def warn_of_dropped_gradient(operands: Sequence[Any], stacklevel: int = 4) -> None:
    """Once in a process. It comes after the call, so that a warning turned into an error leaves no rank waiting."""
    if not TORCH.has_seen_gradient or not sys.modules["torch"].is_grad_enabled():
        return
    if any(getattr(each, "requires_grad", False) for each in operands):
        TORCH.has_seen_gradient, TORCH.has_warned = False, True
        warnings.warn(
            "an operand requires a gradient, but distgemm.matmul records none; use distgemm.torch.matmul, or detach it",
            stacklevel=stacklevel,
        )


def on_stream(handle: int | None) -> Any:
    cuda = sys.modules["torch"].cuda
    if handle is None or handle == TORCH.current_stream():
        return nullcontext()
    return cuda.stream(cuda.ExternalStream(handle) if handle else cuda.default_stream())


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps `torch.compile` out of the function, whose NumPy and MPI calls it would turn into its own."""
    disabled: list[Callable[_Arguments, _Result]] = []

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*arguments, **keywords)

    return call
