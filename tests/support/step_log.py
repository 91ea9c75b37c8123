"""Logs the time of every optimiser step from inside a worker, to one file for each host."""

import socket
import time
from functools import cache
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


@cache
def log_steps(folder):
    """A model's factory calls this. Later calls in the same process do nothing."""

    def log_step(*_):
        with Path(folder, f"{socket.gethostname()}.steps").open("a") as file:
            file.write(f"{time.time()}\n")

    register_optimizer_step_post_hook(log_step)


def step_times(folder, hostname):
    path = Path(folder, f"{hostname}.steps")
    if not path.exists():
        return []
    *whole_lines, _ = path.read_text().split("\n")
    return [float(line) for line in whole_lines]


def table_net(folder, **arguments):
    from tests.support.toys import TableNet

    log_steps(folder)
    return TableNet(**arguments)
