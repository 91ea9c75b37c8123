"""The weights that each kind of optimiser reaches, against plain torch loops."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon, RMSprop

from raytrain_app.engine.checkpoint.checkpoints import read_checkpoint, write_checkpoint
from raytrain_app.engine.checkpoint.stateful import load_snapshot, make_snapshot
from raytrain_app.engine.optimizer import OptimizerFailed
from raytrain_app.engine.parallel.group import PeerLost
from raytrain_app.errors import Diverged, JobError
from raytrain_app.utils.storage import Location
from tests.engine.optim import optimizers
from tests.engine.optim.optimizers import HERE
from tests.engine.regroup import scenarios
from tests.engine.steps import FAULT_CODES, run_steps, take_steps
from tests.support import datasets, toys
from tests.support.jobs import exported, lines, run_engine, table_job
from tests.support.ranks import on_ranks
from tests.support.regrouping.coordinator import run_with_kills
from tests.support.regrouping.scenario import Kill

STEPS = 8
SCHEDULE = {"lr": 0.01, "schedule": "linear", "warmup_steps": 0, "min_lr": 0.002, "clip_norm": 0.5}
TRAIN = {"steps": STEPS}
# The first batch leaves two heads unused, and each of the next five has one of the faults.
BATCHES = [toys.make_batch(1, 18, embodiments=1)]
BATCHES += [toys.make_batch(2 + index, 18, {index: code}) for index, code in enumerate(FAULT_CODES)]
BATCHES += [toys.make_batch(7, 18, embodiments=2), toys.make_batch(8, 18)]


class Case(NamedTuple):
    optim: dict
    # This builds the same optimisers for a plain loop.
    build: object
    tolerance: float = 1e-5


def adamw_groups(model):
    others = [model.second.weight, *(head.weight for head in model.heads)]
    groups = [
        {"params": model.first.parameters(), "lr": 0.001, "betas": (0.0, 0.5)},
        {"params": [model.second.bias, *(head.bias for head in model.heads)], "weight_decay": 0},
        {"params": others},
    ]
    return [AdamW(groups, lr=0.01, weight_decay=0.1, betas=(0.8, 0.95), eps=1e-4, amsgrad=True)]


def muon_and_adamw(model):
    matrices = [model.first.weight, model.second.weight]
    others = [model.first.bias, model.second.bias, *model.heads.parameters()]
    return [
        Muon(matrices, lr=0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        AdamW(others, lr=0.01, weight_decay=0.1, eps=1e-4),
    ]


def rmsprop_groups(model):
    others = [*model.first.parameters(), *model.second.parameters()]
    groups = [{"params": model.heads.parameters(), "lr": 0.003, "momentum": 0.5}, {"params": others}]
    return [RMSprop(groups, lr=0.01, centered=True, eps=1e-2)]


CASES = {
    "groups": Case(
        {
            "name": "adamw",
            "weight_decay": 0.1,
            "args": {"betas": [0.8, 0.95], "eps": 1e-4, "amsgrad": True},
            "groups": [{"match": "first.*", "lr": 0.001, "betas": [0, 0.5]}, {"match": "*.bias", "weight_decay": 0}],
        },
        adamw_groups,
    ),
    "momentum": Case(
        {"name": "sgd", "weight_decay": 0.1, "args": {"momentum": 0.9, "nesterov": True}},
        lambda model: [SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=0.1)],
    ),
    # Muon rounds to bf16, which can turn a difference in a gradient's last bit into 1% of an update.
    "muon": Case({"name": "muon", "weight_decay": 0.1, "args": {"momentum": 0.9, "eps": 1e-4}}, muon_and_adamw, 2e-4),
    "class": Case(
        {
            "name": "torch.optim:RMSprop",
            "args": {"centered": True, "eps": 1e-2},
            "groups": [{"match": "heads.*", "lr": 0.003, "momentum": 0.5}],
        },
        rmsprop_groups,
    ),
    "hoarder": Case({"name": f"{HERE}:Hoarder"}, lambda model: [optimizers.Hoarder(model.parameters(), 0.01)]),
    "wrapper": Case(
        {"name": f"{HERE}:lookahead", "args": {"momentum": 0.8}},
        lambda model: [optimizers.lookahead(model.parameters(), 0.01, momentum=0.8)],
    ),
    "own groups": Case(
        {"name": f"{HERE}:slower_biases"}, lambda model: [optimizers.slower_biases(list(model.parameters()), 0.01)]
    ),
    "vandal": Case({"name": f"{HERE}:Vandal"}, lambda model: [SGD(model.parameters(), 0.01)]),
}


def plain_loop(build, batches=BATCHES, fp16_scale=None):
    """Stock torch in one process, on the clean rows. Every rate falls linearly to a fifth of its first value."""
    torch.manual_seed(0)
    model = toys.Net()
    plain_optimizers = build(model)
    groups = [(group, group["lr"]) for optimizer in plain_optimizers for group in optimizer.param_groups]
    for update, batch in enumerate(batches):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=fp16_scale is not None):
            loss = toys.plain_loss(model, toys.clean(batch))
        (loss * (fp16_scale or 1)).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= fp16_scale or 1
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group, first_lr in groups:
            group["lr"] = first_lr * (1 - 0.8 * update / STEPS)
        for optimizer in plain_optimizers:
            optimizer.step()
    return model.state_dict()


def make_trainer(optim, **train):
    return toys.make_trainer(optim=SCHEDULE | optim, train=TRAIN | train)


def store(trainer, folder):
    write_checkpoint(Location.of(folder), make_snapshot({"state": trainer.state.state_dict()}), lambda: None)


def restore(trainer, folder):
    load_snapshot(read_checkpoint(Location.of(folder)), {"state": trainer.state})


@pytest.mark.parametrize("name", CASES)
def test_under_the_five_faults_and_after_a_resume_on_another_worker_count(name, tmp_path):
    case = CASES[name]

    def train(rank, world_size, batches):
        trainer = make_trainer(case.optim, micro_batch_size=4)
        if world_size == 3:
            restore(trainer, tmp_path)
        results = take_steps(trainer, [toys.deal(batch, rank, world_size) for batch in batches])
        assert {result.action for result in results} == {"applied"}
        if world_size == 2 and rank == 1:
            store(trainer, tmp_path)
        return toys.weights_of(trainer)

    on_ranks(2, lambda rank: train(rank, 2, BATCHES[:4]))
    first, *others = on_ranks(3, lambda rank: train(rank, 3, BATCHES[4:]))

    toys.assert_close(first, plain_loop(case.build), case.tolerance)
    for weights in others:
        toys.assert_identical(weights, first)


@pytest.mark.parametrize("name", ["groups", "momentum", "muon", "class"])
def test_in_fp16(name):
    case = CASES[name]
    trainer = make_trainer(case.optim, precision="fp16", loss_scale=256)

    take_steps(trainer, BATCHES)

    assert trainer.state.loss_scale.value == 256
    toys.assert_close(toys.weights_of(trainer), plain_loop(case.build, fp16_scale=256), case.tolerance)


TORCH_CLASSES = [name for name, value in vars(torch.optim).items() if isinstance(value, type)]
# torch's Muon takes only matrices, so it is reached through `muon`. The last two are refused.
UNSUITABLE = ("Optimizer", "Muon", "LBFGS", "SparseAdam")
RESUMED = {name: {"name": f"torch.optim:{name}"} for name in TORCH_CLASSES if name not in UNSUITABLE}
RESUMED |= {name: case.optim for name, case in CASES.items()}
RESUMED["noisy"] = {"name": f"{HERE}:Noisy"}
RESUMED["unfused"] = {"name": "adamw", "args": {"foreach": True}}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_and_a_rollback_are_exact(name, tmp_path):
    batches = [toys.clean(batch) for batch in BATCHES[:5]]
    trainer = make_trainer(RESUMED[name])
    for step, batch in enumerate(batches):
        store(trainer, tmp_path / str(step))
        trainer.step(batch)
    expected = toys.weights_of(trainer)
    if name in TORCH_CLASSES:
        plain = plain_loop(
            lambda model: [getattr(torch.optim, name)(model.parameters(), 0.01, **no_decay(name))], batches
        )
        toys.assert_close(expected, plain)

    # The first is a new process's trainer. The others go back to a state with fewer entries, and to one with none.
    for resumed, step in [(make_trainer(RESUMED[name]), 4), (trainer, 1), (trainer, 0)]:
        restore(resumed, tmp_path / str(step))
        take_steps(resumed, batches[step:])
        toys.assert_identical(toys.weights_of(resumed), expected)


def no_decay(name):
    return {"weight_decay": 0} if name == "AdamW" else {}


def test_every_kind_of_state_comes_back_with_its_type(tmp_path):
    trainer = make_trainer(CASES["hoarder"].optim)
    trainer.step(BATCHES[0])
    store(trainer, tmp_path)
    resumed = make_trainer(CASES["hoarder"].optim)

    restore(resumed, tmp_path)

    before = trainer.state.optimizer.inner.state[trainer.state.model.first.weight]["nested"]
    after = resumed.state.optimizer.inner.state[resumed.state.model.first.weight]["nested"]
    assert after["mode"] == "warm"
    assert after[7] == [(1, 2.5)]
    for key in ("fine", "coarse", "ever", "empty"):
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=0, check_stride=True)


def test_random_draws_are_the_same_on_all_ranks_and_differ_between_updates():
    batches = [toys.clean(batch) for batch in BATCHES[:3]]
    optim = {"name": f"{HERE}:Noisy"}

    toys.assert_close(run_steps(batches, 2, optim=optim).weights, run_steps(batches, 1, optim=optim).weights)
    noise = [
        run_steps(batches[:steps], 1, optim=optim | {"lr": 1e-3}).weights["first.weight"]
        - run_steps(batches[:steps], 1, optim={"lr": 1e-3}).weights["first.weight"]
        for steps in (1, 2)
    ]
    assert not torch.allclose(noise[1] - noise[0], noise[0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "hoarder"])
def test_a_replacement_worker_gets_all_of_the_state(name, tmp_path):
    sections = {"optim": SCHEDULE | CASES[name].optim, "checkpoint": {"every": 5}}
    scenario = replace(scenarios.ELASTIC, sections=sections, workers=2, steps_alone=0)
    expected = run_with_kills(scenario, tmp_path / "undisturbed")
    kills = [Kill((0, 3), 0, slot=0), Kill((0, 6), 0, slot=1)]

    assert scenarios.check(scenario, kills, tmp_path / "run", expected).kills == kills


def test_a_rate_of_zero_keeps_the_weights_and_a_rollbacks_factor_reaches_every_group():
    groups = [{"match": "first.*", "lr": 0}, {"match": "second.*", "lr": 0.5}]
    trainer = make_trainer({"name": "adamw", "weight_decay": 0.1, "groups": groups})
    before = toys.weights_of(trainer)
    trainer.state.lr_factor = 0.5

    take_steps(trainer, BATCHES[:2])

    assert torch.equal(toys.weights_of(trainer)["first.weight"], before["first.weight"])
    rates = [group["lr"] for group in trainer.state.optimizer.inner.param_groups]
    assert rates == pytest.approx([0, 0.5 * 0.9 * 0.5, 0.5 * 0.9 * 0.01])
    assert trainer.state.lr == rates[-1]


@pytest.mark.parametrize("name", ["sgd", "torch.optim:SGD"])
def test_a_new_rate_takes_effect_on_resume(name, tmp_path):
    trainer = make_trainer({"name": name, "groups": [{"match": "first.*", "lr": 0.1}]})
    trainer.step(BATCHES[0])
    store(trainer, tmp_path)
    resumed = make_trainer({"name": name, "lr": 0.004, "groups": [{"match": "first.*", "lr": 0.2}]})

    restore(resumed, tmp_path)
    resumed.step(BATCHES[1])

    rates = [group["lr"] for group in resumed.state.optimizer.inner.param_groups]
    assert rates == pytest.approx([0.2 * 15 / 16, 0.004 * 15 / 16])


def test_an_optimiser_that_copies_the_weights_sees_those_of_init_from(tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    run_engine(table_job(path, {"optim.lr": 0.1, "train.ema_decay": None}), tmp_path / "first")
    overrides = {"run.init_from": str(tmp_path / "first"), "optim.name": f"{HERE}:lookahead", "optim.lr": 1e-9}

    run_engine(table_job(path, overrides | {"train.ema_decay": None}), tmp_path / "second")

    toys.assert_close(exported(tmp_path / "second"), exported(tmp_path / "first"))


@pytest.mark.slow
def test_a_diverged_run_goes_back_to_its_initial_weights_with_a_fresh_optimiser(tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    optim = {"optim.name": f"{HERE}:Hoarder", "optim.lr": 0.01, "task.model": "tests.support.toys:relu_net"}
    guard = {"guard.faults": [{"kind": "diverged", "step": 4}], "guard.max_rollbacks": 1}

    run_engine(table_job(path, optim | guard), tmp_path / "run", world_size=2)
    run_engine(table_job(path, optim | {"optim.lr": 0.005}), tmp_path / "expected", world_size=2)

    assert "rolled_back" in [incident["action"] for incident in lines(tmp_path / "run/incidents.jsonl")]
    toys.assert_identical(exported(tmp_path / "run"), exported(tmp_path / "expected"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("UnstorableAtOnce", r"optimizer\.counter is a count, which cannot be saved without pickle"),
        ("Unseeded", "random generator without a seed"),
        ("only_matrices", r"leaves out parameters that are trained: first\.bias, second\.bias"),
    ],
)
def test_what_is_refused_when_the_trainer_is_built(name, message):
    with pytest.raises(JobError, match=message):
        make_trainer({"name": f"{HERE}:{name}"})


def test_state_that_cannot_be_stored_is_refused_at_the_first_update():
    trainer = make_trainer({"name": f"{HERE}:Unstorable"})

    with pytest.raises(JobError, match=r"optimizer\.state\[first\.weight\]\['projector'\] is a Average"):
        trainer.step(BATCHES[0])


def test_a_nan_deep_in_the_state_is_not_saved():
    trainer = make_trainer({"name": f"{HERE}:Poisoned"})
    trainer.state.check_finite()

    trainer.step(BATCHES[0])

    with pytest.raises(Diverged):
        trainer.state.check_finite()


def test_an_exception_on_one_rank_hangs_no_other(tmp_path):
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"optim.name": f"{HERE}:FailsOnRankOne"})

    survivor, failed = run_engine(job, tmp_path / "run", world_size=2, may_fail=True, deadline=50)

    assert survivor.type is PeerLost
    assert failed.type is OptimizerFailed
    assert "in update 3" in failed.message
    assert "a bug in the optimiser" in failed.message
    assert "optimizers.py" in failed.message
