"""Picks the implementation of `Parallel` that the job asks for."""

import torch
from torch import nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.parallel.blocks import find_blocks
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.parallel.sharded_optimizer import ShardedOptimizer
from raytrain_app.engine.parallel.unsharded import Unsharded


def wrap_model(model: nn.Module, config: ResolvedConfig, group: Group, device: torch.device) -> Parallel:
    """Prepares the model for `scaling.shard`. Every rank must call it, before anything refers to the parameters."""
    if config.scaling.shard == "optimizer" and group.world_size > 1:
        return ShardedOptimizer(model, group)
    if config.scaling.shard == "full" and group.world_size > 1:
        return _shard_fully(model, config, group, device)
    return Unsharded(model, group)


def _shard_fully(model: nn.Module, config: ResolvedConfig, group: Group, device: torch.device) -> Parallel:
    from raytrain_app.engine.parallel.fsdp.fully_sharded import FullySharded

    with group.sync_errors("while sharding the model"):
        blocks = list(find_blocks(model, config.scaling.blocks).values())
        parallel = FullySharded(model, blocks, group, device)
    return parallel
