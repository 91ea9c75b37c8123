"""The sharded update over NCCL, against plain torch loops on the CPU."""

import pytest
import torch

from tests.engine.optim.test_sharded_updates import SETTINGS, Awkward, make_trainer, part, train, whole_state
from tests.engine.optim.test_updates import BATCHES, CASES, plain_loop
from tests.support import toys
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.gpu


def own_device():
    return f"cuda:{torch.cuda.current_device()}"


@pytest.mark.parametrize("shard", SETTINGS)
def test_each_kind_of_optimiser_under_the_five_faults_and_after_a_resume(shard):
    names = ["groups", "momentum", "muon", "class", "wrapper"]

    def run(rank):
        weights = {}
        for name in names:
            first, second = (make_trainer(shard, CASES[name].optim, device=own_device()) for _ in range(2))
            train(first, BATCHES[:4])
            second.state.load_state_dict(whole_state(first))
            train(second, BATCHES[4:])
            weights[name] = part(whole_state(second), "model/")
        return weights

    for weights in on_ranks(2, run, backend="nccl"):
        for name in names:
            # Muon's products are in bf16, which a GPU rounds otherwise than a CPU.
            toys.assert_close(weights[name], plain_loop(CASES[name].build), 2e-3 if name == "muon" else 1e-5)


@pytest.mark.parametrize("shard", SETTINGS)
def test_fused_adamw_and_the_ema_with_a_rank_that_has_no_rows(shard):
    def run(rank, shard):
        trainer = make_trainer(shard, {"name": "adamw", "args": {"eps": 1e-4}}, Awkward, own_device(), ema_decay=0.9)
        train(trainer, BATCHES)
        with trainer.state.use_ema_weights():
            swapped = part(whole_state(trainer), "model/")
        state = whole_state(trainer)
        toys.assert_identical(swapped, part(state, "ema/"))
        assert trainer.state.is_finite()
        return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}

    (expected,) = on_ranks(1, lambda rank: run(rank, "none"), backend="nccl")
    for state in on_ranks(2, lambda rank: run(rank, shard), backend="nccl"):
        toys.assert_close(state, expected)
