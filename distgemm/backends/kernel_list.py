"""The kernels that multiply on a machine, as the compiler sees them. Nothing here needs a GPU."""

from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import CublasRules, NumpyRules, Rules
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.cluster.machine import Machine


def rules_for(machine: Machine, config: KernelConfig) -> Rules:
    """A live engine's rules may refuse more than these, but never less."""
    assert config.multiplied
    if not machine.has_device:
        return NumpyRules(config.multiplied)
    return CublasRules(config.multiplied, TensorCoreCapabilities.for_compute_capability(9, 0), config.alignments)


def default_workspace(machine: Machine) -> int:
    """The bytes that kernels are offered for themselves, unless the options say otherwise."""
    return 32 << 20 if machine.has_device else 2 << 20
