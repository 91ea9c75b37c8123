"""Checkpoints in parts, for a state that is on a GPU."""

import pytest
import torch

from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.export import read_meta, read_weights
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.parts import save_in_parts
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.gpu
BATCHES = [toys.make_batch(step, 16, {1: toys.NAN_LOSS}) for step in range(1, 7)]


def train(folder, world_size, shard, steps):
    def run(rank):
        save_in_parts()
        batches = [toys.deal(batch, rank, world_size) for batch in BATCHES[:steps]]
        io = TrainerIO(lambda steps_taken: batches[steps_taken:], folder=Location.of(folder))
        trainer = toys.make_trainer(
            io,
            device=torch.device("cuda", torch.cuda.current_device()),
            train={"steps": steps, "precision": "fp32", "ema_decay": 0.9},
            optim={"args": {"momentum": 0.9}},
            scaling={"shard": shard},
        )
        first_step = trainer.state.step
        assert trainer.run()
        return first_step

    return on_ranks(world_size, run, backend="nccl")[0]


def test_each_layout_resumes_the_one_before(tmp_path):
    train(tmp_path / "whole", 1, "none", steps=6)
    for steps, shard in enumerate(["none", "full", "optimizer", "full"], start=3):
        assert train(tmp_path / "cut", 2, shard, steps) == (0 if steps == 3 else steps - 1)
    cut, whole = (Location.of(tmp_path / name / "final") for name in ("cut", "whole"))
    for name in ("model", "ema"):
        toys.assert_close(read_weights(cut, read_meta(cut), name), read_weights(whole, read_meta(whole), name))
