"""The search for bad rows in models that mix their samples, and what it costs."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.engine.steps import FAULT_CODES, take_steps
from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.toys import NAN_GRAD, NAN_LOSS, clean, deal, make_batch, make_trainer, weights_of


def dropped_samples(shards, results):
    """Returns the kind of fault of each dropped sample, by its index."""
    kinds = {}
    for shard, result in zip(shards, results, strict=True):
        assert result.action == "applied", result.events
        for kind, action, indices in toys.events_of(shard, result):
            if action == "dropped":
                assert not kinds.keys() & set(indices)
                kinds |= dict.fromkeys(indices, kind)
    return kinds


def bad_samples(batches):
    kinds = {}
    for batch in batches:
        for index, code in zip(batch.tags["index"], batch.inputs["x"][:, 0], strict=True):
            if code != toys.CLEAN:
                kinds[int(index)] = toys.KINDS[code]
    return kinds


def plain_batch_norm_loop(batches, world_size, micro_batch_size):
    """Stock torch on the clean rows. BatchNorm sees one micro-batch at a time, and rank 0's statistics are kept."""
    torch.manual_seed(0)
    model = toys.Net(batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        near = []
        far = []
        for rank in range(world_size):
            shard = clean(deal(batch, rank, world_size))
            model.middle[0].track_running_stats = rank == 0
            for rows in np.array_split(np.arange(len(shard)), -(-len(shard) // (micro_batch_size or len(shard)))):
                part = shard.take(rows)
                output = model(torch.tensor(part.inputs["x"]), torch.tensor(part.tags["embodiment"]))
                error = output - torch.tensor(part.inputs["y"])
                near.append(error[:, :3][part.masks["left"]])
                far.append(error[:, 3:][part.masks["right"]])
        optimizer.zero_grad()
        (torch.cat(near).square().mean() + 0.5 * torch.cat(far).abs().mean()).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("world_size", [1, 2])
def test_with_batch_norm_a_bad_row_costs_that_row_alone(world_size):
    batches = [make_batch(step, 48, {3: code, 20: code}) for step, code in enumerate(FAULT_CODES)]
    batches.append(make_batch(5, 48, {0: NAN_GRAD, 2: NAN_LOSS, 4: NAN_GRAD, 9: NAN_LOSS, 47: NAN_GRAD}))
    micro_batch_sizes = [None, 7]

    def train(rank):
        runs = []
        for size in micro_batch_sizes:
            trainer = make_trainer(model_args={"batch_norm": True}, train={"micro_batch_size": size})
            shards = [deal(batch, rank, world_size) for batch in batches]
            runs.append((dropped_samples(shards, take_steps(trainer, shards)), weights_of(trainer)))
        return runs

    results = on_ranks(world_size, train) if world_size > 1 else [train(0)]
    for size, runs in zip(micro_batch_sizes, zip(*results, strict=True), strict=True):
        assert {index: kind for dropped, _ in runs for index, kind in dropped.items()} == bad_samples(batches)
        for _, weights in runs:
            toys.assert_close(weights, plain_batch_norm_loop(batches, world_size, size))


@pytest.mark.parametrize("code", FAULT_CODES)
def test_with_batch_norm_the_only_sound_row_is_trained_on(code):
    batch = make_batch(0, 2, {0: code}, density=1)
    trainer = make_trainer(model_args={"batch_norm": True})
    assert dropped_samples([batch], [trainer.step(batch)]) == {0: toys.KINDS[code]}

    torch.manual_seed(0)
    model = toys.Net(batch_norm=True).eval()
    toys.plain_loss(model, clean(batch)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.middle[0].num_batches_tracked += 1
    toys.assert_close(weights_of(trainer), model.state_dict())


def test_with_batch_norm_a_spike_costs_its_row_alone():
    guard = {"spike_factor": 20, "faults": [{"kind": "spike", "step": 12}]}
    batches = [make_batch(step, 16, density=1) for step in range(12)]
    trainer = make_trainer(model_args={"batch_norm": True}, guard=guard)
    assert dropped_samples(batches, take_steps(trainer, batches)) == {11000: "spike"}


class Rearranged(toys.Net):
    """A model in which the place of a NaN may point to another row than the one that causes it."""

    def __init__(self, trait):
        super().__init__()
        self.trait = trait
        self.norm = torch.jit.script(nn.BatchNorm1d(8)) if trait == "scripted" else None
        self.embedding = nn.Embedding(2, 8, padding_idx=0)

    def forward(self, x, embodiment):
        code = x[:, 0]
        features = x[:, 1:]
        if self.trait == "time_first":
            # The rows are on the second axis, and only the second of four time steps is spoilt.
            steps = list(self.first(features.expand(4, -1, -1).flatten(0, 1)).unflatten(0, (4, -1)))
            steps[1] = toys.spoil(steps[1], code)
            return self.heads[0](sum(steps))
        if self.trait == "sorted":
            order = features[:, 0].argsort()
            return self.heads[0](toys.spoil(self.first(features[order]), code[order]))[order.argsort()]

        hidden = toys.spoil(self.first(features), code)
        if self.trait == "scripted":
            hidden = self.norm(hidden)
        elif self.trait == "own_norm":
            hidden = (hidden - hidden.mean(0)) / hidden.std(0)
        elif self.trait == "norm_by_group":
            same_group = (embodiment[:, None] == embodiment)[:, :, None]
            hidden = hidden - torch.where(same_group, hidden, 0).mean(dim=1)
        elif self.trait == "padded":
            # The padding's gradient is a NaN, which the embedding ignores.
            hidden = hidden + self.embedding((features[:, 0] > -1).long()).square().sqrt()
        elif self.trait == "masked":
            hidden = hidden + torch.where(features[:, :1] > 1, -torch.inf, 0).sum(dim=0).exp()
        return self.heads[0](hidden)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("trait", ["time_first", "sorted", "scripted", "own_norm", "norm_by_group", "padded", "masked"])
def test_no_sound_row_is_blamed_wherever_a_model_puts_its_rows(trait, monkeypatch):
    monkeypatch.setattr(toys.ToyTask, "default_model", Rearranged)
    random = np.random.default_rng(0)
    batches = [make_batch(row, 8, {row: NAN_GRAD}) for row in range(8)]
    for step in range(8, 16):
        code = [NAN_LOSS, NAN_GRAD][step % 2]
        batches.append(make_batch(step, 32, dict.fromkeys(random.choice(32, step // 3, replace=False), code)))
    trainer = make_trainer(model_args={"trait": trait}, optim={"lr": 0.01})
    assert dropped_samples(batches, take_steps(trainer, batches)) == bad_samples(batches)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("code", [NAN_LOSS, NAN_GRAD])
def test_ten_bad_rows_in_a_thousand_share_a_few_passes(code, batch_norm):
    batch = make_batch(0, 1024, dict.fromkeys(range(5, 1024, 102), code))
    trainer = make_trainer(model_args={"batch_norm": batch_norm})
    pass_sizes = []
    trainer.state.model.register_forward_pre_hook(lambda model, inputs: pass_sizes.append(len(inputs[0])))
    assert dropped_samples([batch], [trainer.step(batch)]) == bad_samples([batch])
    # These are the failed try, the trace, a test of sound rows, a test of each suspect, and the retry. Bisection alone
    # would take more than 100 passes.
    assert len(pass_sizes) <= 14
    assert sum(pass_sizes) < 3.1 * len(batch)


def test_many_bad_losses_need_no_pass_each():
    batch = make_batch(0, 1024, dict.fromkeys(range(0, 1024, 3), NAN_LOSS))
    trainer = make_trainer()
    passes = []
    trainer.state.model.register_forward_pre_hook(lambda model, inputs: passes.append(len(inputs[0])))
    assert dropped_samples([batch], [trainer.step(batch)]) == bad_samples([batch])
    assert len(passes) <= 20


def test_a_loss_that_is_bad_only_in_its_own_micro_batch_costs_that_row():
    batch = make_batch(0, 8, density=1)
    trainer = make_trainer()

    def spoil_by_place(hidden):
        return hidden.index_fill(0, torch.tensor([5]), torch.nan) if len(hidden) == 8 else hidden

    trainer.state.model.interfere = spoil_by_place
    assert dropped_samples([batch], [trainer.step(batch)]) == {5: "nonfinite_loss"}
