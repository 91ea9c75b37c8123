"""The optimiser, schedule, clipping, EMA and precision, against stock torch and closed forms."""

import math

import pytest
import torch
from torch import nn

from raytrain_app.config.schema import TaskSettings
from raytrain_app.engine.model import build_model
from raytrain_app.errors import JobError
from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.toys import deal, make_batch, make_trainer, weights_of


def test_adamw_schedule_clipping_and_ema_match_stock_torch_and_follow_applied_updates():
    batches = [make_batch(step, 16) for step in range(12)]
    optim = {
        "name": "adamw",
        "lr": 0.01,
        "weight_decay": 0.1,
        "schedule": "cosine",
        "warmup_steps": 3,
        "clip_norm": 0.5,
    }
    train = {"steps": 20, "micro_batch_size": 4, "ema_decay": 0.4}
    trainer = make_trainer(optim=optim, train=train, guard={"policy": "skip_step"})
    for batch in batches:
        trainer.step(batch)
        assert trainer.step(make_batch(99, 16, {0: toys.NAN_GRAD})).action == "skipped"

    torch.manual_seed(0)
    model = toys.Net()
    average = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: (n + 1) / 3 if n < 3 else math.cos(math.pi * (n - 3) / 34) ** 2
    )
    for update, batch in enumerate(batches):
        optimizer.zero_grad()
        toys.plain_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        decay = min(0.4, (1 + update) / (10 + update))
        average = {name: decay * average[name] + (1 - decay) * value for name, value in model.state_dict().items()}
    toys.assert_close(trainer.state.weights()["model"], model.state_dict())
    toys.assert_close(trainer.state.weights()["ema"], average)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3)])
def test_faults_are_found_in_every_precision(precision, tolerance):
    batches = [make_batch(step, 16, {1: code}) for step, code in enumerate(toys.KINDS)]

    def train(rank):
        trainer = make_trainer(train={"precision": precision, "loss_scale": 1024})
        outcomes = [trainer.step(deal(batch, rank, 2)) for batch in batches]
        return trainer.state.weights(), [outcome.lost for outcome in outcomes], trainer.state.loss_scale.value

    for weights, lost, scale in on_ranks(2, train):
        toys.assert_close(weights["model"], toys.plain_loop(map(toys.clean, batches)), tolerance)
        assert {tensor.dtype for each in weights.values() for tensor in each.values()} == {torch.float32}
        assert lost == [1] * 5
        assert scale == (1024 if precision == "fp16" else 1)  # bad data does not lower it


@pytest.mark.parametrize("policy", ["drop_samples", "drop_rank", "skip_step"])
def test_an_fp16_overflow_lowers_the_scale_and_blames_no_sample(policy):
    batches = [make_batch(step, 16) for step in range(4)]
    optim = {"schedule": "cosine", "warmup_steps": 2}

    def train(rank, precision):
        train = {"precision": precision, "loss_scale": 2.0**30, "steps": 4}
        trainer = make_trainer(train=train, optim=optim, guard={"policy": policy})
        trace = [(trainer.step(deal(batch, rank, 2)).events, trainer.state.lr) for batch in batches]
        return weights_of(trainer), trace, trainer.state.loss_scale.value

    for (weights, trace, scale), (expected, clean_trace, _) in on_ranks(
        2, lambda r: (train(r, "fp16"), train(r, "fp32"))
    ):
        assert trace == clean_trace and not any(events for events, _ in trace)
        assert 2**10 <= scale < 2**20
        toys.assert_close(weights, expected, 2e-3)


def test_an_overflow_and_a_bad_sample_in_one_step_are_told_apart():
    trainer, batch = (
        make_trainer(train={"precision": "fp16", "loss_scale": 2.0**30}),
        make_batch(0, 16, {4: toys.NAN_GRAD}),
    )
    assert toys.events_of(batch, trainer.step(batch)) == [("nonfinite_grad", "dropped", [4])]
    assert trainer.state.loss_scale.value == 2**29
    trainer.step(batch)
    assert trainer.state.loss_scale.value < 2**20


def test_a_target_beyond_fp16_is_trained_on_and_only_halves_the_scale():
    trainer = make_trainer(train={"precision": "fp16", "loss_scale": 1024}, optim={"clip_norm": 1.0})
    batch = make_batch(1, 8, density=1)
    batch.inputs["y"][0] = 70000
    assert trainer.step(batch).lost == 0
    assert trainer.state.loss_scale.value == 512
    for step in range(20):
        trainer.step(make_batch(step, 8))
    assert trainer.state.loss_scale.value == 1024


def sharded():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(nn.Linear(4, 4))


def test_a_sharded_model_is_refused_at_the_start():
    def build(rank):
        task = toys.ToyTask(TaskSettings(use="toy", model=f"{__name__}:sharded"), toys.SPEC)
        build_model(task, 0, torch.device("cpu"))

    for result in on_ranks(2, build, may_fail=True):
        assert result.type is JobError and "is sharded" in result.message


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("torch.nn:SyncBatchNorm", {"num_features": 2}, "SyncBatchNorm"),
        ("torch.nn:LazyLinear", {"out_features": 2}, "lazy"),
        ("torch.nn:Embedding", {"num_embeddings": 2, "embedding_dim": 2, "sparse": True}, "sparse"),
        ("torch.nn:Tanh", {}, "no parameter"),
        ("builtins:dict", {}, "must return a torch.nn.Module"),
    ],
)
def test_models_that_cannot_be_guarded_are_refused(model, arguments, words):
    task = toys.ToyTask(TaskSettings(use="toy", model=model, model_args=arguments), toys.SPEC)
    with pytest.raises(JobError, match=words):
        build_model(task, 0, torch.device("cpu"))
