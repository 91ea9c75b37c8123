"""Which courses of the loss count as divergence, and which checkpoints count as healthy."""

import math

import numpy as np
import pytest

from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, Snapshot
from raytrain_app.engine.checkpoint.marks import PART, CheckpointMarks
from raytrain_app.engine.guard.divergence import LossWatch
from raytrain_app.utils.storage import Location


def watch_of(losses, **settings):
    """Returns a watch that has seen these losses, and has been saved and loaded after each, and the calm steps."""
    watch = LossWatch(**settings)
    watch.first_weight_norm = 1.0
    calm_steps = []
    for step, loss in enumerate(losses, start=1):
        if watch.record_loss(step, loss, samples=16, has_overflowed=False):
            calm_steps.append(step)
        state_dict = watch.state_dict()
        watch = LossWatch(**settings)
        watch.load_state_dict(state_dict)
    return watch, calm_steps


@pytest.mark.parametrize(
    "loss_of_step",
    [
        pytest.param(lambda step, noise: math.exp(noise), id="noisy"),
        pytest.param(lambda step, noise: 1e-9 * math.exp(3 * noise), id="near zero"),
        pytest.param(lambda step, noise: -5 - step / 100 + noise, id="negative"),
        pytest.param(lambda step, noise: 50.0 if 300 < step < 900 else 1.0, id="rises for a while"),
    ],
)
def test_a_loss_that_recovers_is_given_the_time(loss_of_step):
    watch = LossWatch()
    watch.first_weight_norm = 1.0
    for step, noise in enumerate(np.random.default_rng(0).normal(size=2000), start=1):
        loss = loss_of_step(step, noise)
        watch.record_loss(step, loss, samples=4, has_overflowed=False)
        assert watch.judge(loss, weight_norm=2.0, is_last=False) is None
    assert watch.trouble is None


def test_an_explosion_that_leaves_a_dead_model_is_divergence():
    watch, _ = watch_of([1.0, *[0.01] * 30, 1e8, *[0.9] * 30])
    assert "has come back only to 0.9" in watch.judge(0.9, weight_norm=1.0, is_last=True)
    assert watch.judge(0.02, weight_norm=1.0, is_last=True) is None


def test_a_moderate_loss_is_divergence_only_with_huge_weights():
    watch, calm_steps = watch_of([5.0, *[1.0] * 30, *[15.0] * 100])
    assert calm_steps[-1] == 31
    assert "weights have grown 50 times" in watch.judge(15.0, weight_norm=50.0, is_last=True)
    assert watch.judge(15.0, weight_norm=2.0, is_last=True) is None
    assert watch.describe_setback(15.0) == "has risen to 15, from 5 at the start of the run"

    watch, _ = watch_of([5.0, *[1.0] * 30, 1e3])
    assert not watch.has_run_away(weight_norm=50.0)
    assert watch.judge(1.0, weight_norm=50.0, is_last=True) is None
    assert watch.describe_setback(1.0) is None


def test_a_loss_that_has_lost_its_progress_is_a_setback():
    watch, _ = watch_of([5.0, *[1.0] * 30, *[4.0] * 30])
    assert watch.judge(4.0, weight_norm=50.0, is_last=True) is None
    assert watch.describe_setback(4.0) == "had fallen from 5 to 1, and is back at 4"


def test_an_outlier_in_the_first_batch_hides_no_explosion():
    watch, _ = watch_of([1e9, *[1.0] * 30, *[1e6] * 5])
    assert "risen to 1e+06, from 1 at" in watch.judge(1e6, weight_norm=1.0, is_last=True)


@pytest.mark.parametrize(("max_loss_rise", "has_diverged"), [(10, True), (100, False), (None, False)])
def test_a_loss_may_rise_as_far_as_the_job_allows(max_loss_rise, has_diverged):
    watch, _ = watch_of(np.linspace(1, 50, 100).tolist(), max_loss_rise=max_loss_rise)
    assert (watch.judge(50.0, weight_norm=1.0, is_last=True) is not None) == has_diverged
    assert "not finite" in watch.judge(math.inf, weight_norm=1.0, is_last=True)


def test_the_last_healthy_checkpoint_outlives_a_long_outage(tmp_path):
    manager = CheckpointManager(Location.of(tmp_path), keep=1)
    marks = CheckpointMarks()
    for step in range(1, 2006):
        marks.record_step(is_calm=step < 2000)
        marks.add(step)
        if step <= 10 or step > 2000:
            manager.write(Snapshot({}, {"state": {"step": step}, PART: marks.state_dict()}), lambda: None)
    assert manager.find_healthy_step(marks) == 10
    assert [marks.is_healthy(step) for step in (1996, 1997, 2001)] == [True, False, False]
