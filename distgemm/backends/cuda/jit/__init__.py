"""CUDA sources, specialised and compiled at run time. Nothing here needs a GPU."""
