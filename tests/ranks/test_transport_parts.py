"""What the NCCL transport does about idle communicators needs no GPU."""

import pytest

from distgemm.comm.groups import IDLE_GROUPS_KEPT, GroupUse

pytestmark = pytest.mark.mpi


def test_groups_are_freed_on_all_members_once_no_member_uses_them(world):
    use, everyone = GroupUse(world.context._dispatcher.team), tuple(range(world.size))
    groups = [(*everyone, label) for label in range(IDLE_GROUPS_KEPT + 2)]
    launches = [lambda frame: None for _ in groups]
    for place, members in enumerate(groups):
        use.add(launches[place], members)
    del launches[2:]
    assert use.surplus([everyone, *groups]) == []
    del launches[1 if world.is_last else 0 :]
    assert use.surplus([everyone, *groups]) == groups[1:]
