"""Training while checkpoints and exports cannot be stored."""

import errno
import os
import threading

import pytest
import torch
import torch.distributed as dist

from raytrain_app.config.schema import Checkpoint
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.checkpoint.writer import BackgroundWriter, Write
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import RunFailed
from raytrain_app.utils.storage import Location
from tests.engine.checkpoint.test_resume import saved_steps
from tests.support import datasets, toys
from tests.support.jobs import SGD, exported, lines, plain_table_loop, run_engine, steady_metrics, table_job
from tests.support.ranks import on_ranks

OOM = {"kind": "oom", "step": 6, "rank": 1, "above": 3}


def outage_job(folder, overrides=None):
    table = datasets.table(folder / "t.parquet", rows=107, codes={5: toys.NAN_GRAD, 50: toys.NAN_INPUT})
    settings = {"train.steps": 12, "train.validate_every": 2, "checkpoint.every": 2, "guard.faults": [OOM]}
    return table_job(table, SGD | settings | (overrides or {}))


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def assert_trained_cleanly(folder, job):
    weights = {key.removeprefix("model/"): value for key, value in exported(folder).items() if key.startswith("model/")}
    toys.assert_close(weights, plain_table_loop(job))


@pytest.mark.slow
def test_a_full_disk_holds_up_no_step_and_changes_nothing(tmp_path):
    def fill_until_last_step(trainer, io, rank):
        fsync = os.fsync
        send = io.send_metrics

        def send_metrics(metrics):
            send(metrics)
            assert metrics.step != 12 or saved_steps(run) in ([], [2])
            # A step that waited for the disk would wait for ever.
            os.fsync = no_space if 4 <= metrics.step < 12 else fsync

        io.send_metrics = send_metrics

    job = outage_job(tmp_path, {"checkpoint.keep": 9})
    run = tmp_path / "run"
    run_engine(job, run, 2, fill_until_last_step, deadline=60)
    run_engine(job, tmp_path / "undisturbed", 2)

    assert_trained_cleanly(run, job)
    toys.assert_identical(exported(run, "best"), exported(tmp_path / "undisturbed", "best"))
    assert steady_metrics(run) == steady_metrics(tmp_path / "undisturbed")
    assert saved_steps(run)[-1] == 12
    (outage,) = [incident for incident in lines(run / "incidents.jsonl") if incident["kind"] == "storage"]
    assert "No space left on device" in outage["detail"]
    assert "The storage is back" in (run / "messages.txt").read_text()
    assert not [*run.rglob("*.partial"), *run.glob(".*.new")]


@pytest.mark.slow
def test_a_scripted_outage_that_lasts_too_long_fails_the_run_only_once(tmp_path):
    faults = [OOM, {"kind": "storage", "step": 5, "seconds": 1000}]
    job = outage_job(tmp_path, {"guard.faults": faults, "run.storage_timeout_s": 0.2})
    for result in run_engine(job, tmp_path / "run", 2, may_fail=True, deadline=60):
        assert result.type is RunFailed
        assert "scripted in guard.faults" in result.message
        assert "0.2 s (run.storage_timeout_s)" in result.message
    assert max(saved_steps(tmp_path / "run")) <= 4

    run_engine(job, tmp_path / "run", 1, deadline=60)
    assert_trained_cleanly(tmp_path / "run", job)
    assert [incident["kind"] for incident in lines(tmp_path / "run/incidents.jsonl")].count("storage") == 1


@pytest.mark.slow
def test_the_next_rank_zero_stores_the_export_that_the_last_one_could_not(tmp_path):
    export = Export({"model": {"weight": torch.arange(3.0)}}, {"step": 7})

    def swap_ranks_in_an_outage(rank):
        group = Group()
        saver = Saver(
            {},
            settings=Checkpoint(),
            io=TrainerIO(lambda step: [], folder=Location.of(tmp_path / "run")),
            group=group,
            check_before_saving=lambda: None,
            storage_timeout_s=60,
            check_storage=no_space if rank == 0 else lambda: None,
        )
        saver.export("best", lambda: export)
        was_stored = (tmp_path / "run/best").exists()
        group.detach()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 2), rank=1 - rank, world_size=2)
        group.attach()
        saver.regroup()
        saver.wait()
        return was_stored, saver.wait_briefly(10)

    assert on_ranks(2, swap_ranks_in_an_outage, deadline=60) == [(False, True)] * 2
    assert exported(tmp_path / "run", "best")["model/weight"].tolist() == [0, 1, 2]


def test_only_the_newest_write_waits_and_a_checkpoint_follows_its_export():
    is_back = threading.Event()
    written = []
    reports = []

    def write(name, step):
        def run(check_wanted):
            if not is_back.is_set():
                no_space()
            written.append((name, step))

        return Write(name=name, description=name, run=run, size=0, goes_last=name == "checkpoint")

    writer = BackgroundWriter(timeout_s=60, report=reports.append)
    for name, step in [("checkpoint", 1), ("best", 2), ("checkpoint", 2), ("best", 3), ("checkpoint", 3)]:
        writer.submit(write(name, step))
        writer.wait_while_healthy()
    assert not writer.wait_briefly(0)
    is_back.set()
    writer.wait()
    assert written == [("best", 3), ("checkpoint", 3)]
    assert reports == ["Cannot write checkpoint: [Errno 28] No space left on device", None]
