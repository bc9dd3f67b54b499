"""The launches of the operations on tables, on either back end."""

from distgemm.backends.cpu.kernels import CpuKernels, quietly
from distgemm.backends.protocols import Frame, Kernels, Launch
from distgemm.grouped.kernels import cpu
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.ir.operations import CustomOperation, Queue
from distgemm.problem.precision import Precision


def bind_grouped(
    device: int | None, kernels: Kernels, precision: Precision, small: int, operation: CustomOperation, queue: Queue
) -> Launch:
    """`device` is the GPU, or None on the CPU. No product or block has more than `small` elements."""
    assert isinstance(operation, MultiplyBlocks | CopyBlocks)
    if device is None:
        assert isinstance(kernels, CpuKernels)
        sizes = operation.dest.sizes if isinstance(operation, CopyBlocks) else operation.products.elements
        temporaries = cpu.TEMPORARIES * min(small, int(sizes.sum())) * precision.finish.size
        kernels.transient_bytes = max(kernels.transient_bytes, temporaries)
        run = cpu.bind(operation, precision, small, kernels.blas)
        return lambda frame: quietly(run, frame)

    from distgemm.backends.cuda.driver import DeviceMemory, Event, KernelCall, compiled, copy_bytes
    from distgemm.grouped.kernels.cuda import TABLE, design, set_arguments

    source, words, table, blocks = design(operation, precision)
    call, memory = KernelCall(compiled(source, device), words, blocks, source), DeviceMemory(table.nbytes)
    copy_bytes(memory.address, table.ctypes.data, table.nbytes, 0)
    Event().record(0).synchronize()  # a launch may be on any stream

    def launch(frame: Frame) -> None:
        words[TABLE] = memory.address
        set_arguments(words, operation, frame)
        call.launch(frame.streams[queue])

    return launch
