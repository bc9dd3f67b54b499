"""What the tensor cores of each GPU generation can do."""

from dataclasses import dataclass

from distgemm.layout.layouts import whole_number

# Dense float16 operations a cycle on one SM's tensor cores, with float16 sums, from each generation on.
_OPERATIONS_PER_SM_CYCLE = {
    (7, 0): 1024,
    (8, 0): 2048,
    (8, 6): 1024,
    (8, 7): 2048,
    (8, 9): 1024,
    (9, 0): 4096,
    (10, 0): 8192,
    (12, 0): 1024,
}
# The SM count and boost clock, in GHz, of a well-known card of each generation.
_TYPICAL_CARD = {
    (7, 0): (80, 1.53),  # V100 SXM2
    (7, 2): (8, 1.377),  # Jetson AGX Xavier
    (7, 5): (40, 1.59),  # T4
    (8, 0): (108, 1.41),  # A100
    (8, 6): (84, 1.74),  # A40
    (8, 7): (16, 1.3),  # Jetson AGX Orin
    (8, 9): (142, 2.49),  # L40
    (9, 0): (132, 1.83),  # H100 SXM5
    (10, 0): (148, 1.86),  # B200
    (11, 0): (20, 1.57),  # Jetson AGX Thor
    (12, 0): (170, 2.407),  # GeForce RTX 5090
}


@dataclass(frozen=True)
class TensorCoreCapabilities:
    """A flag says that the tensor cores take the type, as the CUDA Programming Guide lists them.

    `peak_tflops` is for dense float16.
    """

    wmma_supported: bool = False
    fp16_supported: bool = False
    bf16_supported: bool = False
    tf32_supported: bool = False
    fp64_supported: bool = False
    fp8_supported: bool = False
    int8_supported: bool = False
    int4_supported: bool = False
    sparsity_supported: bool = False
    transformer_engine_supported: bool = False
    max_wmma_m: int = 0
    max_wmma_n: int = 0
    max_wmma_k: int = 0
    peak_tflops: float = 0.0

    @classmethod
    def for_compute_capability(
        cls, major: int, minor: int, *, sm_count: int | None = None, clock_ghz: float | None = None
    ) -> "TensorCoreCapabilities":
        """Without an SM count and a clock, the peak is that of a typical card of the generation."""
        version = whole_number(major, "major"), whole_number(minor, "minor")
        if version < (7, 0):
            return cls()
        per_cycle = _OPERATIONS_PER_SM_CYCLE[max(key for key in _OPERATIONS_PER_SM_CYCLE if key <= version)]
        typical_sms, typical_clock = _TYPICAL_CARD[max(key for key in _TYPICAL_CARD if key <= version)]
        return cls(
            wmma_supported=True,
            fp16_supported=True,
            bf16_supported=version >= (8, 0),
            tf32_supported=version >= (8, 0),
            fp64_supported=version in ((8, 0), (9, 0), (10, 0)),
            fp8_supported=version >= (8, 9),
            int8_supported=version >= (7, 2),
            int4_supported=(7, 5) <= version < (9, 0),
            sparsity_supported=version >= (8, 0),
            transformer_engine_supported=version >= (8, 9),
            # The float16 WMMA shapes are 16x16x16, 32x8x16 and 8x32x16 in every generation.
            max_wmma_m=32,
            max_wmma_n=32,
            max_wmma_k=16,
            peak_tflops=per_cycle * (sm_count or typical_sms) * (clock_ghz or typical_clock) / 1000,
        )
