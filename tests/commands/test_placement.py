"""The devices of the dry run's ranks."""

import pytest
import torch
from torch import nn

from raytrain_app.commands.dry_run.placement import place_ranks
from raytrain_app.config.jobfile import read_job
from raytrain_app.engine.state_size import StateSize

GB = 10**9


@pytest.mark.parametrize(
    ("gpus", "free_bytes", "shard", "devices", "backend"),
    [
        # With AdamW and an EMA, a billion parameters take 20 GB in each rank, and a checkpoint takes 16 GB.
        (8, 1, "none", ("cuda:0", "cuda:1"), "nccl"),
        (1, 40 * GB, "none", ("cuda:0", "cuda:0"), "gloo"),
        (1, 39 * GB, "none", ("cuda:0",), "gloo"),
        (0, 56 * GB, "none", ("cpu", "cpu"), "gloo"),
        (0, 55 * GB, "none", ("cpu",), "gloo"),
        (1, 21 * GB, "full", ("cuda:0", "cuda:0"), "gloo"),
        (8, 11 * GB, "full", ("cuda:0", "cuda:1", "cuda:2", "cuda:3"), "nccl"),
        (3, 1, "full", ("cuda:0", "cuda:1", "cuda:2"), "nccl"),
    ],
)
def test_two_ranks_are_used_where_they_fit(gpus, free_bytes, shard, devices, backend):
    job = read_job({"task": {"use": "supervised"}, "data": {"sources": [{"path": "rows"}]}}, {"scaling.shard": shard})
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1000, 10**4, bias=False) for _ in range(100)))
    size = StateSize.of(model, job, torch.device("cpu"))
    placement = place_ranks(job, size, gpus=gpus, free_gpu_bytes=free_bytes, free_host_bytes=free_bytes)
    assert placement.devices == devices
    assert placement.backend == backend
    assert bool(placement.why_one_rank) == (len(devices) == 1)
