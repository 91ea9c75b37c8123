"""How many loaders a rank uses, and where."""

from collections import Counter

from raytrain_app.data.plan import DataShard
from raytrain_app.runtime.loading.pace import Pace
from raytrain_app.runtime.loading.placement import Node, find_room

NODES = [
    Node("head", {"object_store_memory": 100}, free_cpus=0),
    Node("trains", {"CPU": 16, "GPU": 2, "object_store_memory": 800}, free_cpus=14),
    Node("spare", {"CPU": 5}, free_cpus=5),
    Node("idle gpu", {"CPU": 16, "GPU": 2}, free_cpus=16),
    Node("other run", {"CPU": 8}, free_cpus=6),
]


def test_the_ranks_share_their_own_node_and_the_idle_cpu_nodes():
    rooms = [
        find_room(NODES, own_node_id="trains", cpus=1, usable_cores=16, shard=DataShard(rank, 2)) for rank in range(2)
    ]
    assert [Counter(room.slots) for room in rooms] == [{"trains": 9, "spare": 3}, {"trains": 9, "spare": 2}]
    assert rooms[0].buffer_bytes == 200


def test_a_node_on_which_a_loader_has_failed_is_left_alone():
    room = find_room(NODES, own_node_id="trains", cpus=1, usable_cores=16, shard=DataShard(), avoided={"spare"})
    assert set(room.slots) == {"trains"}


def test_the_loaders_follow_the_usual_times_and_not_a_pause():
    pace = Pace()
    assert pace.loaders_needed() is None
    for seconds in (30, 0.125, 0.125, 0.125, 60):
        pace.record_step(seconds)
    for seconds in (9, 1, 1):
        pace.record_load(batches=4, seconds=seconds)
    # Two loaders would only just keep up.
    assert pace.loaders_needed() == 3
    assert pace.loader_block_batches() == 4
