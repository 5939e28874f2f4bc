import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distmeta import Action, Every
from distmeta.core.periodic import ActionRunner, Trigger


@pytest.mark.parametrize(
    ("cadence", "steps", "expected"),
    [
        (2, range(1, 10), [2, 4, 6, 8]),
        (Every(seconds=2), range(1, 10), [4, 7]),
        (Every(at=[8]), range(1, 10), [8]),
        (1, range(4), [0, 1, 2, 3]),
        (Every(seconds=2, at=[3]), range(1, 10), [3, 6, 9]),
        (None, range(4), []),
    ],
)
def test_firing_with_a_clock_that_reads_the_step(cadence, steps, expected):
    due = Trigger(cadence)
    assert [step for step in steps if due(step, now=step)] == expected


def test_seconds_count_from_the_end_of_slow_work():
    due = Trigger(Every(seconds=60))
    assert [due(0, now=0), due(1, now=61)] == [False, True]
    due.finished(1, now=200)
    assert not due(2, now=201)
    due.finished(2, now=250)
    assert due(3, now=261)


@given(st.none() | st.integers(1, 9), st.lists(st.integers(0, 40)), st.integers(0, 29))
def test_a_dispatch_never_jumps_over_a_due_step(interval, listed, step):
    due = Trigger(Every(steps=interval, at=listed))
    assert due.next_step(step, 30) == next((s for s in range(step + 1, 30) if due(s, 0)), 30)


def test_an_asynchronous_action_runs_beside_the_caller_and_reports_its_failure():
    release = threading.Event()

    def fail(step, meta):
        assert release.wait(60)
        raise KeyError(step)

    runner = ActionRunner(Action(fail, every=1, asynchronous=True))
    runner.run(7, None)
    release.set()
    with pytest.raises(KeyError, match="7"):
        runner.wait()
