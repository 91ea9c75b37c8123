"""An elastic run that restarts waits for the room that it had, but not for ever."""

import io
import threading
from contextlib import closing

import pytest
import ray

from raytrain_app.runtime.cluster.demand import ResourceDemand
from raytrain_app.runtime.cluster.worker_nodes import WorkerNodes
from raytrain_app.runtime.driver import room as room_module
from raytrain_app.runtime.driver.room import Room
from raytrain_app.telemetry.console import Console
from tests.support.commands import wait_until

pytestmark = pytest.mark.ray
DEMAND = ResourceDemand(min_workers=1, max_workers=2, cpus_per_worker=1, use_gpu=False, is_local_cluster=False)


@pytest.fixture
def nodes(cluster):
    cluster.resize(2)
    with closing(WorkerNodes(is_local_cluster=False)) as nodes:
        yield nodes


@pytest.fixture
def room(nodes):
    """A run's room, after it has been granted two workers for its first fit."""
    room = Room(DEMAND, nodes, Console(io.StringIO()), timeout_s=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(room_module, "_WAIT_FOR_MORE_ROOM_S", 60)
        assert room.wait_for_workers(should_stop=bool) == 2
    return room


def take_one_cpu():
    group = ray.util.placement_group([{"CPU": 1}])
    wait_until(lambda: ray.util.placement_group_table(group)["state"] == "CREATED")
    return group


@pytest.mark.parametrize("did_workers_start", [True, False])
def test_the_next_fit_waits_for_room_that_comes_back_late(cluster, nodes, room, did_workers_start):
    node_ids = [node.node_id for node in cluster.resize(2)]
    for node_id in node_ids:
        nodes.watch(node_id)
    wait_until(lambda: not nodes.lost() and all(map(nodes.answers, node_ids)))

    room.end_fit(node_ids if did_workers_start else [])
    threading.Timer(3, ray.util.remove_placement_group, [take_one_cpu()]).start()
    assert room.wait_for_workers(should_stop=bool) == 2


def test_it_goes_on_with_fewer_workers_if_another_job_keeps_the_room(cluster, room, monkeypatch):
    monkeypatch.setattr(room_module, "_WAIT_FOR_OWN_ROOM_S", 2)
    room.end_fit([])
    other_job = take_one_cpu()
    try:
        assert room.wait_for_workers(should_stop=bool) == 1
    finally:
        ray.util.remove_placement_group(other_job)
    cluster.assert_no_placement_group_is_left()
