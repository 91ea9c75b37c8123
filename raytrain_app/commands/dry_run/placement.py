"""Decides on how many ranks and on which devices the dry run takes place."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from raytrain_app.config.optim import Optim
from raytrain_app.config.schema import Job

_GIB = 2**30


@dataclass(frozen=True)
class ModelSize:
    """The numbers of parameters in the model."""

    trained: int
    frozen: int
    # This many of the frozen parameters take two bytes. All other parameters take four.
    narrowed: int = 0
    # Muon updates this many of the trained parameters.
    muon: int = 0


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


def place_ranks(job: Job, size: ModelSize, *, gpus: int, free_gpu_bytes: int, free_host_bytes: int | None) -> Placement:
    """Returns two ranks, unless their weights and optimiser states plainly do not fit. Activations are not counted."""
    ema_copies = 0 if job.train.ema_decay is None else 1
    trained_bytes = 4 * (size.trained * (1 + ema_copies) + _optimizer_values(job.optim, size))
    frozen_bytes = 4 * size.frozen - 2 * size.narrowed
    # The checkpoints of a job that fine-tunes leave out its base.
    checkpoint_bytes = trained_bytes if job.finetune.is_active else trained_bytes + frozen_bytes
    # A user's optimiser is given a copy of the gradients.
    gradient_bytes = 4 * size.trained * (1 if job.optim.is_built_in else 2)
    two_ranks_bytes = 2 * (trained_bytes + frozen_bytes + gradient_bytes)

    free_bytes: int | None
    if gpus > 1:
        return Placement(("cuda:0", "cuda:1"))
    if gpus == 1:
        device = "cuda:0"
        needed_bytes = two_ranks_bytes
        free_bytes = free_gpu_bytes
    else:
        device = "cpu"
        # While rank 0 saves, it also holds a copy of its state and the bytes of the file.
        needed_bytes = two_ranks_bytes + 2 * checkpoint_bytes
        free_bytes = free_host_bytes
    if free_bytes is None or needed_bytes <= free_bytes:
        return Placement((device, device))
    reason = f"two ranks need over {needed_bytes / _GIB:.1f} GiB on {device}, and {free_bytes / _GIB:.1f} GiB are free"
    return Placement((device,), why_one_rank=reason)


def _optimizer_values(optim: Optim, size: ModelSize) -> int:
    """Returns the number of values in the optimiser's state. A user's optimiser is taken to hold as many as AdamW."""
    if optim.name == "sgd":
        return size.trained if optim.turns_on("momentum") else 0
    adamw_copies = 3 if optim.turns_on("amsgrad") else 2
    # Muon keeps one momentum buffer.
    return size.muon + adamw_copies * (size.trained - size.muon)


def free_host_bytes() -> int | None:
    """Returns the memory that Linux could give, within a container's limit. It is None on other systems."""
    amounts = []
    with suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                _, kibibytes, _ = line.split()
                amounts.append(1024 * int(kibibytes))
    # Without a limit, this file holds the word "max".
    with suppress(OSError, ValueError):
        amounts.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(amounts, default=None)
