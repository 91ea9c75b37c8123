"""The control channel: counting failures, and steering a run while the monitor is stuck or the actor is replaced."""

import time
from contextlib import closing

import psutil
import pytest
import ray

from raytrain_app.job.resolver import resolve
from raytrain_app.runfolder.mirror import open_mirror
from raytrain_app.runtime.control import (
    ControlChannel,
    FatalError,
    PreemptionNotice,
    StopRequest,
    WorkerGroupState,
    WorkersFailed,
    WorkersStarted,
)
from raytrain_app.runtime.monitor.actor import start_monitor
from raytrain_app.telemetry.wandb_sink import WandbRun
from raytrain_app.utils.storage import Location
from tests.support import datasets
from tests.support.jobs import table_job

FAILURE = WorkersFailed(rank=1, detail="its process or its node died")


def state_after(*events):
    state = WorkerGroupState()
    for event in events:
        state.apply(event)
    return state


@pytest.mark.parametrize(
    ("events", "failure_count", "has_failed"),
    [
        pytest.param([WorkersStarted("a")], 0, False, id="healthy"),
        pytest.param([FAILURE], 1, True, id="before the first attempt"),
        pytest.param([WorkersStarted("a"), FAILURE, FAILURE], 1, True, id="noticed twice"),
        pytest.param([WorkersStarted("a"), FAILURE, WorkersStarted("b")], 1, False, id="restarted"),
        pytest.param([WorkersStarted("a"), FAILURE, WorkersStarted("b"), FAILURE], 2, True, id="two attempts"),
        pytest.param([WorkersStarted("a"), FAILURE, WorkersStarted("a"), FAILURE], 1, True, id="announced again"),
        pytest.param([WorkersStarted("a"), PreemptionNotice([1]), FAILURE], 0, True, id="preempted"),
        pytest.param(
            [WorkersStarted("a"), PreemptionNotice([1]), FAILURE, WorkersStarted("b"), FAILURE],
            1,
            True,
            id="a notice excuses one attempt",
        ),
    ],
)
def test_each_attempt_counts_as_one_failure_at_most(events, failure_count, has_failed):
    state = state_after(*events)
    assert (state.failure_count, state.has_failed) == (failure_count, has_failed)


def test_the_first_fatal_error_is_the_cause():
    assert state_after(FatalError("out of memory"), FatalError("a peer has gone")).fatal_error == "out of memory"


def process_of(actor):
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: psutil.Process().pid), timeout=60))


def wait_until(control, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        control.poll(timeout_s=0.05)


@pytest.mark.ray
def test_failures_and_stops_get_through_a_stuck_monitor_and_a_killed_control_actor(cluster, tmp_path):
    job = resolve(table_job(datasets.table(tmp_path / "t.parquet"), {"wandb.mode": "disabled"}))
    with open_mirror(Location.of(tmp_path)) as mirror:
        wandb = WandbRun.from_job(job.config, "id", epochs=1)
        monitor = start_monitor(mirror, job.metric_schema(), wandb, job.config.ofu)
    monitor_process = process_of(monitor)
    monitor_process.suspend()
    try:
        with closing(ControlChannel(monitor)) as control:
            workers = control.workers
            first_attempt = StopRequest(control.actor, "first")
            wait_until(control, lambda: workers.attempt_id == "first")
            control.actor.post.remote(FAILURE)
            wait_until(control, lambda: workers.has_failed)
            control.request_stop()
            wait_until(control, first_attempt.is_set)

            second_attempt = StopRequest(control.actor, "second")
            wait_until(control, lambda: workers.attempt_id == "second")
            killed_process = process_of(control.actor)
            killed_process.kill()
            assert process_of(control.actor).pid != killed_process.pid
            assert not second_attempt.is_set(), "Only the first attempt was asked to stop."
            control.request_stop()
            wait_until(control, second_attempt.is_set)
            assert (workers.attempt_id, workers.failure_count, workers.has_failed) == ("second", 1, False)
    finally:
        monitor_process.resume()
        ray.kill(monitor)
