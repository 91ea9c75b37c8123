"""A log of every optimiser step in a run's workers. It does not depend on what the run says about itself."""

import functools
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from raytrain_app.models.policy import Inputs, PolicyNetwork


class Update(NamedTuple):
    time: float
    pid: int
    rank: int
    world_size: int
    # This is the optimiser's own count of its steps.
    number: int


def policy(embodiments: dict[str, tuple[int, int]], horizon: int, inputs: Inputs, log: str) -> PolicyNetwork:
    """Returns the default policy, and makes this process append each of AdamW's steps to the file `log`."""
    _log_updates(log)
    return PolicyNetwork(embodiments, horizon, inputs)


@functools.cache
def _log_updates(path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def append(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        number = max(int(state["step"]) for state in optimizer.state.values())
        line = f"{time.time()} {os.getpid()} {os.environ['RANK']} {os.environ['WORLD_SIZE']} {number}\n"
        os.write(descriptor, line.encode())

    register_optimizer_step_post_hook(append)


class UpdateLog:
    """Follows the file that the workers append to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._updates: list[Update] = []
        path.touch()

    def read(self) -> list[Update]:
        """Returns all updates so far, in the order in which they were made."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines + newline)
        for line in whole_lines.splitlines():
            at, *counts = line.split()
            self._updates.append(Update(float(at), *map(int, counts)))
        return self._updates
