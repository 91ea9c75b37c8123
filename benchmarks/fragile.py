"""A table with bad rows of every kind, and a model that fails on them as a real one would."""

import ctypes
import random
import resource
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

ROWS = 20_000
# A row's first feature says what is wrong with it. The table has two rows of each bad kind.
SOUND, NAN_INPUT, NAN_LOSS, NAN_GRADIENT, TOO_LARGE, SPIKE, OUTLIER, SEGFAULT = range(8)


def write_table(path: Path, rng: random.Random) -> Path:
    x = np.random.default_rng(rng.getrandbits(32)).normal(size=(ROWS, 5))
    target = np.tanh(x[:, 1:3]) + 0.5 * x[:, 3:]
    kinds = [*range(NAN_INPUT, SEGFAULT + 1)] * 2
    x[:, 0] = SOUND
    x[rng.sample(range(ROWS), len(kinds)), 0] = kinds
    x[x[:, 0] == NAN_INPUT, 2] = np.nan
    x[x[:, 0] == OUTLIER, 2] = 65535
    target[x[:, 0] == SPIKE] = 1e7
    pq.write_table(pa.table({"x": x.tolist(), "target": target.tolist()}), path)
    return path


class FragileNet(nn.Module):
    """Each forward pass sleeps for `pause` seconds, in place of a larger model's work."""

    def __init__(self, pause: float = 0.0) -> None:
        super().__init__()
        self.pause = pause
        self.first = nn.Linear(4, 32)
        self.second = nn.Linear(32, 2)
        # This only keeps statistics for an outlier to spoil. Its output would depend on the number of workers.
        self.statistics = nn.BatchNorm1d(1, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.pause)
        kind = x[:, :1]
        if (kind == TOO_LARGE).any():
            raise torch.OutOfMemoryError("out of memory")
        if (kind == SEGFAULT).any():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        self.statistics(x[:, None, 1:])
        hidden = self.first(x[:, 1:]).tanh() * torch.where(kind == NAN_LOSS, torch.nan, 1.0)
        # The square root of 0 is finite, but its slope is not.
        hidden = hidden + (0 * hidden + (kind != NAN_GRADIENT)).sqrt() - 1
        return self.second(hidden)
