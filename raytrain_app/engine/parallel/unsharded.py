"""`scaling.shard: none`, in which every rank holds and updates the whole state."""

from collections.abc import Collection

from torch import Tensor

from raytrain_app.engine.parallel.gradients import GradientReducer
from raytrain_app.engine.parallel.protocol import ShardSetting
from raytrain_app.model_state.shards import RowShard


class Unsharded(GradientReducer):
    """Implements `Parallel` with DDP alone. It is the only implementation that can change its group."""

    shard: ShardSetting = "none"

    def local_weights(self, keep_whole: Collection[int]) -> list[Tensor | RowShard]:
        return list(self.parameters)

    def local_gradients(self) -> list[Tensor]:
        return self.gradients

    def publish_weights(self) -> None:
        """Does nothing, because all ranks have made the same change."""
