"""Kernels through NVRTC. Nothing here needs a GPU.

CuPy's RawKernel would do the same, but it flushes float32 subnormals whatever the options say.
The bindings are imported on first use, since that takes longer than most products that need no kernel of ours.
"""

from typing import Any

from distgemm.backends.cuda.jit import kernel_cache
from distgemm.backends.cuda.jit.sources import Source
from distgemm.errors import DistGemmError


def binary_for(source: Source, architecture: int) -> bytes:
    """Machine code for a compute capability such as 90, or PTX if the card is newer than NVRTC."""
    from cuda.bindings import nvrtc

    known = _checked(nvrtc.nvrtcGetSupportedArchs())[0]
    is_ptx = architecture not in known
    nearest = max((each for each in known if each <= architecture), default=architecture)
    options = *source.options, f"-arch={'compute' if is_ptx else 'sm'}_{nearest}{'a' * source.is_specific}"
    key = f"NVRTC {_checked(nvrtc.nvrtcVersion())} {' '.join(options)}\n{source.text}"
    return kernel_cache.load_or_compile(key, lambda: _compile(source, options, is_ptx))


def _compile(source: Source, options: tuple[str, ...], is_ptx: bool) -> bytes:
    from cuda.bindings import nvrtc

    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), f"{source.name}.cu".encode(), 0, [], []))

    def output(size_of: Any, fill: Any) -> bytes:
        buffer = bytearray(_checked(size_of(program))[0])
        _checked(fill(program, buffer))
        return bytes(buffer)

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])[0]:
            log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
            raise DistGemmError(f"NVRTC could not compile the {source.name} kernel with {options[-1]}: {log}")
        if is_ptx:
            return output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise DistGemmError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
