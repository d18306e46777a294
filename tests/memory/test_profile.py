import math

import pytest
from hookparallel.memory.forecast import CallHistory, CallProfile, Sample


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


def test_a_call_gets_the_room_of_one_that_was_measured_and_is_no_smaller():
    def room(*shape):
        return profile.expect((shape,))[0]

    profile = CallProfile([])
    assert room(2, 10) == math.inf
    profile.samples = {((2, 10),): Sample(100), ((2, 40),): Sample(900)}
    assert 100 < room(1, 5) == room(2, 10) < room(2, 11) < 900 < room(2, 40)
    assert room(2, 80) == room(1, 80) == 4 * room(2, 40) and room(2, 10, 1) == math.inf
