"""The exceptions that distgemm raises."""


class DistGemmError(Exception):
    """Base of every error that distgemm raises."""


class ArgumentError(DistGemmError, ValueError):
    """An argument is wrong, or the ranks' arguments do not fit together."""


class UnsupportedError(DistGemmError):
    """The request is well formed, but this release or this hardware cannot serve it."""


class MemoryLimitError(DistGemmError):
    """The product does not fit in the memory that distgemm may use."""


class CommunicationError(DistGemmError):
    """Another rank did not answer in time, or MPI or NCCL failed."""
