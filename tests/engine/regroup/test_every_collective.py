"""Workers are killed at the collectives of short, eventful runs, which must end as if they had not been.

The suite runs a seeded sample. Set RAYTRAIN_TEST_EVERY_KILL=1 to try each way to die at each collective.
"""

import os
import random

import pytest

from tests.engine.regroup.scenarios import SCENARIOS, check
from tests.support.jobs import lines
from tests.support.regrouping.scenario import JOIN, Kill

EVERY_KILL = bool(os.environ.get("RAYTRAIN_TEST_EVERY_KILL"))

pytestmark = [pytest.mark.slow, pytest.mark.timeout(21600 if EVERY_KILL else 300)]


def kills_at(stage, index, workers):
    """Returns every way to die at one collective."""
    kills = []
    for slot in range(workers):
        kills += [Kill(stage, index, slot), Kill(stage, index, slot, is_after=True)]
        if workers > 2:
            kills += [
                Kill(stage, index, slot, is_after=True, laggard=other) for other in range(workers) if other != slot
            ]
    return kills


def chosen(kills, seed, size):
    return kills if EVERY_KILL else sorted(random.Random(seed).sample(kills, size), key=kills.index)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("fixed-2", {"nonfinite_input", "nonfinite_loss", "oom", "outlier", "crash"}),
        ("restarting", {"diverged", "oom"}),
        ("rolling-back", {"diverged"}),
    ],
)
def test_the_runs_meet_their_faults(name, kinds, undisturbed):
    assert kinds <= {incident["kind"] for incident in lines(undisturbed(name).folder / "incidents.jsonl")}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_kill_at_any_collective_of_a_step_changes_nothing(name, undisturbed, tmp_path_factory):
    scenario = SCENARIOS[name]
    expected = undisturbed(name)
    stages = {stage: names for stage, names in expected.collectives[0].items() if stage != JOIN}
    kills = [
        kill
        for stage, names in stages.items()
        for index in range(len(names))
        for kill in kills_at(stage, index, scenario.workers)
    ]
    kills = chosen(kills, seed=name, size=6)
    deaths = 0
    while kills:
        outcome = check(scenario, kills, tmp_path_factory.mktemp(name) / "run", expected)
        deaths += len(outcome.kills)
        # Rank 0 alone sends the initial weights of a rollback, so the others have no collective of that number.
        done = outcome.kills or kills[:1]
        kills = [kill for kill in kills if kill not in done] if EVERY_KILL else []
    assert deaths


@pytest.mark.parametrize("first_slot", [0, 2])
def test_a_second_kill_at_any_collective_of_the_recovery_changes_nothing(first_slot, undisturbed, tmp_path):
    first_kill = Kill((0, 5), 0, first_slot)
    expected = undisturbed("fixed-3")
    recovery = check(SCENARIOS["fixed-3"], [first_kill], tmp_path / "one", expected)
    second_kills = [
        Kill(JOIN, index, slot, is_after)
        for slot, collectives in sorted(recovery.collectives.items())
        for index in range(len(collectives[JOIN]) - 1)
        for is_after in (False, True)
    ]
    kills = [kill for second_kill in chosen(second_kills, first_slot, size=3) for kill in (first_kill, second_kill)]

    assert check(SCENARIOS["fixed-3"], kills, tmp_path / "two", expected).kills == kills


@pytest.mark.parametrize(("slot", "laggard"), [(0, 1), (1, 2)])
def test_a_kill_at_any_collective_of_the_start_changes_nothing(slot, laggard, undisturbed, tmp_path):
    expected = undisturbed("fixed-3")
    kills = [Kill(JOIN, index, slot, True, laggard) for index in range(len(expected.collectives[slot][JOIN]))]
    for kill in chosen(kills, slot, size=1):
        assert check(SCENARIOS["fixed-3"], [kill], tmp_path / str(kill.index), expected).kills == [kill]
