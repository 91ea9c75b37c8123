"""The control channel, while its actor is replaced."""

import time
from contextlib import closing

import psutil
import pytest
import ray

from raytrain_app.runtime.control import ControlChannel, StatusChanged, WorkerFailed


def process_of(actor):
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: psutil.Process().pid), timeout=60))


def next_events(control):
    deadline = time.monotonic() + 60
    while not (events := control.take_events()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return events


@pytest.mark.ray
def test_events_get_through_after_the_control_actor_is_killed(cluster):
    with closing(ControlChannel()) as control:
        control.actor.post.remote(StatusChanged("a"), StatusChanged("b"))
        assert next_events(control) == [StatusChanged("a"), StatusChanged("b")]

        killed_process = process_of(control.actor)
        killed_process.kill()
        control.actor.post.remote(WorkerFailed("a", "no progress"))
        assert next_events(control) == [WorkerFailed("a", "no progress")]
        assert process_of(control.actor).pid != killed_process.pid
