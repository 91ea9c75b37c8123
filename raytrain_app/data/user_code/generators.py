"""Lends the global generators of Python, NumPy and torch to the user's code, one sample at a time.

torch is never imported here. If no other code has imported it, nothing can draw from its generator.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.utils.hashing import keyed_hash

# Each of these is mixed into a read key, so that the callers draw independently of each other and of `data.augment`.
DATASET = 1 << 42
TRANSFORM = 1 << 43
LAYOUT = 1 << 44


class Seeds(NamedTuple):
    """One sample's seeds. They differ, because NumPy and torch would draw the same bits from the same seed."""

    python: int
    numpy: int
    torch: int
    # This one seeds the `rng` that a transform is passed.
    own: int


def seeds_for(read_keys: np.ndarray, caller: int) -> list[Seeds]:
    values = keyed_hash(read_keys[:, None], caller, np.arange(len(Seeds._fields)))
    return [Seeds(*row) for row in values.tolist()]


def loaded_torch() -> Any:
    return sys.modules.get("torch")


def seed_generators(seeds: Seeds) -> None:
    random.seed(seeds.python)
    # NumPy takes only 32 bits.
    np.random.seed(seeds.numpy >> 32)
    if torch := loaded_torch():
        # `torch.manual_seed` would seed every GPU too, which is slow.
        torch.default_generator.manual_seed(seeds.torch)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Restores the generators when the block ends, so that a read in the trainer's process leaves no trace.

    torch runs on one thread meanwhile, as in a `DataLoader`'s workers. The rounding of a sum depends on the number of
    threads, and a sample must have the same bits in every process.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := loaded_torch():
            stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            stack.enter_context(torch.enable_grad())
            if (threads := torch.get_num_threads()) > 1:
                stack.callback(torch.set_num_threads, threads)
                torch.set_num_threads(1)
        yield
