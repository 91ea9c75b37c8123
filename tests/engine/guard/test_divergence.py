"""Runs whose model blows up, and runs whose loss only looks as if it had."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from raytrain_app.data.plan import DataShard
from raytrain_app.engine import regroup
from raytrain_app.engine.checkpoint.stateful import split_state
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.parallel.group import PeerLost
from raytrain_app.engine.trainer_io import Signals, TrainerIO
from raytrain_app.errors import Diverged
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.report.page import render
from raytrain_app.utils.storage import Location
from tests.support import datasets, toys
from tests.support.jobs import SGD, exported, lines, run_engine, table_job, trainer_io
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")


def job_in(tmp_path, overrides, codes=None):
    path = datasets.table(tmp_path / "t.parquet", codes=codes)
    return table_job(path, SGD | {"checkpoint.every": 4, "checkpoint.keep": 1} | overrides)


def blow_up(step, **keys):
    return {"guard.faults": [{"kind": "diverged", "step": step, **keys}]}


def plain_loop(job, rate_of_step, loss=nn.functional.mse_loss):
    """Stock torch on the clean rows of the job's batches."""
    torch.manual_seed(0)
    model = toys.TableNet()
    for step, batch in enumerate(resolve(job).training_batches(DataShard(), 0), start=1):
        rows = batch.inputs["x"][:, 0] == 0
        x, target = (torch.tensor(batch.inputs[name][rows]) for name in ("x", "target"))
        model.zero_grad()
        loss(model(x), target).backward()
        torch.optim.SGD(model.parameters(), rate_of_step(step)).step()
    return model.state_dict()


def assert_final_equals(folder, weights):
    final = exported(folder)
    torch.testing.assert_close({name: final[f"model/{name}"] for name in weights}, weights, atol=1e-5, rtol=1e-4)


def stored_steps(folder):
    return sorted(int(path.parent.name.split("-")[1]) for path in folder.glob("checkpoints/*/state.json"))


def divergences(folder):
    incidents = lines(folder / "incidents.jsonl")
    return [(incident["step"], incident["action"]) for incident in incidents if incident["kind"] == "diverged"]


def test_a_rate_that_warms_up_too_far_fails_and_a_lower_one_continues(tmp_path):
    folder = tmp_path / "run"
    settings = {"task.model": "tests.support.toys:relu_net", "train.steps": 60, "optim.warmup_steps": 60}
    results = run_engine(job_in(tmp_path, settings | {"optim.lr": 4.0}), folder, 2, may_fail=True)

    assert [result.type for result in results] == [Diverged, Diverged]
    (healthy_step,) = stored_steps(folder)
    assert f"the last healthy checkpoint, at step {healthy_step}." in results[0].message
    assert not (folder / "final").exists()
    assert all(tensor.abs().max() < 10 for tensor in exported(folder, "best").values())
    assert [action for _, action in divergences(folder)] == ["stopped"]

    assert run_engine(job_in(tmp_path, settings | {"optim.lr": 0.1}), folder, 1) == [True]
    assert f"Resumed from the checkpoint at step {healthy_step}." in (folder / "messages.txt").read_text()
    rows = lines(folder / "metrics.jsonl")
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert [incident["kind"] for incident in lines(folder / "incidents.jsonl")] == ["diverged"]


def test_a_blow_up_in_the_last_steps_is_never_finished(tmp_path):
    # The Huber loss stays finite, so the guard has no fault to find.
    cases = [(8, "mse"), (7, "mse"), (8, "huber"), (6, "huber")]
    jobs = [resolve(job_in(tmp_path, blow_up(step) | {"train.steps": 8, "task.loss": loss})) for step, loss in cases]

    def train(rank):
        for number, job in enumerate(jobs):
            io = trainer_io(job, DataShard(rank, 2), tmp_path / str(number))
            with pytest.raises(Diverged, match="diverged, and the run stopped at step 8"):
                Trainer(job.build_task(), job.config, CPU, io).run()

    on_ranks(2, train)
    assert not list(tmp_path.glob("*/final"))
    assert [stored_steps(tmp_path / str(number)) for number in range(4)] == [[4], [4], [4], []]
    for best in tmp_path.glob("*/best"):
        assert all(tensor.abs().max() < 10 for tensor in exported(best.parent, "best").values())


