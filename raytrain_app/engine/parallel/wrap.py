"""Picks the implementation of `Parallel` that the job asks for."""

from torch import nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.parallel.sharded_optimizer import ShardedOptimizer
from raytrain_app.engine.parallel.unsharded import Unsharded


def wrap_model(model: nn.Module, config: ResolvedConfig, group: Group) -> Parallel:
    """Prepares the model for `scaling.shard`. Every rank must call it, before anything refers to the parameters."""
    if config.scaling.shard == "optimizer" and group.world_size > 1:
        return ShardedOptimizer(model, group)
    return Unsharded(model, group)
