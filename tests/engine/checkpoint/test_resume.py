"""Saving checkpoints, and runs that are killed and resumed."""

import errno
import json
import os
import resource
import signal
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.engine.checkpoint import checkpoints
from raytrain_app.engine.trainer_io import Signals
from raytrain_app.errors import Diverged, JobError, RunFailed
from raytrain_app.utils.storage import Location
from tests.support import datasets, toys
from tests.support.jobs import SGD, exported, lines, run_engine, steady_metrics, table_job
from tests.support.ranks import Killed

# This job uses every piece of state. An epoch has 6 steps, and rank 1 learns a smaller micro-batch size.
HARD = {
    "train.steps": 16,
    "train.validate_every": 6,
    "checkpoint.every": 3,
    "task.model_args.dropout": 0.2,
    "optim.weight_decay": 0.1,
    "guard.spike_factor": 50,
    "guard.faults": [{"kind": "oom", "step": step, "rank": 1, "above": 3} for step in (1, 2)],
}


def hard_job(folder, overrides=None):
    path = folder / "t.parquet"
    if not path.exists():
        datasets.table(path, rows=107, codes={5: toys.NAN_GRAD, 50: toys.NAN_INPUT}, embodiment=["a", "b"] * 53 + ["c"])
    return table_job(path, HARD | (overrides or {}))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def call_in_step(trainer, step, function):
    """Calls `function` in every forward pass of this step."""

    def hook(*_):
        if trainer.state.step == step:
            function()

    trainer.state.model.first.register_forward_hook(hook)


def kill_in_step(step, victim):
    """Returns a `prepare` for `run_engine` that kills the rank `victim` in this step."""

    def prepare(trainer, io, rank):
        if rank == victim:
            call_in_step(trainer, step, die)

    return prepare


