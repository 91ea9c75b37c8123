"""Workers are killed at the collectives of short, eventful runs, which must end as if they had not been.

The suite runs a seeded sample. Set RAYTRAIN_TEST_EVERY_KILL=1 to try each way to die at each collective.
"""

import os
import random

import pytest

from tests.engine.regroup.scenarios import SCENARIOS, check
from tests.support.regrouping.scenario import JOIN, Kill

EVERY_KILL = bool(os.environ.get("RAYTRAIN_TEST_EVERY_KILL"))
SAMPLE_SIZE = 8

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200 if EVERY_KILL else 300)]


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


def chosen(kills, seed):
    return kills if EVERY_KILL else sorted(random.Random(seed).sample(kills, SAMPLE_SIZE), key=kills.index)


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
    kills = chosen(kills, seed=name)
    deaths = 0
    while kills:
        outcome = check(scenario, kills, tmp_path_factory.mktemp(name) / "run", expected)
        deaths += len(outcome.kills)
        # Rank 0 alone sends the initial weights of a rollback, so the others have no collective of that number.
        done = outcome.kills or kills[:1]
        kills = [kill for kill in kills if kill not in done] if EVERY_KILL else []
    assert deaths
