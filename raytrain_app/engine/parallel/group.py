"""The ranks of a run, and the small collectives by which they agree."""

import itertools
import re
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from raytrain_app.errors import Diverged, JobError, RunFailed

T = TypeVar("T")
_FEW = 64
_HARDWARE = re.compile(r"CUDA error: (uncorrectable|unspecified launch failure|unknown error)|GPU is lost|NCCL error")


@dataclass(frozen=True)
class RankError:
    """An exception, as text that can cross to the other ranks and holds no frame or tensor alive."""

    text: str
    kind: type[Exception] = RunFailed  # ConnectionError if the hardware or the network failed, so a restart may help

    @classmethod
    def of(cls, error: BaseException) -> "RankError":
        if isinstance(error, JobError | RunFailed):
            return cls(str(error), next(kind for kind in (JobError, Diverged, RunFailed) if isinstance(error, kind)))
        transient = isinstance(error, ConnectionError | TimeoutError | dist.DistError) or _HARDWARE.search(str(error))
        return cls("".join(traceback.format_exception(error)).rstrip(), ConnectionError if transient else RunFailed)

    def error(self, heading: str = "") -> Exception:
        return self.kind(self.text if self.kind is JobError else heading + self.text)


class Group:
    """Votes travel over gloo on the host, also when gradients travel over NCCL, so they never wait for a device."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.waited = 0.0  # seconds spent on other ranks, until the meter takes them
        self._control: Any = None
        if self.size > 1 and dist.get_backend() != "gloo":
            self._control = dist.new_group(backend="gloo", timeout=timedelta(hours=2))  # rank 0 may be saving

    def sum(self, values: ArrayLike) -> np.ndarray:
        result = np.array(values, np.float64)
        if self.size > 1:
            start = time.perf_counter()
            if self.size <= _FEW:  # one exchange, where gloo's all-reduce takes several and five times as long
                copies = torch.from_numpy(np.stack([result] * self.size))
                dist.all_to_all_single(everyone := torch.empty_like(copies), copies, group=self._control)
                result = everyone.numpy().sum(0)
            else:
                dist.all_reduce(torch.from_numpy(result), group=self._control)
            self.waited += time.perf_counter() - start
        return result

    def sums(self, *vectors: Any) -> list[np.ndarray]:
        """Several in one collective."""
        total, ends = self.sum(np.concatenate(vectors)), itertools.accumulate(map(len, vectors), initial=0)
        return [total[start:end] for start, end in itertools.pairwise(ends)]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value. Too slow for a healthy step."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._control)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value, on rank 0. The others get only their own."""
        values = [value] * (self.size if self.rank == 0 else 1)
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, dst=0, group=self._control)
        return values

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        if self.size > 1 and tensors:
            # DDP's own helper: one collective per dtype, not per tensor.
            dist._broadcast_coalesced(dist.group.WORLD, list(tensors), 250 << 20, source)  # type: ignore[arg-type]

    def raise_any(self, failure: RankError | None, when: str) -> None:
        """If any rank has a failure, all raise it."""
        for rank, each in enumerate(self.all_gather_object(failure)):
            if each:
                raise each.error(f"Rank {rank} failed {when}:\n")

    @contextmanager
    def sync_errors(self, when: str) -> Iterator[None]:
        """An exception on one rank is raised on all. The body must hold no collective."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = RankError.of(error)
        self.raise_any(failure, when)
