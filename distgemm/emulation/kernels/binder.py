"""The launches of emulation's operations, on either back end."""

from distgemm.backends.cuda.kernels import wgmma
from distgemm.backends.protocols import Frame, KernelConfig, Kernels, Launch
from distgemm.emulation.kernels import cpu
from distgemm.emulation.operations import Emulating
from distgemm.ir.operations import Operation, Queue


def bind_emulating(
    device: int | None, spare_sms: int, kernels: Kernels, config: KernelConfig, operation: Operation, queue: Queue
) -> Launch:
    """`device` is the GPU, or None on the CPU. `spare_sms` are left to transfers that run beside the products."""
    if isinstance(operation, wgmma.MultiplyRuns):
        card = kernels.rules.nominal.card
        assert card and device is not None
        return wgmma.bind(operation, device, card.sm_count - spare_sms, queue)
    assert isinstance(operation, Emulating)
    if device is None:
        kernels.transient_bytes = config.workspace
        return cpu.bind(operation, config.workspace)

    from distgemm.backends.cuda.driver import KernelCall, compiled
    from distgemm.emulation.kernels.cuda import design

    source, words, blocks, launches = design(operation)
    call = KernelCall(compiled(source, device), words, blocks, source)

    def launch(frame: Frame) -> None:
        for places in launches:
            for word, buffer, offset in places:
                words[word] = frame.addresses[buffer] + offset
            call.launch(frame.streams[queue])

    return launch
