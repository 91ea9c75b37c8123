"""Decides on how many ranks and on which devices the dry run takes place."""

from dataclasses import dataclass

import torch

from raytrain_app.config.schema import Job, Scaling
from raytrain_app.engine.state_fit import host_bytes
from raytrain_app.engine.state_size import StateSize, format_bytes

_USUAL_RANKS = 2


@dataclass(frozen=True)
class Placement:
    # This has an entry for each rank.
    devices: tuple[str, ...]
    # If there is only one rank, this is the reason.
    why_one_rank: str = ""

    @property
    def world_size(self) -> int:
        return len(self.devices)

    @property
    def shares_gpu(self) -> bool:
        return self.devices.count("cuda:0") > 1

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on the same GPU."""
        return "nccl" if len(set(self.devices)) > 1 else "gloo"


def usable_gpus(job: Job) -> int:
    return 0 if job.scaling.gpu is False else torch.cuda.device_count()


def worker_range(scaling: Scaling, gpus: int) -> tuple[int, int]:
    """Returns the fewest and the most workers. What `auto` stands for on a cluster is not known, so it starts at 1."""
    if isinstance(scaling.workers, list):
        return min(scaling.workers), max(scaling.workers)
    if scaling.workers == "auto":
        return 1, gpus or scaling.cpu_workers
    return scaling.workers, scaling.workers


def most_ranks(job: Job, gpus: int) -> int:
    """A sharded state may need more than two GPUs."""
    _, most_workers = worker_range(job.scaling, gpus)
    return _USUAL_RANKS if job.scaling.shard == "none" else max(_USUAL_RANKS, min(gpus, most_workers))


def place_ranks(job: Job, size: StateSize, *, gpus: int, free_gpu_bytes: int, free_host_bytes: int | None) -> Placement:
    """Returns two ranks, unless their states plainly do not fit. Activations are not counted."""
    shard = job.scaling.shard
    if gpus > 1:
        # Half of each GPU is left for the activations, if there are enough of them.
        counts = range(_USUAL_RANKS, most_ranks(job, gpus) + 1)
        count = next((count for count in counts if 2 * size.peak_bytes(shard, count) <= free_gpu_bytes), counts[-1])
        return Placement(tuple(f"cuda:{index}" for index in range(count)))

    needed_bytes = _USUAL_RANKS * size.peak_bytes(shard, _USUAL_RANKS)
    free_bytes: int | None
    if gpus == 1:
        device = "cuda:0"
        free_bytes = free_gpu_bytes
    else:
        device = "cpu"
        # While they save, the ranks together hold a copy of the state.
        needed_bytes += size.checkpoint_bytes(has_base=job.finetune.is_active)
        free_bytes = free_host_bytes
    if free_bytes is None or needed_bytes <= free_bytes:
        return Placement((device,) * _USUAL_RANKS)
    reason = f"two ranks need over {format_bytes(needed_bytes)} on {device}, and {format_bytes(free_bytes)} are free"
    return Placement((device,), why_one_rank=reason)


def free_host_bytes() -> int | None:
    return host_bytes("MemAvailable")
