import math

import pytest

from hookparallel.memory.profile import CallHistory, CallProfile, Need
from hookparallel.model.call_size import CallSize


@pytest.mark.parametrize(
    ("calls", "upcoming"),
    [
        ("T", "T"),
        ("TDD", "D"),
        ("TDDDDVT", "DDVT"),
        ("TDDDDVTDDD", "DVTDD"),
        ("TDDDDVTDDDD", "VTDD"),
        ("TDDDDVTDDDDDD", "D"),  # more steps than last time
        ("TCUCUVTCU", "CUVTCU"),
    ],
)
def test_the_next_calls_are_those_that_followed_last_time(calls, upcoming):
    history = CallHistory()
    for call in calls:
        history.add(call)
    assert "".join(history.upcoming()) == upcoming


def size(*shape):
    return CallSize((shape,), 0, 1, 1, 0, False, False)


def measured(profile, shape, nbytes):
    profile.remember(size(*shape), Need({"card": nbytes}, {}, True))


def test_a_call_gets_the_room_of_one_that_was_measured_and_is_no_smaller():
    def room(*shape):
        return profile.need(size(*shape), can_retry=True).on("card")

    profile = CallProfile(0, "")
    assert room(2, 10) == math.inf
    measured(profile, (2, 10), 100), measured(profile, (2, 40), 900)
    assert 100 == room(1, 5) == room(2, 10) < room(2, 11) < 900 == room(2, 40)
    assert room(2, 80) == room(1, 80) == 4 * room(2, 40) and room(2, 10, 1) == math.inf


def test_a_need_is_sure_after_two_calls_and_until_the_model_changes_or_a_call_fails():
    profile, sureness = CallProfile(0, ""), []
    for _ in range(2):
        measured(profile, (2, 10), 100)
        sureness.append(profile.need(size(2, 10), can_retry=True).is_sure)
    assert sureness == [False, True]
    profile.invalidate()
    assert profile.need(size(2, 10), can_retry=True) == Need({"card": 100}, {}, False)
    assert profile.need(size(2, 10), can_retry=False).on("card") == math.inf
    measured(profile, (2, 10), 40)
    assert profile.need(size(2, 10), can_retry=False) == Need({"card": 40}, {}, True)
    profile.forget()
    assert profile.need(size(2, 10), can_retry=True).on("card") == math.inf
