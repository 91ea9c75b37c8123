"""The ranks of a run, and the small collectives by which they agree."""

import re
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.parallel.process_group import host_group, is_interrupted
from raytrain_app.errors import Diverged, JobError, RunFailed, ShardedWrite
from raytrain_app.model_state.slots import overwrite
from raytrain_app.torch_compat import broadcast_coalesced

T = TypeVar("T")

# Up to this world size, every rank sends its values straight to every other rank.
_MAX_ALL_TO_ALL_WORLD_SIZE = 64
_BROADCAST_BUCKET_BYTES = 250 * 2**20
# Gloo and NCCL both have these types. Any other travels as bytes.
_NATIVE_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64}
_HARDWARE_ERROR = re.compile(
    r"CUDA error: (uncorrectable|unspecified launch failure|unknown error)|GPU is lost|NCCL error"
)


class PeerLost(ConnectionError):
    """A collective failed, or another rank has to leave. This rank's state is sound, and it can join a new group."""


@dataclass(frozen=True)
class RankError:
    """An exception in the form of text, which can be sent to other ranks and keeps no frame or tensor alive."""

    text: str
    exception_type: type[Exception] = RunFailed
    # This names the row that raises the exception, if one is known to.
    culprit: str = ""
    # These are the names of a ShardedWrite.
    written_names: tuple[str, ...] = ()

    @classmethod
    def from_exception(cls, error: BaseException) -> "RankError":
        """Keeps the type and message of this package's own errors, and the whole traceback of any other."""
        if isinstance(error, RowFailed):
            return error.failure
        if isinstance(error, ShardedWrite):
            return cls(str(error), JobError, written_names=tuple(error.names))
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
        if self.written_names:
            return ShardedWrite(self.written_names)
        if self.exception_type is JobError:
            return JobError(f"On {self.culprit}: {self.text}" if self.culprit else self.text)
        if self.culprit and not heading:
            return RowFailed(self)
        return self.exception_type(heading + self.text)


class RowFailed(RunFailed):
    """Carries a failure and its culprit to `Group.sync_errors`, which names the culprit in its own heading."""

    def __init__(self, failure: RankError) -> None:
        super().__init__(f"The model failed on {failure.culprit}:\n{failure.text}")
        self.failure = failure


