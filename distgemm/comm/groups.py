"""Which groups of ranks still need their communicator."""

import weakref
from collections.abc import Collection

from distgemm.backends.protocols import Launch
from distgemm.comm.team import Team

Members = tuple[int, ...]
IDLE_GROUPS_KEPT = 8  # an NCCL communicator takes about a second to make, and device memory to keep


class GroupUse:
    """A group is in use while a launch that was bound to it lives, which is as long as its plan."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._launches: weakref.WeakKeyDictionary[Launch, Members] = weakref.WeakKeyDictionary()

    def add(self, launch: Launch, members: Members) -> None:
        self._launches[launch] = members

    def surplus(self, held: Collection[Members]) -> list[Members]:
        """Collective: those of this rank's groups to free now. All members of a group get the same answer."""
        used = {*self._launches.values(), tuple(range(self._team.size))}
        if not any(self._team.allgather_checked(lambda: len(set(held) - used) > IDLE_GROUPS_KEPT)):
            return []
        # Ranks drop a plan at different times. Hashes keep the message short, and a collision only spares a group.
        used_anywhere = set[int]().union(*self._team.allgather_checked(lambda: {hash(members) for members in used}))
        return sorted(members for members in held if hash(members) not in used_anywhere)
