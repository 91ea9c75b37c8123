"""Workers are killed at the collectives of a short, eventful run, which must end as if they had not been.

The suite runs a seeded sample. Set RAYTRAIN_TEST_EVERY_KILL=1 to kill at every collective, which takes minutes.
"""

import json
import os
import random
from dataclasses import replace

import pytest
import torch

from raytrain_app.engine.checkpoint.checkpoints import read_checkpoint
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.jobs import exported, lines, steady_metrics
from tests.support.regrouping import Kill, Scenario, run_with_kills
from tests.support.toys import make_batch

pytestmark = pytest.mark.slow

EVERY_KILL = bool(os.environ.get("RAYTRAIN_TEST_EVERY_KILL"))
FAULTY_ROWS = {2: {4: toys.NAN_LOSS}, 5: {0: toys.NAN_INPUT}}
BATCHES = [make_batch(step, 18, FAULTY_ROWS.get(step)) for step in range(1, 8)]
VALIDATION = [make_batch(100, 12, {1: toys.NAN_INPUT})]
# The second of these makes its rank learn a smaller micro-batch size.
OOM_FAULTS = [{"kind": "oom", "step": 3, "rank": 1}, {"kind": "oom", "step": 4, "rank": 1, "phase": "backward"}]
SCHEDULE = {"log_every": 3, "validate_every": 4, "ema_decay": 0.9}

# Any lost bit of state shows in this run: AdamW, the fp16 scale, the EMA, BatchNorm, dropout and accumulation.
FIXED = Scenario(
    BATCHES,
    VALIDATION,
    model_args={"batch_norm": True, "dropout": 0.1},
    sections={
        "train": SCHEDULE | {"precision": "fp16", "loss_scale": 2.0**18, "micro_batch_size": 5},
        "optim": {"name": "adamw", "lr": 0.01},
        "guard": {"faults": OOM_FAULTS},
        "checkpoint": {"every": 5},
    },
)
# This run does not depend on the number of workers, so stock torch can be its reference.
ELASTIC = Scenario(
    BATCHES,
    VALIDATION,
    sections={"train": SCHEDULE | {"micro_batch_size": 5}, "guard": {"faults": OOM_FAULTS}, "checkpoint": {"every": 5}},
    steps_alone=1,
)
SCENARIOS = {
    "fixed-3": FIXED,
    "fixed-2": replace(FIXED, workers=2),
    "elastic-3": ELASTIC,
    "elastic-2": replace(ELASTIC, workers=2),
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    outcomes = {}

    def outcome_of(name):
        if name not in outcomes:
            outcomes[name] = run_with_kills(SCENARIOS[name], tmp_path_factory.mktemp(name) / "run")
        return outcomes[name]

    return outcome_of


def kills_at(stage, index, workers):
    """Returns every way to die at one collective."""
    kills = []
    for slot in range(workers):
        kills.append(Kill(stage, index, slot))
        kills.append(Kill(stage, index, slot, is_after=True))
        if workers > 2:
            kills.append(Kill(stage, index, slot, is_after=True, laggard=(slot + 1 + index % 2) % workers))
    return kills


def plans(scenario, collectives):
    """Returns lists of kills, one list for a run. Together they have each kill of each step, in a seeded order."""
    shuffle = random.Random(scenario.workers + scenario.steps_alone).shuffle
    kills_by_step = {}
    for step in range(1, len(scenario.batches) + 1):
        indices = range(len(collectives["step", step]))
        kills_by_step[step] = [kill for index in indices for kill in kills_at(("step", step), index, scenario.workers)]
        shuffle(kills_by_step[step])
    result = []
    while any(kills_by_step.values()):
        # An elastic run needs a step without a kill, to get back to its full size.
        stride = 1 + scenario.steps_alone
        steps = list(kills_by_step)[len(result) % stride :: stride]
        result.append([kills_by_step[step].pop() for step in steps if kills_by_step[step]])
    return [plan for plan in result if plan]


def state_of(outcome, slot):
    """Returns a worker's state as tensors and as other values, without what depends on the clock."""
    tensors = {}
    values = {}
    for part, state in outcome.states[slot].items():
        for key, value in state.items() if isinstance(state, dict) else [("", state)]:
            (tensors if torch.is_tensor(value) else values)[f"{part}/{key}"] = value
    counts = values["meter/counts"]
    values["meter/counts"] = {key: count for key, count in counts.items() if not key.startswith("seconds/")}
    return tensors, values


def assert_nothing_undone(outcome):
    for generation, steps in outcome.steps_taken.items():
        assert min(steps) == outcome.steps_held[generation - 1] + 1
    assert json.loads((outcome.folder / "final/meta.json").read_text())["step"] == len(BATCHES)
    published = [file.parent for file in (outcome.folder / "checkpoints").glob("*/state.json")]
    assert read_checkpoint(Location.of(max(published))).values["state"]["step"] == len(BATCHES)


def assert_identical_runs(outcome, expected):
    assert_nothing_undone(outcome)
    expected_tensors, expected_values = state_of(expected, 0)
    for slot in outcome.states:
        tensors, values = state_of(outcome, slot)
        toys.assert_identical(tensors, expected_tensors)
        assert values == expected_values
    for name in ("best", "final"):
        toys.assert_identical(exported(outcome.folder, name), exported(expected.folder, name))
    assert steady_metrics(outcome.folder) == steady_metrics(expected.folder)
    assert lines(outcome.folder / "incidents.jsonl") == lines(expected.folder / "incidents.jsonl")


def assert_runs_agree(outcome, expected):
    """The shards differ, and so do the rounding and the retries after running out of memory."""

    def rows(folder):
        def depends_on_shards(key):
            return "retried" in key or "workers" in key

        return [{key: row[key] for key in row if not depends_on_shards(key)} for row in steady_metrics(folder)]

    def drops(folder):
        incidents = [incident for incident in lines(folder / "incidents.jsonl") if incident["action"] != "retried"]
        return [incident | {"rank": None} for incident in incidents]

    assert_nothing_undone(outcome)
    plain_weights = toys.plain_loop(map(toys.clean, BATCHES))
    final = exported(outcome.folder)
    toys.assert_close({name: final[f"model/{name}"] for name in plain_weights}, plain_weights)
    for name in ("best", "final"):
        toys.assert_close(exported(outcome.folder, name), exported(expected.folder, name))
    for row, expected_row in zip(rows(outcome.folder), rows(expected.folder), strict=True):
        assert row == pytest.approx(expected_row, rel=1e-5)
    assert drops(outcome.folder) == drops(expected.folder)


def check(scenario, kills, folder, expected):
    outcome = run_with_kills(scenario, folder, kills)
    compare = assert_runs_agree if scenario.steps_alone else assert_identical_runs
    try:
        compare(outcome, expected)
    except AssertionError as error:
        error.add_note(f"The kills were {outcome.kills}.")
        raise
    return outcome


@pytest.mark.timeout(3600 if EVERY_KILL else 300)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_kill_at_any_collective_of_a_step_changes_nothing(name, undisturbed, tmp_path):
    scenario = SCENARIOS[name]
    expected = undisturbed(name)
    all_plans = plans(scenario, expected.collectives[0])
    for number, kills in enumerate(all_plans if EVERY_KILL else all_plans[:1]):
        outcome = check(scenario, kills, tmp_path / str(number), expected)
        assert outcome.kills
        assert min(outcome.world_sizes) == scenario.workers - scenario.steps_alone or len(outcome.world_sizes) == 1
