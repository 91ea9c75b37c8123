"""A witness of every optimiser step in a run's workers. It does not depend on what the run says about itself."""

import ctypes
import functools
import hashlib
import os
import resource
from collections import Counter
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import toys

# A row with this fault code segfaults the process that runs it.
SEGFAULT = 7
_FILE = "updates.txt"


class WitnessedNet(toys.TableNet):
    """Each update appends the process's id and a digest of the new weights to a file in the current folder."""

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
            file.write(f"{os.getpid()} {hashlib.sha256(weights).hexdigest()}\n")

    register_optimizer_step_post_hook(record)


def assert_no_step_was_repeated(folder, steps):
    """A repeated step gives other weights than before, or else the same weights after later ones."""
    digests_by_process = {}
    for line in Path(folder, _FILE).read_text().splitlines():
        process, digest = line.split()
        digests_by_process.setdefault(process, []).append(digest)
    digests = [line.split()[1] for line in Path(folder, _FILE).read_text().splitlines()]
    step_of = {digest: step for step, digest in enumerate(Counter(digests))}
    assert len(step_of) == steps
    steps_in_order = [step_of[digest] for digest in digests]
    assert steps_in_order == sorted(steps_in_order)
    for own_digests in digests_by_process.values():
        assert len(own_digests) == len(set(own_digests))
