"""A worker dies while the hooks run, or while an early stop is carried out, and the run ends as if it had not."""

import os
from dataclasses import replace

import pytest

from tests.engine.regroup.scenarios import BATCHES, VALIDATION, state_of
from tests.support import toys
from tests.support.callbacks import NAME, recorded
from tests.support.jobs import exported, steady_metrics
from tests.support.regrouping.coordinator import run_with_kills
from tests.support.regrouping.scenario import JOIN, Kill, Scenario

pytestmark = pytest.mark.slow
# The score is 0.1 at step 2, 0 at step 3 and missing at step 4, where early stopping ends the run.
EARLY_STOPPING = Scenario(
    BATCHES,
    VALIDATION,
    sections={
        "train": {"log_every": 3, "validate_every": 1, "early_stopping": 2},
        "checkpoint": {"monitor": "val/score", "mode": "max"},
        "callbacks": [f"{NAME}:Recorder", f"{NAME}:Scorer"],
    },
    saves_alone=True,
)
STOPPED_BY_CALLBACK = replace(
    EARLY_STOPPING,
    sections={"train": {"validate_every": 4}, "callbacks": [f"{NAME}:Recorder", f"{NAME}:stop_at_5"]},
)
SCENARIOS = {"early stopping": (EARLY_STOPPING, 4), "run.stop": (STOPPED_BY_CALLBACK, 5)}


def assert_same_run(outcome, expected):
    assert not outcome.failure
    expected_tensors, expected_values = state_of(expected, 0)
    for slot in outcome.states:
        tensors, values = state_of(outcome, slot)
        assert values == expected_values
        toys.assert_identical(tensors, expected_tensors)
    for name in ("best", "final"):
        toys.assert_identical(exported(outcome.folder, name), exported(expected.folder, name))
    assert steady_metrics(outcome.folder) == steady_metrics(expected.folder)
    assert recorded(outcome.folder) == recorded(expected.folder)


def every_kill(expected, stages):
    for stage in stages:
        for index in range(len(expected.collectives[0][stage])):
            yield [Kill(stage, index, slot=0)]
            yield [Kill(stage, index, slot=0, is_after=True, laggard=1 + index % 2)]


def telling_kills(expected, last_step):
    """Rank 0, whose callback has a state of its own, dies within a hook's agreement. Then only one rank has stopped."""
    hook_of_step_1 = expected.collectives[0][0, 1].index("all_gather_object", 3)
    last_stage = expected.collectives[0][0, last_step]
    hook_of_the_end = max(index for index, name in enumerate(last_stage) if name == "all_reduce")
    yield [Kill((0, 1), hook_of_step_1, slot=0), Kill((0, last_step), hook_of_the_end, 0, is_after=True, laggard=1)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_lost_worker_changes_neither_the_state_nor_the_stop(tmp_path, name):
    scenario, last_step = SCENARIOS[name]
    expected = run_with_kills(scenario, tmp_path / "undisturbed")
    seen = recorded(expected.folder)
    assert (seen["start"], seen["step"], seen["end"]) == ([0], list(range(1, last_step + 1)), [last_step])

    kill_lists = telling_kills(expected, last_step)
    if os.environ.get("RAYTRAIN_TEST_EVERY_KILL"):
        kill_lists = every_kill(expected, [JOIN, (0, 1), (0, last_step)])
    for number, kills in enumerate(kill_lists):
        outcome = run_with_kills(scenario, tmp_path / str(number), kills)
        assert outcome.kills == kills
        assert_same_run(outcome, expected)
