"""Spikes in the gradient's norm."""

import numpy as np

from tests.engine.steps import run_steps
from tests.support import toys


def calm_batches():
    return [toys.make_batch(step, 16) for step in range(12)]


def spiky_batch(rows):
    batch = toys.make_batch(12, 16, density=1)
    batch.inputs["y"][rows] = 1e4
    return batch


def test_the_spike_guard_is_off_by_default():
    (steps,) = run_steps([*calm_batches(), spiky_batch(rows=3)], world_size=1).steps_by_rank
    assert steps[-1] == ("applied", [])


def test_the_spike_guard_drops_the_sample_behind_a_spike():
    batch = spiky_batch(rows=3)
    run = run_steps([*calm_batches(), batch], guard={"spike_factor": 10})
    other_rows = np.delete(np.arange(16), 3)
    toys.assert_close(run.weights, toys.plain_loop([*calm_batches(), batch.take(other_rows)]))
    assert run.steps_by_rank[1][-1] == ("applied", [("spike", "dropped", [12003])])


def test_a_lasting_rise_in_the_norm_becomes_the_new_normal():
    batches = calm_batches() + [spiky_batch(rows=slice(None))] * 8
    (steps,) = run_steps(batches, world_size=1, guard={"spike_factor": 10, "window": 10}).steps_by_rank
    actions = [step.action for step in steps]
    assert actions[12] == "skipped"
    assert "applied" in actions[13:]
