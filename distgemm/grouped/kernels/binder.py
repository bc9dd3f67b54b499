"""The launches of the operations on tables, on either back end."""

from distgemm.backends.cpu.kernels import CpuKernels, quietly
from distgemm.backends.cuda.kernels import wgmma
from distgemm.backends.protocols import Frame, Kernels, Launch
from distgemm.cluster.cards import CardSpec
from distgemm.grouped.kernels import cpu
from distgemm.grouped.kernels.cuda import design
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.ir.operations import CustomOperation, Queue
from distgemm.problem.precision import Precision


def bind_on_cpu(kernels: Kernels, precision: Precision, small: int, operation: CustomOperation, queue: Queue) -> Launch:
    """No product or block has more than `small` elements."""
    assert isinstance(kernels, CpuKernels) and isinstance(operation, MultiplyBlocks | CopyBlocks)
    sizes = operation.dest.sizes if isinstance(operation, CopyBlocks) else operation.products.elements
    temporaries = cpu.TEMPORARIES * min(small, int(sizes.sum())) * precision.finish.size
    kernels.transient_bytes = max(kernels.transient_bytes, temporaries)
    run = cpu.bind(operation, precision, small, kernels.blas)
    return lambda frame: quietly(run, frame)


def bind_on_gpu(device: int, card: CardSpec, precision: Precision, operation: CustomOperation, queue: Queue) -> Launch:
    from distgemm.backends.cuda.driver import DeviceMemory, Event, KernelCall, compiled, copy_bytes

    if isinstance(operation, wgmma.MultiplyRuns):
        return wgmma.bind(operation, device, card.sm_count, queue)
    assert isinstance(operation, MultiplyBlocks | CopyBlocks)
    found = design(operation, precision, card)
    memory = DeviceMemory(found.table.nbytes)
    copy_bytes(memory.address, found.table.ctypes.data, found.table.nbytes, 0)
    Event().record(0).synchronize()  # a launch may be on any stream
    calls = []
    for grid in found.grids:
        words = found.words(grid, memory.address)
        call = KernelCall(compiled(grid.source, device), words, grid.blocks, grid.source)
        calls.append((call, found.operands.setter(words)))

    def launch(frame: Frame, keep: object = memory) -> None:
        for call, fill in calls:
            fill(frame)
            call.launch(frame.streams[queue])

    return launch
