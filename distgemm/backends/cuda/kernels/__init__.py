"""distgemm's own CUDA kernels."""
