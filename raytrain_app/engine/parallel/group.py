"""The ranks of a run, and the small collectives by which they agree."""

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

# Up to this world size, every rank sends its values straight to every other rank.
_MAX_ALL_TO_ALL_WORLD_SIZE = 64
_BROADCAST_BUCKET_BYTES = 250 * 2**20
# Gloo or NCCL lacks each of these types, so they travel as bytes.
_TYPES_SENT_AS_BYTES = {torch.int16, torch.uint16, torch.uint32, torch.uint64}
# The other ranks may have to wait this long while rank 0 saves.
_HOST_GROUP_TIMEOUT = timedelta(hours=2)
_HARDWARE_ERROR = re.compile(
    r"CUDA error: (uncorrectable|unspecified launch failure|unknown error)|GPU is lost|NCCL error"
)


@dataclass(frozen=True)
class RankError:
    """An exception in the form of text, which can be sent to other ranks and keeps no frame or tensor alive."""

    text: str
    exception_type: type[Exception] = RunFailed

    @classmethod
    def from_exception(cls, error: BaseException) -> "RankError":
        """Keeps the type and message of this package's own errors, and the whole traceback of any other."""
        # Diverged is a subclass of RunFailed, so it has to come first.
        for exception_type in (JobError, Diverged, RunFailed):
            if isinstance(error, exception_type):
                return cls(str(error), exception_type)
        text = "".join(traceback.format_exception(error)).rstrip()
        is_network_error = isinstance(error, ConnectionError | TimeoutError | dist.DistError)
        if is_network_error or _HARDWARE_ERROR.search(str(error)):
            return cls(text, ConnectionError)
        return cls(text, RunFailed)

    @property
    def is_transient(self) -> bool:
        """Whether the hardware or the network failed, so that a restart may help."""
        return self.exception_type is ConnectionError

    def to_exception(self, heading: str = "") -> Exception:
        """Returns an exception to raise. A JobError gets no heading, because it is about the job and not a rank."""
        if self.exception_type is JobError:
            return JobError(self.text)
        return self.exception_type(heading + self.text)


class Group:
    """The default process group, or a world of one rank if there is none. Every rank must call each method.

    All collectives but `broadcast` run over gloo on the host, even when the gradients travel over NCCL. They therefore
    never wait for a device.
    """

    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.world_size = dist.get_world_size() if is_distributed else 1
        # This is the time spent waiting for other ranks. The meter reads it and resets it.
        self.wait_seconds = 0.0
        # To torch.distributed, None means the default group.
        self._host_group: Any = None
        if self.world_size > 1 and dist.get_backend() != "gloo":
            self._host_group = dist.new_group(backend="gloo", timeout=_HOST_GROUP_TIMEOUT)

    def all_reduce(self, values: ArrayLike) -> np.ndarray:
        """Returns the sum of the ranks' values, in float64."""
        sums = np.array(values, np.float64)
        if self.world_size == 1:
            return sums
        start = time.perf_counter()
        if self.world_size <= _MAX_ALL_TO_ALL_WORLD_SIZE:
            # This takes one exchange. Gloo's all-reduce takes several, and five times as long.
            outgoing = torch.from_numpy(np.stack([sums] * self.world_size))
            incoming = torch.empty_like(outgoing)
            dist.all_to_all_single(incoming, outgoing, group=self._host_group)
            sums = incoming.numpy().sum(axis=0)
        else:
            dist.all_reduce(torch.from_numpy(sums), group=self._host_group)
        self.wait_seconds += time.perf_counter() - start
        return sums

    def all_reduce_coalesced(self, *vectors: Any) -> list[np.ndarray]:
        """Returns the sum over the ranks of each vector, and takes only one collective for them all."""
        flat_sums = self.all_reduce(np.concatenate(vectors))
        sums = []
        start = 0
        for vector in vectors:
            end = start + len(vector)
            sums.append(flat_sums[start:end])
            start = end
        return sums

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is true on any rank."""
        return bool(self.all_reduce([flag]).any())

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's value. It pickles them, which is too slow for a healthy step."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0. Any other rank gets a list of just its own value."""
        if self.rank != 0:
            dist.gather_object(value, dst=0, group=self._host_group)
            return [value]
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.gather_object(value, values, dst=0, group=self._host_group)
        return values

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrites the tensors on every rank with those of the rank `source`."""
        if self.world_size == 1 or not tensors:
            return
        messages = [_as_bytes(tensor) if tensor.dtype in _TYPES_SENT_AS_BYTES else tensor for tensor in tensors]
        # DDP uses this helper too. It takes one collective for each dtype, and not one for each tensor.
        world: Any = dist.group.WORLD
        dist._broadcast_coalesced(world, messages, _BROADCAST_BUCKET_BYTES, source)

    def raise_if_any_failed(self, failure: RankError | None, when: str) -> None:
        """If any ranks pass a failure, raises the lowest rank's on all ranks. `when` goes into the message."""
        for rank, rank_failure in enumerate(self.all_gather_object(failure)):
            if rank_failure is not None:
                raise rank_failure.to_exception(f"Rank {rank} failed {when}:\n")

    @contextmanager
    def sync_errors(self, when: str) -> Iterator[None]:
        """Raises on all ranks an exception that the body raises on any.

        The body must run no collective, because a rank that had already failed would never join it.
        """
        failure = None
        try:
            yield
        except Exception as error:
            failure = RankError.from_exception(error)
        self.raise_if_any_failed(failure, when)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Returns a view of the same memory. The new last axis lets a scalar or a transposed tensor be viewed too."""
    return tensor.unsqueeze(-1).view(torch.uint8)
