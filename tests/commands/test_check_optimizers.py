"""What `raytrain check` counts and finds for each optimiser."""

import pytest
import torch
from torch import nn

from raytrain_app.commands.dry_run.parameters import describe_groups, require_identical_weights
from raytrain_app.commands.dry_run.placement import place_ranks
from raytrain_app.config.jobfile import read_job
from raytrain_app.engine.state_size import StateSize
from raytrain_app.errors import JobError
from raytrain_app.finetune.adapt import adapt
from tests.engine.optim.optimizers import HERE
from tests.support import toys
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(
    ("overrides", "rank_bytes"),
    [
        ({"optim.name": "sgd"}, 8000),
        ({"optim.name": "sgd", "optim.groups": [{"match": "*", "momentum": 0.9}]}, 12_000),
        ({"optim.args.amsgrad": True}, 20_000),
        ({"optim.name": "muon"}, 12_400),
        ({"optim.name": "torch.optim:Adam"}, 20_000),
        ({"finetune.freeze": ["0.*", "1.*"], "train.precision": "bf16"}, 2 * 930 + 16 * 70),
        ({"scaling.shard": "optimizer"}, 8000 + 8 * (15 + 450 + 40)),
    ],
)
def test_the_memory_that_a_rank_needs(overrides, rank_bytes):
    job = {"task": {"use": "supervised"}, "data": {"sources": [{"path": "rows"}]}, "train": {"ema_decay": None}}
    job = read_job(job, overrides)
    # Of these 1,000 parameters, 900 are in a hidden matrix.
    model = nn.Sequential(nn.Linear(1, 30, bias=False), nn.Linear(30, 30, bias=False), nn.Linear(10, 7, bias=False))
    adapt(model, job.finetune)
    size = StateSize.of(model, job, torch.device("cpu"))

    def world_size(free_bytes):
        return place_ranks(job, size, gpus=1, free_gpu_bytes=free_bytes, free_host_bytes=0).world_size

    assert (world_size(2 * rank_bytes), world_size(2 * rank_bytes - 1)) == (2, 1)


def test_parameters_are_counted_as_they_will_train():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    optim = {"name": "muon", "groups": [{"match": "2.*", "lr": 0.5}]}
    config = toys.make_job(finetune={"freeze": ["0.*"]}, train={"precision": "bf16"}, optim=optim)
    adapt(model, config.finetune)

    lines = describe_groups(model, config)

    assert StateSize.of(model, config, torch.device("cpu")).weight_bytes == 4 * 90 + 2 * 40
    assert lines == [
        "optim.groups.0: adamw updates 18 parameters at lr 0.5: 2.weight, 2.bias.",
        "muon updates 64 parameters at lr 0.1: 1.weight.",
        "adamw updates 8 parameters at lr 0.1: 1.bias.",
    ]


def test_an_optimiser_that_parts_the_ranks_is_found():
    def train(rank):
        trainer = toys.make_trainer(optim={"name": f"{HERE}:Unruly"})
        require_identical_weights(trainer, "Unruly")
        trainer.step(toys.deal(toys.make_batch(1, 8), rank, 2))
        with pytest.raises(JobError, match="different weights"):
            require_identical_weights(trainer, "Unruly")

    on_ranks(2, train)
