"""Short, eventful runs, and the checks that one with lost workers has ended like one without."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from raytrain_app.core.crashes import Conviction, CrashFindings, RowId
from raytrain_app.engine.checkpoint.checkpoints import read_checkpoint
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.jobs import exported, lines, steady_metrics
from tests.support.regrouping.coordinator import run_with_kills
from tests.support.regrouping.scenario import Scenario


class StatefulNet(toys.Net):
    """Has state of each kind that follows the data and reaches the output, and a teacher that the probe must find."""

    def __init__(self):
        super().__init__(batch_norm=True, dropout=0.1)
        self.teacher = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.5)).eval()
        self.frozen = nn.Parameter(torch.zeros(5), requires_grad=False)
        self.register_buffer("trend", torch.zeros(5), persistent=False)
        self.calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state

    def forward(self, x, embodiment):
        with torch.no_grad():
            hint = self.teacher(x[:, 1:].clamp(-3, 3))
        output = super().forward(x, embodiment) + 0.1 * (hint + self.frozen + self.trend) + 0.01 * self.calls
        if self.training:
            self.calls += 1
            self.trend.lerp_(output.detach().mean(dim=0), 0.2)
            self.frozen.data.lerp_(self.trend, 0.5)
        return output


class StatefulTask(toys.ToyTask):
    default_model = StatefulNet


FAULTY_ROWS = {2: {4: toys.NAN_LOSS}, 5: {0: toys.NAN_INPUT}}
BATCHES = [toys.make_batch(step, 18, FAULTY_ROWS.get(step)) for step in range(1, 8)]
VALIDATION = [toys.make_batch(100, 12, {1: toys.NAN_INPUT})]
# The second of these makes its rank learn a smaller micro-batch size.
OOMS = [{"kind": "oom", "step": 3, "rank": 1}, {"kind": "oom", "step": 4, "rank": 1, "phase": "backward"}]
OTHER_FAULTS = [{"kind": "outlier", "step": 6, "rank": 1}, {"kind": "nonfinite_loss", "step": 4, "phase": "validation"}]
SCHEDULE = {"log_every": 3, "validate_every": 4, "ema_decay": 0.9, "micro_batch_size": 5}

# Any lost bit of state shows in this run: AdamW, the fp16 scale, the EMA, dropout, accumulation and the model's own.
FIXED = Scenario(
    BATCHES,
    VALIDATION,
    task_class=StatefulTask,
    sections={
        "train": SCHEDULE | {"precision": "fp16", "loss_scale": 2.0**18},
        "optim": {"name": "adamw", "lr": 0.01},
        "guard": {"faults": OOMS + OTHER_FAULTS},
        "checkpoint": {"every": 5},
    },
    crashes=CrashFindings(convicted={RowId(0, 7002): Conviction("forward", "SIGSEGV")}),
)
# This run does not depend on the number of workers, so stock torch can be its reference.
ELASTIC = Scenario(
    BATCHES,
    VALIDATION,
    sections={"train": SCHEDULE, "guard": {"faults": OOMS}, "checkpoint": {"every": 5}},
    steps_alone=1,
)
# This run blows up before it has a healthy checkpoint, so it goes back to its initial weights.
RESTARTING = Scenario(
    BATCHES,
    VALIDATION,
    sections={
        "train": SCHEDULE,
        "optim": {"name": "adamw", "lr": 0.01},
        "guard": {"faults": [*OOMS, {"kind": "diverged", "step": 4}], "max_rollbacks": 1},
        "checkpoint": {"every": 5},
    },
    saves_alone=True,
)
# This one blows up in its last step, and goes back to the checkpoint of step 3.
ROLLING_BACK = replace(
    RESTARTING,
    sections=RESTARTING.sections
    | {"guard": {"faults": [{"kind": "diverged", "step": 7}], "max_rollbacks": 1}, "checkpoint": {"every": 3}},
)
SCENARIOS = {
    "fixed-3": FIXED,
    # An outlier would overflow in fp16, and so be caught by other means.
    "fixed-2": replace(FIXED, workers=2, saves_alone=True, sections=FIXED.sections | {"train": SCHEDULE}),
    "elastic-3": ELASTIC,
    "elastic-2": replace(ELASTIC, workers=2),
    "restarting": RESTARTING,
    "rolling-back": ROLLING_BACK,
}


def state_of(outcome, slot):
    """Returns a worker's state as tensors and as other values, without what depends on the clock."""
    tensors = {}
    values = {}
    for part, state in outcome.states[slot].items():
        for key, value in state.items() if isinstance(state, dict) else [("", state)]:
            if torch.is_tensor(value):
                tensors[f"{part}/{key}"] = value
            else:
                values[f"{part}/{key}"] = value
    counts = values["meter/counts"]
    values["meter/counts"] = {key: count for key, count in counts.items() if not key.startswith("seconds/")}
    return tensors, values


def published_steps(outcome):
    manifests = sorted((outcome.folder / "checkpoints").glob("*/state.json"))
    return [read_checkpoint(Location.of(file.parent)).values["state"]["step"] for file in manifests]


def assert_nothing_undone(outcome):
    assert not outcome.failure
    for generation, steps in outcome.steps_taken.items():
        assert min(steps) > outcome.steps_held[generation - 1]
    assert json.loads((outcome.folder / "final/meta.json").read_text())["step"] == len(BATCHES)
    assert published_steps(outcome)[-1] == len(BATCHES)


def assert_identical_runs(outcome, expected):
    assert_nothing_undone(outcome)
    expected_tensors, expected_values = state_of(expected, 0)
    for slot in outcome.states:
        tensors, values = state_of(outcome, slot)
        assert values == expected_values
        toys.assert_identical(tensors, expected_tensors)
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
    """Runs the scenario with these kills, compares it with the undisturbed run, and returns its outcome."""
    outcome = run_with_kills(scenario, folder, kills)
    compare = assert_runs_agree if scenario.steps_alone else assert_identical_runs
    try:
        compare(outcome, expected)
    except AssertionError as error:
        error.add_note(f"The kills were {outcome.kills}.")
        raise
    return outcome
