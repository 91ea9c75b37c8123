"""The watchdog tells a hung rank from a waiting one, and a slow save from a hang. These run on gloo ranks."""

import time
from functools import partial

import pytest

from raytrain_app.runtime.worker import watchdog
from tests.support import datasets
from tests.support.jobs import run_engine, table_job
from tests.support.ranks import Killed

pytestmark = pytest.mark.slow
TIMEOUT_S = 2.0


def watch(io, answer_file):
    """Starts a watchdog that writes down whether it took its own rank for the culprit."""
    dog = watchdog.Watchdog(TIMEOUT_S, on_hang=lambda is_culprit: answer_file.write_text(str(is_culprit)))
    load_batches = io.batches
    io.batches = lambda steps_taken: dog.track(load_batches(steps_taken))


@pytest.mark.parametrize("phase", ["forward", "validation"])
def test_a_rank_that_waits_for_a_hung_one_does_not_blame_itself(tmp_path, phase):
    def prepare(trainer, io, rank):
        watchdog._PEER_GRACE_S = 0.1
        # The hung rank has no watchdog here, so that the waiting rank's own must speak.
        if rank == 0:
            watch(io, tmp_path / "is_culprit")
        else:
            trainer.state.model.register_forward_hook(partial(hang_in_phase, trainer))

    def hang_in_phase(trainer, model, inputs, output):
        if trainer.state.step > 3 and model.training == (phase == "forward"):
            while not (tmp_path / "is_culprit").exists():
                time.sleep(0.05)
            time.sleep(0.5)

    job = table_job(datasets.table(tmp_path / "t.parquet"))
    results = run_engine(job, tmp_path / "run", world_size=2, prepare=prepare, may_fail=True)
    assert isinstance(results[0], Killed)
    assert (tmp_path / "is_culprit").read_text() == "False"


def test_a_hung_rank_blames_itself(tmp_path):
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"guard.faults": [{"kind": "hang", "step": 5}]})
    (result,) = run_engine(
        job, tmp_path / "run", prepare=lambda trainer, io, rank: watch(io, tmp_path / "is_culprit"), may_fail=True
    )
    assert isinstance(result, Killed)
    assert (tmp_path / "is_culprit").read_text() == "True"


def test_a_save_that_outlasts_the_timeout_is_no_hang(tmp_path):
    def prepare(trainer, io, rank):
        watch(io, tmp_path / "is_culprit")
        io.flush_metrics = lambda step: time.sleep(2 * TIMEOUT_S)

    job = table_job(datasets.table(tmp_path / "t.parquet"))
    assert run_engine(job, tmp_path / "run", prepare=prepare) == [True]
    assert not (tmp_path / "is_culprit").exists()


def test_a_probe_that_outlasts_the_timeout_is_no_hang(tmp_path):
    def prepare(trainer, io, rank):
        watch(io, tmp_path / "is_culprit")
        trainer.task_runner.task.model_notes = lambda model, samples: time.sleep(2 * TIMEOUT_S) or []

    job = table_job(datasets.table(tmp_path / "t.parquet"))
    assert run_engine(job, tmp_path / "run", prepare=prepare) == [True]
    assert not (tmp_path / "is_culprit").exists()
