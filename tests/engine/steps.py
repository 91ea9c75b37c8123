"""Taking guarded steps on toy batches, on one rank or several."""

from itertools import pairwise
from typing import NamedTuple

from tests.support import toys
from tests.support.ranks import on_ranks

FAULT_CODES = [toys.NAN_INPUT, toys.NAN_LOSS, toys.NAN_GRAD, toys.HUGE_FORWARD, toys.HUGE_BACKWARD]
ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "schedule": "cosine", "warmup_steps": 2, "clip_norm": 1.0}


class StepSummary(NamedTuple):
    action: str
    events: list


class Run(NamedTuple):
    weights: dict
    # This has a list of `StepSummary` for each rank.
    steps_by_rank: list


def take_steps(trainer, shards):
    """Takes a step on each shard, naming the next one as the training loop does, and returns the results."""
    return [trainer.step(shard, next_batch=next_shard) for shard, next_shard in pairwise([*shards, None])]


def run_steps(batches, world_size=2, prepare=None, **sections):
    """Trains on these global batches, and checks that all ranks end with identical weights."""

    def train(rank):
        trainer = toys.make_trainer(**sections)
        if prepare:
            prepare(trainer, rank)
        shards = [toys.deal(batch, rank, world_size) for batch in batches]
        steps = []
        for shard, result in zip(shards, take_steps(trainer, shards), strict=True):
            steps.append(StepSummary(result.action, toys.events_of(shard, result)))
        return toys.weights_of(trainer), steps

    results = on_ranks(world_size, train) if world_size > 1 else [train(0)]
    weights_by_rank, steps_by_rank = zip(*results, strict=True)
    for weights in weights_by_rank[1:]:
        toys.assert_identical(weights, weights_by_rank[0])
    return Run(weights_by_rank[0], list(steps_by_rank))
