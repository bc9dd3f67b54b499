"""The kernels for tables of blocks: NumPy's, and one CUDA source."""
