"""Running out of memory: knowing it, recovering from it, and learning what fits."""

import gc
import re
from dataclasses import dataclass

import numpy as np
import torch

# The CPU allocator, cuBLAS and cuDNN all raise a plain RuntimeError.
_MESSAGES = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    r"|_ALLOC_FAILED|could not create a primitive$",
    re.IGNORECASE,
)
_MEMORY_STEPS = 20  # two failures this close together are a pattern
_FIRST_PATIENCE = 200


def is_oom(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_MESSAGES.search(str(error)))


def release(device: torch.device) -> None:
    """Call outside the `except` block: until then the traceback holds the failed graph."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def split(rows: np.ndarray, size: int | None) -> list[np.ndarray]:
    """As few micro-batches as `size` allows, evenly, so that none is a tail of one."""
    if size is None or len(rows) <= size:
        return [rows] if len(rows) else []
    return np.array_split(rows, -(-len(rows) // size))


@dataclass
class MicroBatch:
    """A rank's micro-batch size. None is its whole share."""

    ceiling: int | None
    learnt: int | None = None
    last_failure: int | None = None
    probing: bool = False
    patience: int = _FIRST_PATIENCE
    probe_at: int = 0

    def size(self) -> int | None:
        return self.learnt or self.ceiling

    def failed(self, step: int, smaller: int) -> None:
        """A step ran out of memory, and `smaller` is the size to try instead. A one-off is not remembered."""
        if self.probing or (self.last_failure is not None and step - self.last_failure <= _MEMORY_STEPS):
            self.patience *= 2 if self.probing else 1
            self.learnt, self.probing, self.probe_at = smaller, False, step + self.patience
        self.last_failure = step

    def fitted(self, step: int, share: int) -> None:
        if self.probing:
            self.probing, self.probe_at = False, step + self.patience
        elif self.learnt and step >= self.probe_at:
            self.learnt = 2 * self.learnt if 2 * self.learnt < min(self.ceiling or share, share) else None
            self.probing = True
