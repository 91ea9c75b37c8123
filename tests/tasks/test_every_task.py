"""What the engine promises holds for each shipped job."""

from pathlib import Path

import pytest

from raytrain_app.config.jobfile import read_job
from tests.support import toys
from tests.support.jobs import exported, lines, run_engine, steady_metrics
from tests.support.ranks import Killed

JOBS = Path(__file__).parents[2] / "jobs"
NAMES = ["demo", "supervised", "diffusion", "causal_lm", "own_task"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))

    def job(name, overrides):
        data = {"data.sources.0.args.rows": 90} if name != "demo" else {"data.validation": 0.001}
        common = {"data.cache": cache, "train.batch_size": 12, "task.model_args.width": 16}
        return read_job(JOBS / f"{name}.yaml", common | data | overrides)

    return job


@pytest.mark.parametrize("name", NAMES)
def test_the_chaos_script_and_a_resume(small, tmp_path, name):
    script = [
        fault.model_dump() | {"step": 6 + fault.step // 50} for fault in read_job(JOBS / "chaos.yaml").guard.faults
    ]
    script[-2]["step"] = 14  # the spike, once there are enough norms to judge it by
    settings = {"train.steps": 16, "checkpoint.every": 4, "guard.spike_factor": 20}
    job = small(name, settings | {"guard.faults": script})
    assert isinstance(run_engine(job, tmp_path / "cut", 2, may_fail=True)[1], Killed)
    run_engine(job, tmp_path / "cut", 2)
    run_engine(small(name, settings | {"guard.faults": script[:-1]}), tmp_path / "whole", 2)
    toys.assert_identical(exported(tmp_path / "cut"), exported(tmp_path / "whole"))
    assert steady_metrics(tmp_path / "cut") == [pytest.approx(row, 1e-12) for row in steady_metrics(tmp_path / "whole")]
    last = lines(tmp_path / "cut/metrics.jsonl")[-1]
    assert (last["train/updates"], last["guard/samples_dropped"], last["guard_retried/oom"]) == (16, 5, 3)


@pytest.mark.parametrize("name", NAMES)
def test_validation_does_not_depend_on_batch_size_or_workers(small, tmp_path, name):
    figures = []
    for world_size, batch_size in ((1, 64), (2, 5)):
        run_engine(
            small(name, {"train.steps": 1, "optim.lr": 1e-20, "train.batch_size": batch_size}),
            tmp_path / str(world_size),
            world_size,
        )
        figures.append(
            {k: v for k, v in lines(tmp_path / str(world_size) / "metrics.jsonl")[-1].items() if k.startswith("val")}
        )
    assert figures[0] == pytest.approx(figures[1], 1e-5) and figures[0]["val/samples"] >= 9


def test_the_example_task_is_short():
    assert len((JOBS / "own_task.py").read_text().splitlines()) < 60
