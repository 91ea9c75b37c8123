"""Models for `datasets.table` that pass one step in one process, and go wrong somewhere after it."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from raytrain_app.tasks.supervised import SupervisedTask

# A row whose first feature has this value is one that a model may refuse.
MARKED = 9


class Net(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault
        self.layer = nn.Linear(5, 2)
        self.register_buffer("steps", torch.zeros(()))
        self.shift = 0
        self.register_buffer("offset", torch.zeros(2), persistent=False)

    def forward(self, x):
        self.steps += self.training
        self.offset += 0.01 * self.training
        if self.fault:
            getattr(self, self.fault)(x)
        return self.layer(x) + self.offset + self.shift

    def second_rank(self, x):
        if dist.get_rank() == 1 and self.training:
            raise KeyError("a bug\nof two lines")

    def marked_row(self, x):
        if (x[:, 0] == MARKED).any():
            raise KeyError("a marked row")

    def batch_of_one(self, x):
        if len(x) == 1:
            raise KeyError("a batch of one")

    def after_resume(self, x):
        if self.steps == 4:
            raise KeyError("the fourth step")

    def unsaved_state(self, x):
        self.shift += self.training

    def mixes_samples(self, x):
        if not Path("no-mixing").exists():
            x -= x.mean(dim=0)

    def segfault(self, x):
        if dist.get_rank() == 1 and self.training:
            ctypes.string_at(0)

    def exit(self, x):
        if dist.get_rank() == 1 and self.training:
            os._exit(3)

    def hang(self, x):
        if dist.get_rank() == 1 and self.training:
            child = subprocess.Popen(["sleep", "600"])
            Path("pids.partial").write_text(f"{os.getpid()} {child.pid}")
            Path("pids.partial").rename("pids")
            time.sleep(600)


class Forgetful(Net):
    """Counts its calls in extra state that it never takes back, and that no output depends on."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        pass


class UnpicturedTask(SupervisedTask):
    def picture(self, model, samples):
        raise ValueError("no\npicture")


def noisy_dataset():
    print("from Python")
    print("past the redirection", file=sys.__stdout__)
    ctypes.CDLL(None).puts(b"from C")
    return [{"x": [0.0] * 5, "target": [1.0, 2.0]}] * 20


def noisy_net():
    print("from a rank")
    os.write(1, b"from a rank's descriptor\n")
    return Net()
