"""Moves one unit's weights or gradients between the ranks, once a vote has chosen them. Nothing here allocates.

The `askers` are the ranks that need an all-gather's result, or that have a gradient to add to a reduce-scatter.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain_app.engine.parallel.fsdp import torch_compat
from raytrain_app.engine.parallel.group import Group

# This keeps the messages apart from those of `Group.send`.
_TAG = 1


class Transport(Protocol):
    # These bytes can hold the largest unit whole. A stand-in gathers into them.
    reserve: Tensor

    def all_gather(self, output: Tensor, own_part: Tensor, askers: Sequence[int]) -> None:
        """Fills each asker's `output` with all ranks' parts. `own_part` is a view of its place in `output`."""

    def reduce_scatter(self, rows: Tensor, packed: Tensor | None, askers: Sequence[int], *, accumulate: bool) -> None:
        """Sums this rank's row of the askers' `packed`, and writes or adds that to `rows`. A stand-in passes None."""


class Collectives:
    """Uses the backend's own collectives, which NCCL queues on the current stream."""

    def __init__(self, group: Group, part_bytes: int, device: torch.device) -> None:
        self._group = group
        self.reserve = torch.empty(group.world_size * part_bytes, dtype=torch.uint8, device=device)
        self._sums = torch.empty(part_bytes, dtype=torch.uint8, device=device)

    def all_gather(self, output: Tensor, own_part: Tensor, askers: Sequence[int]) -> None:
        torch_compat.all_gather(output, own_part)

    def reduce_scatter(self, rows: Tensor, packed: Tensor | None, askers: Sequence[int], *, accumulate: bool) -> None:
        if packed is None:
            packed = self.reserve[: self._group.world_size * rows.nbytes].view(rows.dtype).zero_()
        sums = self._sums[: rows.nbytes].view(rows.dtype) if accumulate else rows
        torch_compat.reduce_scatter(sums, packed.view(-1))
        if accumulate:
            rows.add_(sums)


class DirectSends:
    """Sends each part straight to the ranks that need it, over gloo.

    Gloo's own all-gather and reduce-scatter allocate a copy of the whole unit, so a rank could run out of memory inside
    them, where the others cannot be told.
    """

    def __init__(self, group: Group, part_bytes: int, device: torch.device) -> None:
        self._group = group
        self.reserve = torch.empty(group.world_size * part_bytes, dtype=torch.uint8, device=device)

    def all_gather(self, output: Tensor, own_part: Tensor, askers: Sequence[int]) -> None:
        parts = output.view(self._group.world_size, -1).unbind()
        incoming = dict(enumerate(parts)) if self._group.rank in askers else {}
        self._transfer(outgoing=dict.fromkeys(askers, own_part), incoming=incoming)

    def reduce_scatter(self, rows: Tensor, packed: Tensor | None, askers: Sequence[int], *, accumulate: bool) -> None:
        world_size = self._group.world_size
        places = self.reserve[: world_size * rows.nbytes].view(rows.dtype).view(world_size, -1).unbind()
        parts = {rank: places[rank] for rank in askers}
        outgoing = {} if packed is None else dict(enumerate(packed.unbind()))
        self._transfer(outgoing=outgoing, incoming=parts)
        if outgoing:
            parts[self._group.rank] = outgoing[self._group.rank]
        terms = list(parts.values())
        if not accumulate and len(terms) > 1:
            torch.add(terms.pop(0), terms.pop(0), out=rows)
        elif not accumulate:
            rows.zero_()
        for term in terms:
            rows.add_(term)

    def _transfer(self, *, outgoing: dict[int, Tensor], incoming: dict[int, Tensor]) -> None:
        world: Any = dist.group.WORLD
        own_rank = self._group.rank
        requests = [world.recv([part], rank, _TAG) for rank, part in incoming.items() if rank != own_rank]
        requests += [world.send([part], rank, _TAG) for rank, part in outgoing.items() if rank != own_rank]
        for request in requests:
            request.wait()
