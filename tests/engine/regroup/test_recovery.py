"""Deaths at the moments when the survivors differ most, or when the victim holds something that they do not."""

import json
import signal
from dataclasses import replace

import pytest

from tests.engine.regroup.scenarios import (
    BATCHES,
    ELASTIC,
    FIXED,
    SCENARIOS,
    assert_nothing_undone,
    check,
    published_steps,
)
from tests.support import toys
from tests.support.jobs import exported
from tests.support.regrouping.coordinator import run_with_kills
from tests.support.regrouping.scenario import JOIN, Kill


def last_index(outcome, stage, name=None):
    """Returns the index of a stage's last collective, or of the last one with this name."""
    return max(index for index, each in enumerate(outcome.collectives[0][stage]) if name in (None, each))


def test_with_a_fixed_count_the_result_is_bit_identical(undisturbed, tmp_path):
    expected = undisturbed("fixed-3")
    kills = [
        # The probe has not found the teacher yet.
        Kill(JOIN, last_index(expected, JOIN) - 4, slot=0),
        # Slot 1 is left a step behind, and slot 2 is then lost while it hands its state over.
        Kill((0, 2), last_index(expected, (0, 2), "broadcast"), slot=0, is_after=True, laggard=1),
        Kill(JOIN, "send", slot=2, is_after=True),
        # This validation has an injected fault, which its second run must meet too.
        Kill((0, 4), last_index(expected, (0, 4)) - 4, slot=1),
    ]

    assert check(FIXED, kills, tmp_path / "run", expected).kills == kills


def test_an_elastic_run_goes_on_without_a_worker_that_has_fallen_silent(undisturbed, tmp_path):
    kill = Kill((0, 2), 1, slot=0, signal=signal.SIGSTOP)

    outcome = check(ELASTIC, [kill], tmp_path / "run", undisturbed("elastic-3"))

    assert outcome.world_sizes == [3, 2, 3]


@pytest.mark.slow
def test_a_newcomer_judges_a_divergence_alike_and_goes_back_with_the_others(undisturbed, tmp_path):
    expected = undisturbed("restarting")
    kills = [
        Kill((0, 5), 0, slot=1),
        # Slot 2 has rolled back, and slot 1 has not.
        Kill((0, 7), last_index(expected, (0, 7)) - 2, slot=0, is_after=True, laggard=1),
    ]

    assert check(SCENARIOS["restarting"], kills, tmp_path / "run", expected).kills == kills


def test_what_rank_zero_could_not_store_outlives_it(tmp_path):
    # The loss only rises on this data, so the best model is that of the first validation, during the outage.
    validation = [replace(batch, inputs=batch.inputs | {"y": -batch.inputs["y"]}) for batch in BATCHES[2:4]]
    sections = {"train": {"validate_every": 2}, "checkpoint": {"every": 2}}
    scenario = replace(ELASTIC, batches=BATCHES[2:4] * 3 + BATCHES[2:3], validation=validation, sections=sections)
    scenario = replace(scenario, workers=2, steps_alone=0)
    outage = {"guard": {"faults": [{"kind": "storage", "step": 2, "seconds": 3}]}}
    # Both first workers are lost, so the copy of the export has to pass through a newcomer.
    kills = [Kill((0, 3), 0, slot=0), Kill((0, 3), 0, slot=1)]

    outcome = run_with_kills(replace(scenario, sections=sections | outage), tmp_path / "run", kills)

    assert outcome.kills == kills
    assert_nothing_undone(outcome)
    assert json.loads((outcome.folder / "best/meta.json").read_text())["step"] == 2
    best = exported(outcome.folder, "best")
    plain_weights = toys.plain_loop(scenario.batches[:2])
    toys.assert_close({name: best[f"model/{name}"] for name in plain_weights}, plain_weights)


def test_a_checkpoint_that_may_have_died_with_rank_zero_is_replaced_at_once(tmp_path):
    scenario = replace(ELASTIC, workers=2, sections={"checkpoint": {"every": 4, "keep": 9}})

    outcome = run_with_kills(scenario, tmp_path / "run", [Kill((0, 6), 0, slot=0)])

    assert 5 in published_steps(outcome)


def test_a_regular_checkpoint_replaces_the_one_that_a_survivor_saved_with_work_still_due(tmp_path):
    scenario = replace(ELASTIC, workers=2, steps_alone=0, saves_alone=True, sections={"checkpoint": {"every": 4}})
    # This healthy step gathers objects only once it has been applied.
    kill = Kill((0, 4), "all_gather_object", slot=0)

    outcome = run_with_kills(scenario, tmp_path / "run", [kill])

    assert outcome.kills == [kill]
    assert published_steps(outcome) == [4, 7]


@pytest.mark.gpu
@pytest.mark.parametrize("collective", ["finalize_backward", "broadcast"])
@pytest.mark.parametrize("slot", [0, 1])
def test_a_survivor_aborts_nccl_and_keeps_its_state(collective, slot, tmp_path):
    scenario = replace(ELASTIC, workers=2, steps_alone=0, model_args={"batch_norm": True}, backend="nccl")
    expected = run_with_kills(scenario, tmp_path / "undisturbed")
    kill = Kill((0, 3), last_index(expected, (0, 3), collective), slot)

    outcome = run_with_kills(scenario, tmp_path / "run", [kill])

    assert outcome.kills == [kill]
    assert_nothing_undone(outcome)
    # Some CUDA kernels add in no fixed order.
    toys.assert_close(exported(outcome.folder), exported(expected.folder))
