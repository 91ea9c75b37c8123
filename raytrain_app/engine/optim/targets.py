"""The tensors that an optimiser steps, which are whole matrices for one that cannot work on a part of their rows."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from raytrain_app.engine.optim.local_weights import LocalWeights, parameter_like
from raytrain_app.engine.parallel.group import Group, lost_peer_errors
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.parallel.sharded_optimizer import choose_owners
from raytrain_app.model_state.shards import RowShard, rows_of_rank


class Targets:
    """Has a parameter for the optimiser in place of each trained one, and lends it its gradient for an update.

    Each parameter at `keep_whole` has one owner. Its target has all rows there, and none on the other ranks. Under
    `shard: full` no rank holds such a parameter whole, so the owner keeps a copy. It gathers the weights and the
    gradient before each update, and sends the new rows back afterwards.
    """

    def __init__(self, parallel: Parallel, group: Group, keep_whole: Collection[int]) -> None:
        self.weights = LocalWeights(parallel, keep_whole)
        self.parameters: list[nn.Parameter] = list(self.weights.tensors())
        self._parallel = parallel
        self._group = group
        self._shapes = [parameter.shape for parameter in parallel.parameters]
        self._owners: dict[int, int] = {}
        if parallel.shard == "full":
            sizes = {
                index: self._shapes[index].numel() for index in self.weights.divided_indices if index in keep_whole
            }
            self._owners = choose_owners(sizes, loads=[0] * group.world_size)
        for index in self._owners:
            self.parameters[index] = parameter_like(self.parameters[index], self._new_whole(index))

    def entry(self, index: int, tensor: Tensor) -> Tensor | RowShard:
        """Returns what stands in a state dict for a tensor that has the shape of this target."""
        if index in self._owners:
            return RowShard(tensor, self._shapes[index], first_row=0)
        return self.weights.entry(index, tensor)

    @contextmanager
    def updating(self, used_parameters: np.ndarray) -> Iterator[None]:
        """Surrounds the optimiser's step. Every rank must call it, with the same flags."""
        local_weights = self.weights.tensors()
        gradients = self._parallel.local_gradients()
        for index in self.weights.divided_indices:
            if index not in self._owners:
                self.parameters[index].grad = gradients[index]
        for index in self._owners:
            self._gather(index, local_weights[index].detach(), whole=self.parameters[index].detach())
            if used_parameters[index]:
                self.parameters[index].grad = self._gather(index, gradients[index], whole=self._new_whole(index))
        # A parameter that no rank used gets None in place of its zeros, so momentum and weight decay leave it alone.
        unused = np.flatnonzero(~used_parameters).tolist()
        for index in unused:
            self.parameters[index].grad = None
        yield
        for index in unused:
            if self.parameters[index] is self._parallel.parameters[index]:
                self.parameters[index].grad = gradients[index]
        for index in self.weights.divided_indices:
            self.parameters[index].grad = None
        for index in self._owners:
            self._scatter(index, self.parameters[index].detach(), rows=local_weights[index].detach())

    def _new_whole(self, index: int) -> Tensor:
        row_count, *row_shape = self._shapes[index]
        is_owner = self._owners[index] == self._group.rank
        return self.parameters[index].new_zeros(row_count if is_owner else 0, *row_shape)

    def _gather(self, index: int, rows: Tensor, *, whole: Tensor) -> Tensor:
        whole_splits, row_splits = self._splits(index)
        with lost_peer_errors():
            dist.all_to_all_single(whole, rows, output_split_sizes=whole_splits, input_split_sizes=row_splits)
        return whole

    def _scatter(self, index: int, whole: Tensor, *, rows: Tensor) -> None:
        whole_splits, row_splits = self._splits(index)
        with lost_peer_errors():
            dist.all_to_all_single(rows, whole, output_split_sizes=row_splits, input_split_sizes=whole_splits)

    def _splits(self, index: int) -> tuple[list[int], list[int]]:
        """Returns how many rows of this rank's whole tensor, and of its own rows, belong with each rank."""
        group = self._group
        owner = self._owners[index]
        all_rows = [rows_of_rank(self._shapes[index][0], rank, group.world_size) for rank in range(group.world_size)]
        row_counts = [rows.stop - rows.start for rows in all_rows]
        row_splits = [0] * group.world_size
        row_splits[owner] = row_counts[group.rank]
        return (row_counts if group.rank == owner else [0] * group.world_size), row_splits