def test_a_rollback_equals_a_lower_rate_and_survives_a_resume(tmp_path):
    folder = tmp_path / "run"
    faults = [
        {"kind": "diverged", "step": 11},
        {"kind": "oom", "step": 9},
        {"kind": "storage", "step": 12, "seconds": 0.2},
    ]
    settings = {"guard.faults": faults, "guard.max_rollbacks": 1, "guard.rollback_lr_factor": 0.25}
    codes = {5: toys.NAN_LOSS}
    assert run_engine(job_in(tmp_path, settings, codes), folder, 2) == [True, True]
    messages = (folder / "messages.txt").read_text()
    assert messages.index("rollback 1 of 1 goes back to the checkpoint at step 8") < messages.index("Rolled back to")

    longer_job = job_in(tmp_path, settings | {"train.steps": 25}, codes)
    assert run_engine(longer_job, folder, 1) == [True]
    assert_final_equals(folder, plain_loop(longer_job, lambda step: 0.1 if step <= 8 else 0.025))
    assert divergences(folder) == [(12, "rolled_back")]
    rates = {row["global_step"]: row["train/lr"] for row in lines(folder / "metrics.jsonl") if "train/lr" in row}
    assert rates == {5: 0.1, 10: 0.025, 15: 0.025, 20: 0.025, 25: 0.025}
    summary = Progress.load(folder).summary("finished")
    assert (summary["rollbacks"], summary["steps_skipped"], summary["restarts"]) == (1, 0, 0)
    assert json.loads((folder / "best/meta.json").read_text())["val/loss"] == summary["best/val_loss"]
    page = render(folder, "run")
    assert "which took 1 rollback" in page
    assert "<td>12</td><td>diverged</td><td>rolled_back</td>" in page


def test_rollbacks_reach_the_initial_weights_and_run_out(tmp_path):
    job = job_in(tmp_path, blow_up(2) | {"guard.max_rollbacks": 1})
    assert run_engine(job, tmp_path / "early", 2) == [True, True]
    assert_final_equals(tmp_path / "early", plain_loop(job, lambda step: 0.05))

    job = job_in(tmp_path, blow_up(8, every=5) | {"guard.max_rollbacks": 2})
    (result,) = run_engine(job, tmp_path / "often", 1, may_fail=True)
    assert "as often as guard.max_rollbacks allows (2)" in result.message
    assert "optim.lr below 0.025" in result.message
    assert [action for _, action in divergences(tmp_path / "often")] == ["rolled_back", "rolled_back", "stopped"]
    assert "while the model was blown up are not to blame" in render(tmp_path / "often", "often")


def test_a_newcomer_is_handed_a_rollback_that_is_due(tmp_path):
    job = job_in(tmp_path, blow_up(11) | {"guard.max_rollbacks": 1})
    resolved = resolve(job)

    def train(rank):
        def build(starts):
            io = trainer_io(resolved, DataShard(rank, 2), tmp_path / "run")
            return Trainer(resolved.build_task(), resolved.config, CPU, io, starts=starts)

        trainer = build(starts=True)
        with mock.patch.object(trainer, "_roll_back", side_effect=PeerLost("lost")), pytest.raises(PeerLost):
            trainer.run()
        if rank == 0:
            trainer = build(starts=False)
        else:
            # The newcomer's constructor runs collectives, so this rank must take part in them.
            build(starts=False)
        regroup.leave(trainer)
        dist.barrier()
        regroup.join(trainer, generation=1)
        assert trainer.run()
        names = ("health", "checkpoint_marks", "rollbacks")
        return split_state({name: trainer.parts[name].state_dict() for name in names}).values

    newcomer, survivor = on_ranks(2, train)
    assert newcomer == survivor
    assert_final_equals(tmp_path / "run", plain_loop(job, lambda step: 0.1 if step <= 8 else 0.05))


