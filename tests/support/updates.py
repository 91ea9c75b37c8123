"""A witness of every optimiser step in a run's workers. It does not depend on what the run says about itself."""

import ctypes
import functools
import hashlib
import os
import resource
from pathlib import Path
from typing import NamedTuple

import psutil
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import toys

# A row with this fault code segfaults the process that runs it.
SEGFAULT = 7
_FILE = "updates.txt"


class _Update(NamedTuple):
    pid: str
    rank: str
    digest: str


class WitnessedNet(toys.TableNet):
    """Each update appends the process's id, its rank and a digest of the weights to a file in the current folder."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        _witness_updates()

    def forward(self, x, timestep=None):
        if (x[:, 0] == SEGFAULT).any():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        return super().forward(x, timestep)


@functools.cache
def _witness_updates():
    def record(optimizer, *_):
        weights = b"".join(weight.detach().numpy().tobytes() for weight in optimizer.param_groups[0]["params"])
        with open(_FILE, "a") as file:
            file.write(f"{os.getpid()} {os.environ['RANK']} {hashlib.sha256(weights).hexdigest()}\n")

    register_optimizer_step_post_hook(record)


def process_of_rank(folder, rank):
    """Returns the process that last made an update as this rank."""
    pids = [update.pid for update in _read_updates(folder) if update.rank == str(rank)]
    return psutil.Process(int(pids[-1]))


def has_both_ranks_updating(folder):
    """Returns whether the last two updates are one step's, by ranks 0 and 1."""
    last_updates = _read_updates(folder)[-2:]
    return {update.rank for update in last_updates} == {"0", "1"} and len({each.digest for each in last_updates}) == 1


def assert_no_step_was_repeated(folder, steps):
    """A repeated step would give other weights than the first time, or the same weights again on the same rank."""
    updates = _read_updates(folder)
    assert len({update.digest for update in updates}) == steps
    assert len({(update.rank, update.digest) for update in updates}) == len(updates)


def _read_updates(folder):
    return [_Update(*line.split()) for line in Path(folder, _FILE).read_text().splitlines()]
