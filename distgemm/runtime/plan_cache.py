"""The plan cache: executables by this rank's `Call`.

An executable suits one set of all ranks' calls, and a rank knows only its own. So executables lie in numbered slots,
which all ranks fill and evict in step. A rank states the slots that were compiled for its call, and a slot that
every rank states is a hit.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from distgemm.backends.protocols import Engine, Memory
from distgemm.comm.team import Team
from distgemm.compiler.template import Reach, template_key
from distgemm.errors import ArgumentError
from distgemm.problem.call import Call, Settings
from distgemm.problem.result import PinnedResult
from distgemm.runtime.arguments import Arguments, Keywords
from distgemm.runtime.cached_call import (
    APART,
    Aliasing,
    CachedCall,
    Specs,
    call_key,
    check_against_plan,
    keywords_key,
    settings_of,
)
from distgemm.runtime.executable import Executable
from distgemm.runtime.planner import Resizable

SLOTS = 64
_KEPT = 256  # of the settings, of the cached calls, and of the templates


class Entry:
    __slots__ = ("call", "slots")

    def __init__(self, call: Call) -> None:
        self.call = call
        self.slots = 0  # a bit for each slot whose executable was compiled for this call


class Repeated(NamedTuple):
    """What a quick key stands for."""

    cached: CachedCall
    aliasing: Aliasing
    executable: Executable


class PlanCache:
    """A context has one for calls without a plan, and each plan has its own."""

    def __init__(self, keywords: Keywords | None = None) -> None:
        self.keywords = keywords  # a plan's
        self.serial = 0  # a plan's number on its context, once all ranks have made it
        self.planned: Specs | None = None  # the arrays that a plan was made for
        self.pinned: PinnedResult | None = None
        self.latest: Executable | None = None
        self.captured: dict[Executable, Memory] = {}  # into CUDA graphs, each with the workspace that those use
        self.by_quick_key: dict[Hashable, Repeated] = {}
        self.closed = False
        self._settings: dict[Hashable, Settings] = {}
        self._calls: dict[Hashable, CachedCall] = {}
        self._entries: dict[Call, Entry] = {}
        self._executables: dict[int, tuple[Entry, Executable]] = {}  # by the slot's bit, the least recently used first
        self._templates: dict[Hashable, tuple[Resizable, int]] = {}  # each with the number of its compilation
        self._reaches: list[Reach] = []  # of those, the widest first
        self._compilations = 0

    @property
    def is_being_made(self) -> bool:
        return self.keywords is not None and not self.serial

    def cached_call(self, keywords: Keywords, arguments: Arguments, engine: Engine, team: Team) -> CachedCall:
        if self.closed:
            raise ArgumentError("the plan is closed; make another")
        settings = self._settings_for(keywords)
        key: Hashable = call_key(settings, None if self.keywords else keywords.desc, arguments)
        try:
            if cached := self._calls.get(key):
                return cached
        except TypeError:  # a descriptor's field that cannot be hashed
            key = None
        if self.planned:
            check_against_plan(arguments.specs, self.planned, is_flat=keywords.is_gemm)
        cached = CachedCall(keywords, settings, arguments, engine, team, is_planned=self.keywords is not None)
        if key is not None:
            _remember(self._calls, key, cached)
        return cached

    def _settings_for(self, keywords: Keywords) -> Settings:
        """One object for equal keywords."""
        key = None if self.keywords else keywords_key(keywords)
        try:
            settings = self._settings.get(key)
        except TypeError:  # a keyword that cannot be hashed
            return settings_of(keywords)
        if settings is None:
            _remember(self._settings, key, settings := settings_of(keywords))
        return settings

    def entry(self, cached: CachedCall, aliasing: Aliasing) -> Entry:
        entry: Entry | None = cached.plans.get(aliasing)
        if entry is None or not entry.slots:
            call = cached.call
            if aliasing is not APART:
                call = call._replace(overlapping=aliasing[0], c_is_out=aliasing[1], shares_factors=aliasing[2])
            entry = cached.plans[aliasing] = self._entries.get(call) or Entry(call)
        return entry

    def keep_quick_key(self, key: Hashable, repeated: Repeated) -> None:
        if key is not None:
            repeated.executable.has_quick_key = True
            _remember(self.by_quick_key, key, repeated)

    def take(self, slot: int) -> Executable:
        held = self._executables[slot] = self._executables.pop(slot)
        return held[1]

    def add(self, entry: Entry, executable: Executable) -> None:
        slot = 1 << len(self._executables)
        if len(self._executables) == SLOTS:
            slot = next(iter(self._executables))
            evicted, gone = self._executables.pop(slot)
            if gone.has_quick_key:
                self.by_quick_key = {
                    key: each for key, each in self.by_quick_key.items() if each.executable is not gone
                }
            evicted.slots ^= slot
            if not evicted.slots:
                del self._entries[evicted.call]
        entry.slots |= slot
        self._entries[entry.call], self._executables[slot] = entry, (entry, executable)

    def template_for(self, call: Call) -> tuple[Resizable | None, int]:
        """This rank's latest template for calls like this one, and the number by which the ranks know it."""
        for reach in self._reaches:
            if found := self._templates.get(template_key(call, reach)):
                return found
        return None, 0

    def keep_template(self, call: Call, resizable: Resizable | None) -> None:
        """All ranks call this after each compilation in full."""
        self._compilations += 1
        if resizable:
            key = template_key(call, resizable.template.reach)
            self._reaches = sorted({*self._reaches, resizable.template.reach}, reverse=True)
            _remember(self._templates, key, (resizable, self._compilations))

    def close(self) -> None:
        self.closed = True
        self.clear()
        self.captured.clear()

    def clear(self) -> None:
        """All ranks do this together."""
        for table in (self._calls, self._entries, self._executables, self._templates, self.by_quick_key):
            table.clear()


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _KEPT:
        del table[next(iter(table))]
    table[key] = value
