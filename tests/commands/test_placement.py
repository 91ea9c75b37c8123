"""The devices of the dry run's ranks."""

import pytest

from raytrain_app.commands.dry_run.placement import ModelSize, place_ranks
from raytrain_app.config.jobfile import read_job

GB = 10**9


@pytest.mark.parametrize(
    ("gpus", "free_bytes", "devices", "backend"),
    [
        # With AdamW and an EMA, a billion parameters take 20 GB in each rank, and a checkpoint takes 16 GB.
        (8, 1, ("cuda:0", "cuda:1"), "nccl"),
        (1, 40 * GB, ("cuda:0", "cuda:0"), "gloo"),
        (1, 39 * GB, ("cuda:0",), "gloo"),
        (0, 72 * GB, ("cpu", "cpu"), "gloo"),
        (0, 71 * GB, ("cpu",), "gloo"),
    ],
)
def test_two_ranks_are_used_where_they_fit(gpus, free_bytes, devices, backend):
    job = read_job({"task": {"use": "supervised"}, "data": {"sources": [{"path": "rows"}]}})
    size = ModelSize(trained=10**9, frozen=0)
    placement = place_ranks(job, size, gpus=gpus, free_gpu_bytes=free_bytes, free_host_bytes=free_bytes)
    assert placement.devices == devices
    assert placement.backend == backend
    assert bool(placement.why_one_rank) == (len(devices) == 1)
