"""The complex conjugate of an array whose library cannot mark one, read in place."""

from functools import lru_cache
from typing import Any

from distgemm.problem.call import ArraySpec
from distgemm.runtime.adapters.base import Adapter, NeedsCopy, Reading


class Conjugate:
    """Stands for the conjugate of `array`, which `adapter` reads."""

    __slots__ = ("adapter", "array")

    def __init__(self, array: Any, adapter: Adapter) -> None:
        self.array, self.adapter = array, adapter

    def __setitem__(self, key: Any, stored: Any) -> None:
        """Takes back a regular copy, whose elements are as the array stores them."""
        self.array[key] = stored


@lru_cache(maxsize=1024)
def _conjugated(spec: ArraySpec) -> ArraySpec:
    return spec._replace(conjugated=not spec.conjugated)


class ConjugateAdapter(Adapter):
    """Its specs name the array's own library."""

    library = "conjugate"

    def claims(self, kind: type) -> bool:
        return kind is Conjugate

    def read(self, conjugate: Any) -> Reading:
        try:
            spec, address, owner = conjugate.adapter.read(conjugate.array)
        except NeedsCopy as irregular:
            raise NeedsCopy(self, Conjugate(irregular.array, irregular.adapter), irregular.on_host) from None
        return _conjugated(spec), address, owner

    def regular_copy(self, conjugate: Any, stream: int | None) -> Reading:
        spec, address, owner = conjugate.adapter.regular_copy(conjugate.array, stream)
        return _conjugated(spec), address, owner


CONJUGATES = ConjugateAdapter()
