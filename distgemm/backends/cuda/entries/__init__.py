"""The entries of the list of kernels: when each applies, and what it costs. Nothing here needs a GPU."""
