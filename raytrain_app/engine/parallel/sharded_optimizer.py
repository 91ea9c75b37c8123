"""`scaling.shard: optimizer`, which is ZeRO's first stage.

Every rank holds the whole model and the whole gradient, and runs its passes as an unsharded rank does. It updates only
its own rows of each parameter, so it needs only those rows of the optimiser's state and the EMA. After each update,
the ranks exchange their new rows.
"""

import itertools
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from raytrain_app.engine.parallel.exchange import Exchange
from raytrain_app.engine.parallel.gradients import GradientReducer
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.protocol import ShardSetting
from raytrain_app.errors import JobError
from raytrain_app.model_state.shards import RowShard, rows_of_rank


class ShardedOptimizer(GradientReducer):
    """Implements `Parallel` with DDP and an all-gather of the updated rows."""

    shard: ShardSetting = "optimizer"

    def __init__(self, model: nn.Module, group: Group) -> None:
        super().__init__(model, group)
        # This has each rank's rows of each parameter, or None for a parameter that every rank updates whole.
        self._rows: list[list[slice] | None] = []
        self._exchange = Exchange(group)
        self._local_weights: list[Tensor | RowShard] = []
        self._local_gradients: list[Tensor] = []
        self._addresses: list[int] = []

    def detach(self) -> None:
        super().detach()
        self._local_gradients = []

    def local_weights(self, keep_whole: Collection[int]) -> list[Tensor | RowShard]:
        if not self._rows:
            self._rows = divide_rows(self.parameters, keep_whole, self._group.world_size)
        self._follow_parameters()
        return self._local_weights

    def local_gradients(self) -> list[Tensor]:
        if not self._local_gradients:
            self._local_gradients = [
                gradient if rows is None else gradient[rows[self._group.rank]]
                for gradient, rows in zip(self.gradients, self._rows, strict=True)
            ]
        return self._local_gradients

    def publish_weights(self) -> None:
        self._follow_parameters()
        self._exchange.run()

    def _follow_parameters(self) -> None:
        """Makes the views again if a model has given a parameter new memory, as it does by assigning to `.data`."""
        addresses = [parameter.data_ptr() for parameter in self.parameters]
        if addresses == self._addresses:
            return
        self._addresses = addresses
        self._local_weights = []
        parts_by_rank: list[list[Tensor]] = [[] for _ in range(self._group.world_size)]
        for parameter, rows in zip(self.parameters, self._rows, strict=True):
            if rows is None:
                self._local_weights.append(parameter)
                continue
            whole = parameter.detach()
            if not all(_is_dense(whole[rank_rows]) for rank_rows in rows):
                raise JobError(
                    f"A parameter of shape {list(whole.shape)} has been given another layout during training, "
                    "so its rows cannot be sharded. Assign a contiguous tensor to it, or set `scaling.shard: none`."
                )
            own_rows = rows[self._group.rank]
            self._local_weights.append(RowShard(whole[own_rows], whole.shape, own_rows.start))
            for parts, rank_rows in zip(parts_by_rank, rows, strict=True):
                parts.append(whole[rank_rows])
        self._exchange.plan(parts_by_rank)


def divide_rows(parameters: Sequence[Tensor], keep_whole: Collection[int], world_size: int) -> list[list[slice] | None]:
    """Returns each rank's rows of each parameter, or None for a parameter that cannot be given to any rank alone."""
    overlapping = _overlapping_indices(parameters)
    divided: list[list[slice] | None] = [None] * len(parameters)
    loads = [0] * world_size
    whole_sizes = {}
    for index, parameter in enumerate(parameters):
        if not parameter.dim() or not parameter.numel() or not _is_dense(parameter) or index in overlapping:
            continue
        # A fused optimiser takes its tensors for unbroken memory, which the rows of a transposed matrix are not.
        if index in keep_whole or len(parameter) < world_size or not _is_dense(parameter.detach()[:1]):
            whole_sizes[index] = parameter.numel()
            continue
        rows = [rows_of_rank(len(parameter), rank, world_size) for rank in range(world_size)]
        divided[index] = rows
        for rank, rank_rows in enumerate(rows):
            loads[rank] += (rank_rows.stop - rank_rows.start) * parameter.numel() // len(parameter)
    for index, owner in choose_owners(whole_sizes, loads).items():
        divided[index] = [slice(0, len(parameters[index]) if rank == owner else 0) for rank in range(world_size)]
    return divided


def choose_owners(sizes: dict[int, int], loads: Sequence[int]) -> dict[int, int]:
    """Gives each tensor, from the largest down, to the rank that holds least. `loads` is what each holds already."""
    loads = list(loads)
    owners = {}
    for index in sorted(sizes, key=lambda index: -sizes[index]):
        owner = loads.index(min(loads))
        owners[index] = owner
        loads[owner] += sizes[index]
    return owners


def _is_dense(tensor: Tensor) -> bool:
    """Returns whether the elements fill one range of memory, in any order."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(axes).is_contiguous()


def _overlapping_indices(parameters: Sequence[Tensor]) -> set[int]:
    """Finds the parameters that are separate objects but share memory, so that an update of one changes the other."""
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes, index) for index, each in enumerate(parameters))
    overlapping = set()
    for position, (_, stop, index) in enumerate(spans):
        for start, _, other_index in itertools.islice(spans, position + 1, None):
            if start >= stop:
                break
            overlapping |= {index, other_index}
    return overlapping
