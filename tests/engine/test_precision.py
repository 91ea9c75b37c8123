"""The guard in bf16 and fp16, and the fp16 loss scale."""

import pytest
import torch

from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.toys import deal, make_batch, make_trainer, weights_of


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3)])
def test_faults_are_found_in_every_precision(precision, tolerance):
    batches = [make_batch(step, 16, {1: code}) for step, code in enumerate(toys.KINDS)]

    def train(rank):
        trainer = make_trainer(train={"precision": precision, "loss_scale": 1024})
        results = [trainer.step(deal(batch, rank, 2)) for batch in batches]
        return (
            {name: toys.weights_of(trainer, name) for name in ("model", "ema")},
            [result.discarded_samples for result in results],
            trainer.state.loss_scale.value,
        )

    for weights, discarded, scale in on_ranks(2, train):
        toys.assert_close(weights["model"], toys.plain_loop(map(toys.clean, batches)), tolerance)
        tensors = [*weights["model"].values(), *weights["ema"].values()]
        assert {tensor.dtype for tensor in tensors} == {torch.float32}
        assert discarded == [1] * 5
        assert scale == (1024 if precision == "fp16" else 1)  # Bad data does not lower it.


@pytest.mark.parametrize("policy", ["drop_samples", "drop_rank", "skip_step"])
def test_an_fp16_overflow_lowers_the_scale_and_blames_no_sample(policy):
    batches = [make_batch(step, 16) for step in range(4)]
    optim = {"schedule": "cosine", "warmup_steps": 2}

    def train(rank, precision):
        settings = {"precision": precision, "loss_scale": 2.0**30, "steps": 4}
        trainer = make_trainer(train=settings, optim=optim, guard={"policy": policy})
        trace = [(trainer.step(deal(batch, rank, 2)).events, trainer.state.lr) for batch in batches]
        return weights_of(trainer), trace, trainer.state.loss_scale.value

    for fp16_run, fp32_run in on_ranks(2, lambda rank: (train(rank, "fp16"), train(rank, "fp32"))):
        weights, trace, scale = fp16_run
        expected, clean_trace, _ = fp32_run
        assert trace == clean_trace
        assert not any(events for events, _ in trace)
        assert 2**10 <= scale < 2**20
        toys.assert_close(weights, expected, 2e-3)


def test_an_overflow_and_a_bad_sample_in_one_step_are_told_apart():
    trainer = make_trainer(train={"precision": "fp16", "loss_scale": 2.0**30})
    batch = make_batch(0, 16, {4: toys.NAN_GRAD})
    assert toys.events_of(batch, trainer.step(batch)) == [("nonfinite_grad", "dropped", [4])]
    assert trainer.state.loss_scale.value == 2**29
    trainer.step(batch)
    assert trainer.state.loss_scale.value < 2**20


def test_a_target_beyond_fp16_is_trained_on_and_only_halves_the_scale():
    trainer = make_trainer(train={"precision": "fp16", "loss_scale": 1024}, optim={"clip_norm": 1.0})
    batch = make_batch(1, 8, density=1)
    batch.inputs["y"][0] = 70000
    assert trainer.step(batch).discarded_samples == 0
    assert trainer.state.loss_scale.value == 512
    for step in range(20):
        trainer.step(make_batch(step, 8))
    assert trainer.state.loss_scale.value == 1024
