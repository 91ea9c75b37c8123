"""A reentrant checkpoint gives a parameter its gradient in several parts, which DDP alone cannot reduce."""

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import toys
from tests.support.probing import FunctionTask, make_batch, train
from tests.support.ranks import on_ranks


class Repeats(nn.Module):
    """Runs one block twice under a checkpoint, and ties its weight to a layer outside."""

    def __init__(self, is_checkpointed):
        super().__init__()
        self.is_checkpointed = is_checkpointed
        self.first = nn.Linear(4, 4)
        self.block = nn.Linear(4, 4)
        self.block.weight = self.first.weight
        self.last = nn.Linear(4, 5)

    def forward(self, x):
        hidden = toys.spoil(self.first(x[:, 1:]), code=x[:, 0])
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=True) if self.is_checkpointed else self.block(hidden)
        return self.last(hidden.tanh())


def make_task(is_checkpointed):
    def loss_of(model, samples):
        return (model(samples["x"]) - samples["y"]).square().mean(dim=1)

    return FunctionTask(lambda: Repeats(is_checkpointed), loss_of)


def faulty_batch(step):
    return make_batch(step, codes={1: {0: toys.HUGE_BACKWARD, 2: toys.NAN_GRAD}.get(step, toys.CLEAN)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_it_trains_like_the_plain_model_through_faults_and_a_resume_on_more_ranks(tmp_path):
    def run_on(world_size, steps):
        def run_rank(rank):
            def shard(step):
                return toys.deal(faulty_batch(step), rank, world_size)

            return toys.weights_of(train(make_task(True), steps=steps, batch_fn=shard, folder=tmp_path).trainer)

        return on_ranks(world_size, run_rank)

    run_on(world_size=2, steps=2)
    plain = train(make_task(False), steps=4, batch_fn=lambda step: toys.clean(faulty_batch(step)))
    for weights in run_on(world_size=3, steps=4):
        toys.assert_close(weights, toys.weights_of(plain.trainer))
