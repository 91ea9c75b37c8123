"""The schedules, against those of torch and transformers."""

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR

from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.engine.schedules import learning_rate

STEPS = 50


def ours(steps=STEPS, warmup_steps=0, **keys):
    settings = ResolvedOptim(lr=0.1, warmup_steps=warmup_steps, **keys)
    return [learning_rate(settings, update, steps) for update in range(steps)]


def theirs(make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def test_a_decay_to_min_lr_is_that_of_torch():
    cosine = theirs(lambda optimizer: CosineAnnealingLR(optimizer, STEPS, eta_min=0.02))
    linear = theirs(lambda optimizer: LinearLR(optimizer, start_factor=1, end_factor=0.2, total_iters=STEPS))

    assert ours(schedule="cosine", min_lr=0.02) == pytest.approx(cosine)
    assert ours(schedule="linear", min_lr=0.02) == pytest.approx(linear)


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "decay_steps"), [({}, 10), ({"decay_steps": 7}, 7), ({"decay_steps": 99}, 45)])
def test_after_the_warm_up_linear_and_wsd_are_those_of_transformers(keys, decay_steps):
    from transformers.optimization import get_linear_schedule_with_warmup, get_wsd_schedule

    linear = theirs(lambda optimizer: get_linear_schedule_with_warmup(optimizer, 5, STEPS))
    wsd = theirs(
        lambda optimizer: get_wsd_schedule(optimizer, 5, decay_steps, STEPS, decay_type="linear", min_lr_ratio=0.2)
    )

    warm_up = [0.02, 0.04, 0.06, 0.08, 0.1]
    assert ours(warmup_steps=5, schedule="linear") == pytest.approx(warm_up + linear[5:])
    assert ours(warmup_steps=5, schedule="wsd", min_lr=0.02, **keys) == pytest.approx(warm_up + wsd[5:])


def test_until_its_decay_a_wsd_run_is_the_start_of_any_longer_one():
    short = ours(warmup_steps=5, schedule="wsd")
    long = ours(steps=200, warmup_steps=5, schedule="wsd")

    assert short[:41] == long[:41]
    assert short[41] < long[41]