def kill_writing(name, occurrence):
    """Returns a `prepare` that kills the writer halfway through its n-th file of this name."""

    def prepare(trainer, io, rank):
        write = Location.write_chunks
        written_names = []

        def write_or_die(self, chunks):
            data = b"".join(chunks)
            written_names.append(self.name)
            if written_names.count(name) == occurrence:
                write(self.parent / ".half.partial", [data[: len(data) // 2]])
                die()
            write(self, [data])

        Location.write_chunks = write_or_die

    return prepare


def saved_steps(folder):
    steps = []
    for manifest in sorted(folder.glob("checkpoints/*/state.json")):
        _, step, _ = manifest.parent.name.split("-")
        steps.append(int(step))
    return steps


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run_engine(hard_job(folder), folder / "run", 3)
    return folder


def assert_same_run(folder, expected):
    for name in ("final", "best"):
        toys.assert_identical(exported(folder, name), exported(expected, name))
    assert lines(folder / "incidents.jsonl") == lines(expected / "incidents.jsonl")
    assert steady_metrics(folder) == [pytest.approx(row, 1e-12) for row in steady_metrics(expected)]


@pytest.mark.slow
def test_killed_at_every_step_in_turn_it_ends_bit_identical(undisturbed, tmp_path):
    job = hard_job(undisturbed)
    for step in range(1, 17):
        results = run_engine(job, tmp_path, 3, kill_in_step(step, step % 3), may_fail=True)
        assert isinstance(results[step % 3], Killed)
    run_engine(job, tmp_path, 3)
    assert "Resumed from the checkpoint at step 1" in (tmp_path / "messages.txt").read_text()
    assert_same_run(tmp_path, undisturbed / "run")


@pytest.mark.parametrize(
    ("name", "occurrence"),
    [("state.safetensors", 1), ("state.safetensors", 3), ("state.json", 2), ("ema.safetensors", 2), ("meta.json", 4)],
)
@pytest.mark.slow
def test_killed_while_writing_it_ends_bit_identical(undisturbed, tmp_path, name, occurrence):
    job = hard_job(undisturbed)
    results = run_engine(job, tmp_path, 3, kill_writing(name, occurrence), may_fail=True)
    assert isinstance(results[0], Killed)
    run_engine(job, tmp_path, 3)
    assert_same_run(tmp_path, undisturbed / "run")
    assert saved_steps(tmp_path) == [12, 15, 16]
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 3


def test_fp16_and_batch_norm_state_survive(tmp_path):
    overrides = {
        "task.model": f"{__name__}:BatchNormNet",
        "task.model_args": {},
        "train.precision": "fp16",
        "train.loss_scale": 2**24,
    }
    job = table_job(datasets.table(tmp_path / "t.parquet"), overrides | {"checkpoint.every": 4})
    run_engine(job, tmp_path / "whole", 2)
    run_engine(job, tmp_path / "cut", 2, kill_in_step(14, 1), may_fail=True)
    run_engine(job, tmp_path / "cut", 2)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert lines(tmp_path / "cut/metrics.jsonl")[-1]["train/loss_scale"] < 2**24


class BatchNormNet(toys.TableNet):
    def __init__(self):
        super().__init__()
        self.drop = torch.nn.BatchNorm1d(8)


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.slow
def test_on_another_number_of_workers_it_agrees_to_rounding(tmp_path, world_size):
    job = hard_job(tmp_path, SGD | {"task.model_args.dropout": 0.0})
    run_engine(job, tmp_path / "whole", 2)
    run_engine(job, tmp_path / "cut", 2, kill_in_step(11, 0), may_fail=True)
    run_engine(job, tmp_path / "cut", world_size)
    toys.assert_close(exported(tmp_path / "cut"), exported(tmp_path / "whole"))
    assert steady_metrics(tmp_path / "cut") == [pytest.approx(row, 1e-4) for row in steady_metrics(tmp_path / "whole")]


@pytest.mark.parametrize("damage", ["truncate", "flip", "manifest", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(undisturbed, tmp_path, damage):
    def stop_after_step_10(trainer, io, rank):
        io.poll_signals = lambda: Signals(save=False, stop=trainer.state.step == 9)

    job = hard_job(undisturbed)
    run_engine(job, tmp_path, 3, stop_after_step_10)
    newest = max(tmp_path.glob("checkpoints/step-*"))
    tensors = newest / "state.safetensors"
    manifest = newest / "state.json"
    data = tensors.read_bytes()
    if damage == "delete":
        tensors.unlink()
    elif damage == "manifest":
        manifest.write_text(manifest.read_text().replace('"updates": 10', '"updates": 11'))
    elif damage == "truncate":
        tensors.write_bytes(data[:100])
    else:
        tensors.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    run_engine(job, tmp_path, 3)
    messages = (tmp_path / "messages.txt").read_text()
    assert "is damaged" in messages
    assert "Resumed from the checkpoint at step 9" in messages
    assert_same_run(tmp_path, undisturbed / "run")


def test_one_ranks_signal_to_stop_saves_and_stops_all(tmp_path):
    def signal_stop(trainer, io, rank):
        io.poll_signals = lambda: Signals(save=False, stop=rank == 1 and trainer.state.step == 6)

    assert run_engine(hard_job(tmp_path), tmp_path / "run", 2, signal_stop) == [False, False]
    assert saved_steps(tmp_path / "run") == [3, 6, 7]
    assert not (tmp_path / "run/final").exists()


def test_checkpoints_by_the_clock(tmp_path):
    def slow(trainer, io, rank):
        call_in_step(trainer, 5, lambda: time.sleep(0.3))

    overrides = {"checkpoint.every_minutes": 0.004, "checkpoint.keep": 99, "data.validation": 0}
    run_engine(table_job(datasets.table(tmp_path / "t.parquet"), overrides), tmp_path / "run", 2, slow)
    assert {6, 20} <= set(saved_steps(tmp_path / "run"))


def test_training_goes_on_while_one_checkpoint_is_written_and_waits_before_the_next(tmp_path):
    def slow_disk(trainer, io, rank):
        reached = threading.Event()
        call_in_step(trainer, 6, reached.set)

        def hold(step):
            if step == 3:
                assert reached.wait(30)
                time.sleep(0.3)
                (tmp_path / "step").write_text(str(trainer.state.step))

        io.flush_metrics = hold

    job = hard_job(tmp_path, {"checkpoint.keep": 99})
    run_engine(job, tmp_path / "slow", 1, slow_disk)
    run_engine(job, tmp_path / "fast", 1)
    assert (tmp_path / "step").read_text() == "6"
    slow = load_file(min(tmp_path.glob("slow/checkpoints/*/state.safetensors")))
    fast = load_file(min(tmp_path.glob("fast/checkpoints/*/state.safetensors")))
    toys.assert_identical(slow, fast)


def test_non_finite_state_is_never_published(tmp_path):
    def poison(trainer, io, rank):
        def send_then_poison(metrics, send=io.send_metrics):
            send(metrics)
            if metrics.step == 9:
                trainer.state.model.second.bias.data[0] = torch.nan

        io.send_metrics = send_then_poison

    results = run_engine(hard_job(tmp_path, {"checkpoint.keep": 2}), tmp_path / "run", 2, poison, may_fail=True)
    assert all(result.type is Diverged and "not finite" in result.message for result in results)
    assert saved_steps(tmp_path / "run") == [3, 6]


@pytest.mark.parametrize("fault", ["file size limit", "full disk"])
def test_a_failed_write_ends_every_rank_and_leaves_earlier_checkpoints_whole(undisturbed, tmp_path, fault):
    def fill(trainer, io, rank):
        def no_space(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def break_storage_after_step_6(folder):
            if "06-" in folder.name and fault == "full disk":
                os.fsync = no_space
            elif "06-" in folder.name:
                # The test's own metrics go to a file too, which would hit the limit first.
                io.send_metrics = lambda metrics: None
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))

        io.on_checkpoint = break_storage_after_step_6

    job = hard_job(undisturbed, {"run.storage_timeout_s": 0})
    for result in run_engine(job, tmp_path, 3, fill, may_fail=True):
        assert result.type is RunFailed
        assert "Cannot write" in result.message
        assert "run the job again" in result.message
    assert saved_steps(tmp_path) == [3, 6]
    run_engine(job, tmp_path, 3)
    toys.assert_identical(exported(tmp_path), exported(undisturbed / "run"))


def test_checkpoints_hold_no_pickle_and_a_newer_format_is_refused(undisturbed, tmp_path):
    folder = max((undisturbed / "run").glob("checkpoints/step-*"))
    assert sorted(path.name for path in folder.iterdir()) == ["state.json", "state.safetensors"]
    assert {name.split("/")[0] for name in load_file(folder / "state.safetensors")} == {"model", "ema", "optimizer"}
    manifest = json.loads((folder / "state.json").read_text())
    (tmp_path / "state.json").write_text(json.dumps(manifest | {"format_version": 4}))
    with pytest.raises(JobError, match="Upgrade"):
        checkpoints.read_checkpoint(Location.of(tmp_path))


def test_a_model_whose_code_has_changed_is_refused_with_the_difference(tmp_path):
    run_engine(hard_job(tmp_path), tmp_path / "run")
    (result,) = run_engine(hard_job(tmp_path, {"task.model_args.width": 9}), tmp_path / "run", may_fail=True)
    assert result.type is JobError
    assert "first.weight: was [8, 4], now [9, 4]" in result.message


def test_a_run_that_is_past_its_last_step_is_refused(tmp_path):
    run_engine(hard_job(tmp_path, {"train.steps": 4}), tmp_path / "run")
    for result in run_engine(hard_job(tmp_path, {"train.steps": 3}), tmp_path / "run", 2, may_fail=True):
        assert result.type is JobError
        assert "already at step 4" in result.message


def test_a_longer_run_continues_on_a_new_schedule(tmp_path):
    run_engine(hard_job(tmp_path, {"train.steps": 10}), tmp_path / "run")
    run_engine(hard_job(tmp_path, {"train.steps": 30}), tmp_path / "run")
    rates = {row["global_step"]: row["train/lr"] for row in lines(tmp_path / "run/metrics.jsonl") if "train/lr" in row}
    assert list(rates) == [5, 10, 15, 20, 25, 30]
    assert rates[15] > 10 * rates[10]
    assert raytrain_app.load(tmp_path / "run/final").meta["step"] == 30
