"""The machine: launchers, the choice of GPU, binding, topology, cards and machine files."""
