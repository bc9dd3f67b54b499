"""Answers the scripts beside it: `prefix` gives the words that bind this rank, and `ranks` how many suit this node."""

import sys
from importlib.util import find_spec, module_from_spec

if not (package := find_spec("distgemm")):
    sys.exit(f"{sys.executable} has no distgemm; name a Python that has it with PYTHON=...")
# The package is entered without running its __init__, which would load NumPy and all else a second time on each rank.
sys.modules["distgemm"] = module_from_spec(package)

from distgemm.cluster import binding, launcher  # noqa: E402
from distgemm.errors import DistGemmError  # noqa: E402

try:
    print(" ".join(binding.prefix()) if sys.argv[1:] == ["prefix"] else binding.ranks_for_node())
except DistGemmError as error:
    sys.exit(f"distgemm: {launcher.node_name()}: {error}")
