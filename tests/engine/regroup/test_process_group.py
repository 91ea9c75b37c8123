"""The process group leaves nothing behind, and gives no result once it has been interrupted."""

import gc
import os
import threading
import time
from collections import Counter
from dataclasses import replace
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from raytrain_app.engine.parallel import process_group
from raytrain_app.engine.parallel.group import Group, PeerLost
from tests.engine.regroup.scenarios import ELASTIC
from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.regrouping.coordinator import run_with_kills
from tests.support.regrouping.scenario import Kill


def count_resources(trainer):
    """Counts what a worker holds between two groups."""
    gc.collect()
    process = psutil.Process()
    return {
        "files": process.num_fds(),
        "threads": process.num_threads(),
        "objects": Counter(type(item).__name__ for item in gc.get_objects()),
    }


def test_many_regroups_leak_nothing(tmp_path):
    batches = [toys.make_batch(step, 8) for step in range(12)]
    scenario = replace(ELASTIC, batches=batches, validation=[], sections={"checkpoint": {"every_minutes": None}})
    scenario = replace(scenario, workers=2, steps_alone=0, always_regroups=True, inspect=count_resources)
    kills = [Kill((0, step), 1, slot=1) for step in (2, 6, 9)]

    outcome = run_with_kills(scenario, tmp_path / "run", kills)

    assert outcome.kills == kills
    counts = [inspection for inspection in outcome.inspections[0] if inspection]
    assert len(counts) > 12
    for name in ("files", "threads"):
        assert counts[-1][name] == counts[0][name]
    growth = counts[-1]["objects"] - counts[3]["objects"]
    assert not {"Tensor", "Parameter", "DistributedDataParallel", "ProcessGroup", "function"} & growth.keys()


def test_an_interrupted_rank_joins_no_collective_even_if_its_sockets_stay_open():
    store, address = process_group.serve_store("127.0.0.1")

    def use_groups(rank):
        dist.destroy_process_group()
        results = []
        for name in ("interrupted", "next"):
            current = process_group.ProcessGroup(backend="gloo", store=address, name=name, rank=rank, world_size=2)
            current.open()
            if name == "interrupted":
                dist.barrier()
                with mock.patch.object(process_group, "_shut_down_connections"):
                    current.interrupt()
            try:
                results.append(Group().all_reduce([1]).item())
            except PeerLost:
                results.append(None)
            if name == "interrupted":
                current.close()
                # The thread that interrupts may come late.
                current.interrupt()
        return results

    assert on_ranks(2, use_groups) == [[None, 2], [None, 2]]
    del store


def test_a_rank_that_died_while_waiting_for_the_others_does_not_hold_them_up():
    store, address = process_group.serve_store("127.0.0.1")

    def meet(rank):
        pids = Group().all_gather_object(os.getpid())
        dist.destroy_process_group()
        current = process_group.ProcessGroup(backend="gloo", store=address, name="late", rank=rank, world_size=2)
        if rank == 1:
            threading.Timer(0.5, os._exit, [1]).start()
        else:
            while psutil.pid_exists(pids[1]):
                time.sleep(0.05)
            threading.Timer(0.5, current.interrupt).start()
        current.open()

    # Gloo would wait for the dead rank's connection beyond this deadline.
    survivor, _ = on_ranks(2, meet, may_fail=True, deadline=40)

    assert issubclass(survivor.type, dist.DistError)
    del store


def test_a_broadcast_that_hides_its_failure_as_nccl_does_is_not_trusted():
    def broadcast(rank):
        gloo_beside_nccl = dist.new_group(backend="gloo")
        with mock.patch("raytrain_app.engine.parallel.group.host_group", return_value=gloo_beside_nccl):
            group = Group()
        dist.barrier()
        if rank == 0:
            os._exit(1)
        with mock.patch.object(dist, "_broadcast_coalesced"):
            group.broadcast([torch.zeros(2)])

    _, survivor = on_ranks(2, broadcast, may_fail=True)

    assert survivor.type is PeerLost