class Group:
    """The default process group, or a world of one rank if there is none. Every rank must call each method.

    All collectives but `broadcast` run over gloo on the host, even when the gradients travel over NCCL. They therefore
    never wait for a device. A collective that fails raises PeerLost.

    Under `shard: full`, a rank that runs the model needs the other ranks' rows. Each collective therefore begins by
    serving the others until all have arrived. `send` and `receive` do not, so they must follow a collective.

    The rank and the world size change when the run regroups, so no other object may keep a copy of them.
    """

    def __init__(self) -> None:
        self.rank = 0
        self.world_size = 1
        # This is the time spent waiting for other ranks. The meter reads it and resets it.
        self.wait_seconds = 0.0
        # To torch.distributed, None means the default group.
        self._host_group: Any = None
        # Under `shard: full`, this serves the other ranks until all of them have called it.
        self.serve_until_idle: Callable[[], None] | None = None
        self.attach()

    def attach(self) -> None:
        """Takes this rank's place in the default process group, if there is one."""
        if not dist.is_available() or not dist.is_initialized():
            return
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        with lost_peer_errors():
            self._host_group = host_group()

    def detach(self) -> None:
        """Becomes a world of one rank, and lets go of the process group."""
        self.rank = 0
        self.world_size = 1
        self._host_group = None
        self.serve_until_idle = None

    def wait_until_idle(self) -> None:
        """Returns once no rank is running the model. It does nothing unless the run has `shard: full`.

        It must come before a rank changes its rows of the weights, and before a collective that is not this class's.
        """
        if self.serve_until_idle is not None:
            self.serve_until_idle()

    def vote(self, ballot: int) -> list[int]:
        """Returns every rank's ballot, which must be below 2**53. It is the one collective that serves nobody first."""
        ballots = np.zeros(self.world_size)
        ballots[self.rank] = ballot
        return self._sum(ballots).astype(np.int64).tolist()

    def all_reduce(self, values: ArrayLike) -> np.ndarray:
        """Returns the sum of the ranks' values, in float64."""
        sums = np.array(values, np.float64)
        if self.world_size == 1:
            return sums
        start = time.perf_counter()
        self.wait_until_idle()
        sums = self._sum(sums)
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
            self.wait_until_idle()
            with lost_peer_errors():
                dist.all_gather_object(values, value, group=self._host_group)
        return values

    def send(self, tensor: Tensor, receivers: Sequence[int]) -> None:
        """Sends a tensor to each of these ranks, which must call `receive`. The other ranks take no part."""
        message = _as_bytes(tensor.detach().cpu().contiguous())
        with lost_peer_errors():
            requests = [dist.isend(message, receiver, group=self._host_group) for receiver in receivers]
            for request in filter(None, requests):
                request.wait()

    def receive(self, shape: torch.Size, dtype: torch.dtype, source: int) -> Tensor:
        """Returns, on the host, the next tensor that `source` sends."""
        tensor = torch.empty(shape, dtype=dtype)
        with lost_peer_errors():
            dist.recv(_as_bytes(tensor), source, group=self._host_group)
        return tensor

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrites the tensors on every rank with those of the rank `source`."""
        if self.world_size == 1 or not tensors:
            return
        self.wait_until_idle()
        messages = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
        messages = [tensor if tensor.dtype in _NATIVE_TYPES else _as_bytes(tensor) for tensor in messages]
        # A tensor may be an expanded view on some ranks only, and such a view cannot be written to.
        expanded = {index: tensor for index, tensor in enumerate(messages) if 0 in tensor.stride()}
        for index, tensor in expanded.items():
            messages[index] = tensor.clone(memory_format=torch.contiguous_format)
        # DDP uses this helper too. It takes one collective for each dtype, and not one for each tensor.
        world: Any = dist.group.WORLD
        with lost_peer_errors():
            broadcast_coalesced(world, messages, _BROADCAST_BUCKET_BYTES, source)
        if self._host_group is not None:
            self._confirm_broadcast(messages[0].device)
        for index, tensor in expanded.items():
            overwrite(tensor, messages[index])

    def raise_if_any_failed(self, failure: RankError | None, when: str) -> None:
        """If any ranks pass a failure, raises the lowest rank's on all ranks. `when` goes into the message."""
        for rank, rank_failure in enumerate(self.all_gather_object(failure)):
            if rank_failure is None:
                continue
            culprit = f", on {rank_failure.culprit}" if rank_failure.culprit else ""
            error = rank_failure.to_exception(f"Rank {rank} failed {when}{culprit}:\n")
            if rank_failure.is_transient and failure is None:
                # Only the ranks whose hardware or network failed need to be replaced.
                raise PeerLost(str(error))
            raise error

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

    def _sum(self, values: np.ndarray) -> np.ndarray:
        if self.world_size > _MAX_ALL_TO_ALL_WORLD_SIZE:
            with lost_peer_errors():
                dist.all_reduce(torch.from_numpy(values), group=self._host_group)
            return values
        # This takes one exchange. Gloo's all-reduce takes several, and five times as long.
        outgoing = torch.from_numpy(values[None].repeat(self.world_size, axis=0))
        incoming = torch.empty_like(outgoing)
        with lost_peer_errors():
            dist.all_to_all_single(incoming, outgoing, group=self._host_group)
        return incoming.numpy().sum(axis=0)

    def _confirm_broadcast(self, device: torch.device) -> None:
        """Raises PeerLost unless NCCL has finished on all ranks. It only queues its work, and hides an abort."""
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        self.all_reduce([0])


@contextmanager
def lost_peer_errors() -> Iterator[None]:
    """Turns the error of a failed collective into PeerLost. Gloo raises a plain RuntimeError."""
    if is_interrupted():
        raise PeerLost("the group has been interrupted")
    try:
        yield
    except RuntimeError as error:
        is_own_fault = is_oom(error) or (not isinstance(error, dist.DistError) and "CUDA error" in str(error))
        if is_own_fault:
            raise
        first_line, _, _ = str(error).partition("\n")
        raise PeerLost(first_line) from None


def _as_bytes(tensor: Tensor) -> Tensor:
    """Returns a view of the same memory. The new last axis lets a scalar or a transposed tensor be viewed too."""
    return tensor.unsqueeze(-1).view(torch.uint8)
