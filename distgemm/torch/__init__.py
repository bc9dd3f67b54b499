"""`matmul` and `einsum` for PyTorch: they record gradients, and take DTensors. Every rank makes each call."""

from distgemm.torch.functions import einsum, matmul

__all__ = ["einsum", "matmul"]
