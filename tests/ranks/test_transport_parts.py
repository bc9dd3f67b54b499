"""What the NCCL transport does about waiting and about idle communicators needs no GPU."""

import threading

import pytest

from distgemm.backends.transport.groups import IDLE_GROUPS_KEPT, GroupUse
from distgemm.backends.transport.watchdog import watched

pytestmark = pytest.mark.mpi


def test_a_watched_call_gives_its_result_or_its_error_or_is_left_behind():
    def impatient(waited):
        if waited > 0.05:
            raise TimeoutError

    assert watched(lambda: 7, lambda waited: None) == 7
    with pytest.raises(ZeroDivisionError):
        watched(lambda: 1 / 0, lambda waited: None)
    never = threading.Event()
    with pytest.raises(TimeoutError):
        watched(never.wait, impatient)
    never.set()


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
