"""Full-precision products on int8 tensor cores, by the Ozaki II scheme.

Importing the package registers its passes with the compiler.
"""

from distgemm.emulation import lowering

__all__ = ["lowering"]
