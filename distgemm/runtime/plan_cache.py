"""The plan cache: executables by this rank's `Call`.

An executable suits one set of all ranks' calls, and a rank knows only its own. So executables lie in numbered slots,
which all ranks fill and evict in step. A rank states the slots that were compiled for its call, and a slot that
every rank states is a hit.
"""

from collections.abc import Hashable

from distgemm.backends.protocols import Engine
from distgemm.errors import ArgumentError
from distgemm.problem.call import Call
from distgemm.problem.result import PinnedResult
from distgemm.runtime.arguments import Arguments, Keywords
from distgemm.runtime.cached_call import Aliasing, CachedCall, Specs, call_key, check_against_plan, keywords_key
from distgemm.runtime.executable import Executable

SLOTS = 64
_CALLS_KEPT = 256


class Entry:
    __slots__ = ("call", "slots")

    def __init__(self, call: Call) -> None:
        self.call = call
        self.slots = 0  # a bit for each slot whose executable was compiled for this call


class PlanCache:
    """A context has one for calls without a plan, and each plan has its own."""

    def __init__(self, keywords: Keywords | None = None) -> None:
        self.keywords = keywords  # a plan's
        self.serial = 0  # a plan's number on its context, once all ranks have made it
        self.planned: Specs | None = None  # the arrays that a plan was made for
        self.pinned: PinnedResult | None = None
        self.latest: Executable | None = None
        self.closed = False
        self._calls: dict[Hashable, CachedCall] = {}
        self._entries: dict[Call, Entry] = {}
        self._executables: dict[int, tuple[Entry, Executable]] = {}  # by the slot's bit, the least recently used first

    def cached_call(
        self, keywords: Keywords, arguments: Arguments, engine: Engine, rank: int, ranks: int
    ) -> CachedCall:
        if self.closed:
            raise ArgumentError("the plan is closed; make another")
        key: Hashable = call_key(None if self.keywords else keywords_key(keywords), arguments)
        try:
            return self._calls[key]
        except KeyError:
            pass
        except TypeError:  # a keyword that cannot be hashed
            key = None
        if self.planned:
            check_against_plan(arguments.specs, self.planned, is_flat=keywords.is_gemm)
        cached = CachedCall(keywords, arguments, engine, rank, ranks, keeps_offsets=self.keywords is not None)
        if key is not None:
            if len(self._calls) >= _CALLS_KEPT:
                del self._calls[next(iter(self._calls))]
            self._calls[key] = cached
        return cached

    def entry(self, cached: CachedCall, aliasing: Aliasing) -> Entry:
        entry: Entry | None = cached.plans.get(aliasing)
        if entry is None or not entry.slots:
            call = cached.call._replace(overlapping=aliasing[0], c_is_out=aliasing[1])
            entry = cached.plans[aliasing] = self._entries.get(call) or Entry(call)
        return entry

    def take(self, slot: int) -> Executable:
        held = self._executables[slot] = self._executables.pop(slot)
        return held[1]

    def add(self, entry: Entry, executable: Executable) -> None:
        slot = 1 << len(self._executables)
        if len(self._executables) == SLOTS:
            slot = next(iter(self._executables))
            evicted, _ = self._executables.pop(slot)
            evicted.slots ^= slot
            if not evicted.slots:
                del self._entries[evicted.call]
        entry.slots |= slot
        self._entries[entry.call], self._executables[slot] = entry, (entry, executable)

    def clear(self) -> None:
        """All ranks do this together, or else close the cache."""
        for table in (self._calls, self._entries, self._executables):
            table.clear()
