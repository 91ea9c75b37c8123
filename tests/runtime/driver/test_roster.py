"""The driver's decisions about who trains, and about when failures add up. They need neither Ray nor a clock."""

import pytest

from raytrain_app.core.crashes import CrashFindings
from raytrain_app.engine.parallel.group import RankError
from raytrain_app.runtime.control import WorkerStatus
from raytrain_app.runtime.driver.failures import FailureCount
from raytrain_app.runtime.driver.roster import Roster

NEWCOMER = WorkerStatus(phase="waiting", has_trainer=True)


def holding(phase, step, generation=1, **fields):
    return WorkerStatus(phase=phase, generation=generation, has_trainer=True, position=(step, 0), **fields)


def survivor(step, generation=1):
    return holding("waiting", step, generation, error="connection closed")


def advance(roster):
    """Forms the next generation if it is due, as the coordinator does, and returns the current members."""
    if roster.can_form_generation():
        roster.form_generation(CrashFindings())
    return "".join(roster.generation.members) if roster.generation else ""


def training_roster(min_workers, is_sharded=False):
    """Returns a roster whose workers a, b and c are training at step 10."""
    roster = Roster(min_workers=min_workers, store=("host", 1), is_sharded=is_sharded)
    for slot, worker_id in enumerate("abc"):
        roster.add(worker_id, slot)
    for worker_id in "abc":
        assert advance(roster) == "", "The first generation waits for every worker."
        roster.update(worker_id, WorkerStatus(phase="waiting"))
    assert advance(roster) == "abc"
    for worker_id in "abc":
        roster.update(worker_id, holding("training", 10))
    assert roster.is_training
    return roster


def test_an_elastic_run_goes_on_once_every_survivor_has_left_and_takes_a_replacement_later():
    roster = training_roster(min_workers=1)
    roster.remove("a")
    assert roster.orders().is_broken
    roster.update("b", survivor(10))
    assert advance(roster) == "abc", "c may be a step ahead of b."
    roster.update("c", survivor(11))
    assert advance(roster) == "bc"

    roster.add("d", slot=0)
    for worker_id in "bc":
        roster.update(worker_id, holding("training", 50, generation=2))
    roster.update("d", WorkerStatus(phase="waiting"))
    assert not roster.orders().regroup, "Nobody waits while a replacement builds its model."
    roster.update("d", NEWCOMER)
    assert roster.orders().regroup
    for worker_id in "bc":
        roster.update(worker_id, holding("waiting", 51, generation=2))
    assert advance(roster) == "dbc"
    assert roster.group_failure() is None


@pytest.mark.parametrize("min_workers", [1, 3])
@pytest.mark.parametrize("stop", [False, True])
def test_the_survivors_of_a_sharded_run_neither_save_nor_regroup(min_workers, stop):
    roster = training_roster(min_workers, is_sharded=True)
    roster.stop = stop
    roster.remove("b")
    roster.update("a", survivor(10))
    assert not roster.must_restart, "c may have died too, and its row must be known."
    roster.update("c", survivor(11))
    assert roster.must_restart
    assert not roster.can_form_generation()
    assert roster.orders().saver == ""
    assert roster.step == 11


def test_a_sharded_run_saves_and_stops_for_a_newcomer():
    roster = training_roster(min_workers=1, is_sharded=True)
    roster.add("d", slot=3)
    assert not roster.orders().stop
    roster.update("d", WorkerStatus(phase="waiting"))
    assert roster.orders().stop
    assert not roster.orders().regroup
    for worker_id in "abc":
        roster.update(worker_id, holding("finished", 11, result=False))
    assert roster.result is False
    assert not roster.has_lost_shards


def test_a_run_of_fixed_size_has_its_furthest_survivor_save_while_it_waits():
    roster = training_roster(min_workers=3)
    roster.remove("b")
    roster.update("a", survivor(10))
    assert roster.orders().saver == ""
    roster.update("c", survivor(11))
    assert advance(roster) == "abc"
    assert roster.is_short_of_workers
    assert roster.orders().saver == "c"

    roster.remove("c")
    assert roster.orders().saver == "a"
    for slot, worker_id in [(2, "e"), (1, "d")]:
        roster.add(worker_id, slot)
        roster.update(worker_id, NEWCOMER)
    assert advance(roster) == "ade"


def test_a_death_while_a_generation_forms_breaks_that_one_too():
    roster = training_roster(min_workers=1)
    roster.remove("a")
    for worker_id in "bc":
        roster.update(worker_id, survivor(10))
    assert advance(roster) == "bc"
    roster.remove("b")
    assert roster.orders().is_broken
    assert advance(roster) == "bc", "c may still be trying to meet b."
    roster.update("c", survivor(10, generation=2))
    assert advance(roster) == "c"


def test_ranks_that_all_wait_for_each_other_are_a_failure_of_the_group():
    roster = training_roster(min_workers=3)
    for worker_id in "abc":
        assert not roster.orders().is_broken
        roster.update(worker_id, holding("training", 10, is_stalled=True))
    assert roster.orders().is_broken
    for worker_id in "abc":
        roster.update(worker_id, survivor(10))
    assert roster.group_failure() == "connection closed"
    assert advance(roster) == "abc"
    assert roster.generation.number == 2


@pytest.mark.parametrize("result", [True, False, RankError("out of memory")])
def test_the_result_waits_until_no_member_is_at_work(result):
    roster = training_roster(min_workers=1)
    roster.update("a", holding("finished", 20, result=result))
    roster.update("b", survivor(20))
    assert roster.result is None
    roster.remove("c")
    assert roster.result is result
    assert not roster.can_form_generation()


def test_a_stop_during_a_recovery_has_a_survivor_save():
    roster = training_roster(min_workers=1)
    roster.remove("a")
    roster.stop = True
    roster.update("b", survivor(11))
    roster.update("c", survivor(10))
    assert not roster.can_form_generation()
    assert roster.orders().saver == "b"


def count_after(*events):
    """Each event is a failure's key, or the seconds on the clock together with the step that the run has begun."""
    now = 0.0
    failures = FailureCount(clock=lambda: now)
    for event in events:
        if isinstance(event, str):
            failures.record_failure(event)
        else:
            now, step = event
            failures.record_step(step)
    return failures.count


@pytest.mark.parametrize(
    ("events", "count"),
    [
        pytest.param([(0, 5), "a", (9, 20), "b", (18, 119), "c"], 3, id="close together"),
        pytest.param([(0, 5), "a", "a"], 1, id="two workers of one node"),
        pytest.param([(0, 5), "a", "b", (9, 105), "c"], 1, id="100 steps apart"),
        pytest.param([(0, 5), "a", "b", (600, 7), "c"], 1, id="ten minutes of slow steps apart"),
        pytest.param([(0, 5), "a", (600, 6), "b", (1200, 6), "c"], 3, id="slow starts at one step"),
        pytest.param([(0, 500), "a", (700, 100), (1400, 500), "b"], 2, id="steps that were taken before"),
        pytest.param(["a", "b", (9, 5000), "c"], 3, id="a resumed run"),
    ],
)
def test_failures_add_up_only_while_the_run_gets_no_further(events, count):
    assert count_after(*events) == count
