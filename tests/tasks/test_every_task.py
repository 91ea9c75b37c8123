"""Checks that the engine's promises hold for each shipped job."""

from pathlib import Path

import pytest

from raytrain_app.config.jobfile import read_job
from tests.support import toys
from tests.support.jobs import exported, lines, run_engine, steady_metrics
from tests.support.ranks import Killed

JOBS = Path(__file__).parents[2] / "jobs"
JOB_NAMES = ["demo", "supervised", "diffusion", "causal_lm", "own_task"]


@pytest.fixture(scope="module")
def small_job(tmp_path_factory):
    """Returns a function that reads a shipped job, with little data and a narrow model."""
    cache = str(tmp_path_factory.mktemp("cache"))

    def read_small_job(name, overrides):
        defaults = {"data.cache": cache, "train.batch_size": 12, "task.model_args.width": 16}
        if name == "demo":
            defaults["data.validation"] = 0.001
        else:
            defaults["data.sources.0.args.rows"] = 90
        return read_job(JOBS / f"{name}.yaml", defaults | overrides)

    return read_small_job


def chaos_faults():
    """Returns the faults of chaos.yaml, moved into a run of 16 steps. The last is the one that kills a rank."""
    faults = []
    for fault in read_job(JOBS / "chaos.yaml").guard.faults:
        faults.append(fault.model_dump() | {"step": 6 + fault.step // 50})
    # The spike must come late, when there are enough gradient norms to judge it by.
    spike = faults[-2]
    spike["step"] = 14
    return faults


@pytest.mark.parametrize("name", JOB_NAMES)
@pytest.mark.slow
def test_injected_faults_and_a_resume(small_job, tmp_path, name):
    faults = chaos_faults()
    overrides = {"train.steps": 16, "checkpoint.every": 4, "guard.spike_factor": 20}
    resumed = tmp_path / "resumed"
    uninterrupted = tmp_path / "uninterrupted"

    job = small_job(name, overrides | {"guard.faults": faults})
    _, second_rank_result = run_engine(job, resumed, world_size=2, may_fail=True)
    assert isinstance(second_rank_result, Killed)
    run_engine(job, resumed, world_size=2)
    job_without_kill = small_job(name, overrides | {"guard.faults": faults[:-1]})
    run_engine(job_without_kill, uninterrupted, world_size=2)

    toys.assert_identical(exported(resumed), exported(uninterrupted))
    assert steady_metrics(resumed) == [pytest.approx(row, rel=1e-12) for row in steady_metrics(uninterrupted)]
    metrics = lines(resumed / "metrics.jsonl")[-1]
    assert metrics["train/updates"] == 16
    assert metrics["guard/samples_dropped"] == 5
    assert metrics["guard_retried/oom"] == 3


@pytest.mark.parametrize("name", JOB_NAMES)
def test_validation_does_not_depend_on_batch_size_or_workers(small_job, tmp_path, name):
    def validation_metrics(world_size, batch_size):
        # The learning rate is so small that both runs validate the initial weights.
        job = small_job(name, {"train.steps": 1, "optim.lr": 1e-20, "train.batch_size": batch_size})
        folder = tmp_path / str(world_size)
        run_engine(job, folder, world_size)
        metrics = lines(folder / "metrics.jsonl")[-1]
        return {key: value for key, value in metrics.items() if key.startswith("val")}

    on_one_rank = validation_metrics(world_size=1, batch_size=64)
    on_two_ranks = validation_metrics(world_size=2, batch_size=5)
    assert on_one_rank == pytest.approx(on_two_ranks, rel=1e-5)
    assert on_one_rank["val/samples"] >= 9


def test_the_example_task_is_short():
    assert len((JOBS / "own_task.py").read_text().splitlines()) < 60