def test_hard_or_bad_data_is_not_divergence(tmp_path):
    def shifted(step, batch):
        batch.inputs["y"][:] = 20 if step > 8 else 0

    def bad_stretch(step, batch):
        if 8 < step <= 12:
            batch.inputs["x"][:, 0] = toys.NAN_LOSS

    def bad_end(step, batch):
        if step > 22:
            batch.inputs["x"][:, 0] = toys.NAN_LOSS

    def huge_end(step, batch):
        batch.inputs["y"][0] = 1e6 if step == 25 else 0

    def train(rank):
        steps = []
        for change, clip_norm in ((shifted, None), (bad_stretch, None), (bad_end, None), (huge_end, 1.0)):
            batches = [toys.make_batch(step, 16) for step in range(1, 26)]
            for step, batch in enumerate(batches, start=1):
                change(step, batch)
            shards = [toys.deal(batch, rank, 2) for batch in batches]
            io = TrainerIO(lambda taken, shards=shards: shards[taken:], folder=Location.of(tmp_path / change.__name__))
            trainer = toys.make_trainer(io, train={"steps": 25}, optim={"lr": 0.02, "clip_norm": clip_norm})
            assert trainer.run()
            steps.append((trainer.state.updates, trainer._health.watch.first_loss > 100))
        return steps

    steps = on_ranks(2, train)[0]
    # Only the shift has moved the loss with which later ones are compared.
    assert steps == [(25, True), (21, False), (22, False), (25, False)]
    # Scoring the initial weights has left no trace in the trained ones.
    batches = [toys.make_batch(step, 16) for step in range(1, 26)]
    for step, batch in enumerate(batches, start=1):
        shifted(step, batch)
    assert_final_equals(tmp_path / "shifted", toys.plain_loop(batches, lr=0.02))


def test_a_run_that_was_stopped_while_blown_up_goes_back_when_its_rate_is_lowered(tmp_path):
    def stop_after_step_12(trainer, io, rank):
        io.poll_signals = lambda: Signals(save=False, stop=trainer.state.step == 11)

    folder = tmp_path / "run"
    # The Huber loss stays finite, so the model gets time to recover, and is saved as it is.
    job = job_in(tmp_path, blow_up(11) | {"task.loss": "huber"})
    assert run_engine(job, folder, 1, prepare=stop_after_step_12) == [False]
    assert stored_steps(folder) == [8, 12]

    assert run_engine(job_in(tmp_path, {"task.loss": "huber", "optim.lr": 0.02}), folder, 2) == [True, True]
    expected = plain_loop(job, lambda step: 0.1 if step <= 8 else 0.02, nn.functional.huber_loss)
    assert_final_equals(folder, expected)
    assert divergences(folder) == [(12, "rolled_back")]


def test_a_blow_up_within_the_first_samples_is_not_taken_for_the_first_loss(tmp_path):
    settings = {"task.model": "tests.support.toys:relu_net", "train.batch_size": 1, "train.steps": 18}
    job = job_in(tmp_path, settings | {"optim.name": "adamw", "optim.lr": 2.0})
    (result,) = run_engine(job, tmp_path / "run", 1, may_fail=True)
    assert result.type is Diverged
    assert not (tmp_path / "run/final").exists()


def test_scoring_the_initial_weights_changes_no_random_draw(tmp_path):
    batches = [toys.make_batch(step, 4) for step in range(1, 7)]
    batches[1].inputs["y"][:] = 10

    def train(rank):
        results = []
        for max_loss_rise in (10, None):
            trainer = toys.make_trainer(
                TrainerIO(lambda taken: batches[taken:]),
                model_args={"dropout": 0.2, "batch_norm": True},
                train={"steps": 6},
                optim={"lr": 0.01},
                guard={"max_loss_rise": max_loss_rise},
            )
            assert trainer.run()
            results.append((trainer._health.watch.first_loss, toys.weights_of(trainer)))
        return results

    (raised_loss, examined), (first_loss, unexamined) = on_ranks(1, train)[0]
    assert raised_loss > 10 * first_loss
    toys.assert_identical(examined, unexamined)
