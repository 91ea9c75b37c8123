"""Trains on two hosts that have their own networks, and whose hostnames resolve to 127.0.1.1."""

import pytest

from raytrain_app.runtime.cluster.liveness import SILENT
from tests.support import datasets, toys
from tests.support.hosts import Hosts, reason_to_skip
from tests.support.jobs import SGD, exported, lines, plain_table_loop, table_job
from tests.support.step_log import step_times

pytestmark = pytest.mark.ray
STEPS = 100


def test_two_hosts_meet_and_one_goes_on_without_repeating_a_step_when_the_other_falls_silent(tmp_path):
    if reason := reason_to_skip():
        pytest.skip(reason)
    path = datasets.table(tmp_path / "t.parquet")
    training = SGD | {"train.steps": STEPS, "data.validation": 0}
    settings = {
        "run.name": "run",
        "scaling.workers": [1, 2],
        "wandb.mode": "disabled",
        "task.model": "tests.support.step_log:table_net",
        "task.model_args": {"folder": str(tmp_path), "pause": 0.2},
    }
    with Hosts(2) as hosts:
        head, other = hosts.hosts
        hosts.start_ray(cpus=[1, 1])
        with hosts.train(tmp_path, table_job(path, training | settings)) as command:
            command.until(lambda: len(step_times(tmp_path, other.name)) >= 3)
            hosts.silence(other)
            (tmp_path / "hurry").touch()
            command.ends_with(0)

    run = tmp_path / "runs/run"
    assert len(step_times(tmp_path, head.name)) == STEPS
    assert len(step_times(tmp_path, other.name)) < STEPS
    (incident,) = lines(run / "incidents.jsonl")
    assert SILENT in incident["detail"]
    weights = {name.partition("/")[2]: tensor for name, tensor in exported(run).items()}
    toys.assert_close(weights, plain_table_loop(table_job(path, training)))
