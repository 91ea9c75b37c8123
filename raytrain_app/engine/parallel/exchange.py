"""Gives every rank the values that each of the others has written, in a few large all-gathers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain_app.engine.parallel.group import Group, lost_peer_errors

# One all-gather brings a rank this much, from all ranks together. DDP's buckets have the same size.
_BUCKET_BYTES = 25 * 2**20
# Each rank's part of the buffer begins at a multiple of this, because NCCL is faster on aligned memory.
_ALIGNMENT_BYTES = 256


class _Copies(NamedTuple):
    """Pairs of byte vectors: one in a tensor, and its place in the buffer."""

    in_tensors: list[Tensor]
    in_buffer: list[Tensor]


class _Bucket(NamedTuple):
    outgoing: _Copies
    incoming: _Copies


class Exchange:
    """Takes each rank's tensors as one stream of bytes. Every all-gather carries the next part of all streams.

    The buffer is allocated by `plan`, so `run` cannot run out of memory after the weights have changed.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buffer = torch.empty(0, 0, dtype=torch.uint8)
        self._buckets: list[_Bucket] = []

    def plan(self, parts_by_rank: Sequence[Sequence[Tensor]]) -> None:
        """Takes the views that each rank writes to. Each must fill one range of memory, in the same order on all."""
        streams = [[_as_byte_vector(part) for part in parts if part.numel()] for parts in parts_by_rank]
        longest = max(sum(map(len, stream)) for stream in streams)
        self._buckets = []
        if not longest:
            return
        bucket_count = _divide_up(longest * len(streams), _BUCKET_BYTES)
        width = _divide_up(longest, bucket_count * _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        if self._buffer.shape != (len(streams), width):
            self._buffer = next(part for stream in streams for part in stream).new_zeros(len(streams), width)
        self._buckets = [_Bucket(_Copies([], []), _Copies([], [])) for _ in range(_divide_up(longest, width))]
        for rank, stream in enumerate(streams):
            self._place(stream, rank)

    def run(self) -> None:
        """Every rank must call it. On a GPU, it only queues its work."""
        for bucket in self._buckets:
            if bucket.outgoing.in_tensors:
                torch._foreach_copy_(bucket.outgoing.in_buffer, bucket.outgoing.in_tensors)
            with lost_peer_errors():
                _all_gather(self._buffer.view(-1), self._buffer[self._group.rank])
            if bucket.incoming.in_tensors:
                torch._foreach_copy_(bucket.incoming.in_tensors, bucket.incoming.in_buffer)

    def _place(self, stream: list[Tensor], rank: int) -> None:
        """Cuts a rank's tensors where a bucket ends, and adds each piece to its bucket."""
        row = self._buffer[rank]
        position = 0
        for remainder in stream:
            while len(remainder):
                number, offset = divmod(position, len(row))
                length = min(len(remainder), len(row) - offset)
                bucket = self._buckets[number]
                copies = bucket.outgoing if rank == self._group.rank else bucket.incoming
                copies.in_tensors.append(remainder[:length])
                copies.in_buffer.append(row[offset : offset + length])
                remainder = remainder[length:]
                position += length


# torch 2.13 has renamed this function, and warns of the earlier name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def _as_byte_vector(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
