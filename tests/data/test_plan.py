"""The plan is a pure function of seed and step."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.data.plan import DataShard, TrainingPlan, ValidationPlan
from raytrain_app.data.split import split_episodes, split_rows
from raytrain_app.utils.hashing import keyed_hash, permute

sizes = st.lists(st.integers(1, 40), min_size=1, max_size=6)


def triples(indices):
    return list(zip(indices.source.tolist(), indices.position.tolist(), indices.key.tolist(), strict=True))


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, keyed_hash(key))) == list(range(size))


def test_shuffles_are_uniform():
    landed = permute(np.zeros(20_000, int), 10, keyed_hash(np.arange(20_000)))
    assert np.abs(np.bincount(landed) - 2000).max() < 200


@given(sizes, st.integers(1, 20), st.integers(1, 25), st.sampled_from([0, 7, 10**10]))
def test_a_batch_does_not_depend_on_workers_or_on_where_loading_began(sizes, batch_size, world_size, step):
    plan = TrainingPlan(sizes, [0.1 + size % 3 for size in sizes], batch_size, seed=3)
    whole = triples(plan.indices(step, step + 3, DataShard()))[2 * batch_size :]
    for rank in range(world_size):
        assert triples(plan.indices(step + 2, step + 3, DataShard(rank, world_size))) == whole[rank::world_size]


@given(st.lists(st.sampled_from([0, 0.001, 0.3, 1, 7]), min_size=1, max_size=8).filter(any), st.integers(1, 50))
def test_weights_are_met_within_a_few_samples_at_every_step(weights, batch_size):
    sources = (
        TrainingPlan([9] * len(weights), weights, batch_size, 0).indices(0, 30, DataShard()).source.reshape(30, -1)
    )
    realised = np.cumsum([np.bincount(row, minlength=len(weights)) for row in sources], axis=0)
    wanted = np.outer(np.arange(1, 31) * batch_size, weights) / sum(weights)
    assert np.abs(realised - wanted).max() <= 1.5
    assert not realised[-1][np.array(weights) == 0].any()


@given(sizes)
def test_without_weights_an_epoch_holds_each_row_once(sizes):
    indices = triples(TrainingPlan(sizes, sizes, 1, 0).indices(0, 2 * sum(sizes), DataShard()))
    rows = [(source, row) for source, size in enumerate(sizes) for row in range(size)]
    for epoch in (indices[: len(rows)], indices[len(rows) :]):
        assert sorted(each[:2] for each in epoch) == rows
    assert len({key for _, _, key in indices}) == len(indices)


def test_epochs_and_seeds_shuffle_differently():
    orders = [
        TrainingPlan([50], [1], 50, seed).indices(epoch, epoch + 1, DataShard()).position
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    assert len({tuple(order) for order in orders}) == 4


@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 5))
def test_validation_has_each_row_once_with_noise_of_its_own(sizes, batch_size, world_size):
    plan = ValidationPlan(sizes, batch_size)
    found = sorted(
        each
        for rank in range(world_size)
        for each in triples(plan.indices(0, plan.batches, DataShard(rank, world_size)))
    )
    assert [each[:2] for each in found] == [(source, row) for source, size in enumerate(sizes) for row in range(size)]
    assert found == triples(ValidationPlan(sizes, 100).indices(0, 1, DataShard()))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=40), st.sampled_from([0, 0.01, 0.1, 0.5, 0.99]))
def test_splits_divide_the_rows_and_keep_episodes_whole(lengths, share):
    episode = np.repeat(np.arange(len(lengths)), lengths)
    for whole, parts in (
        (True, split_episodes(np.cumsum([0, *lengths]), share)),
        (False, split_rows(len(episode), share)),
    ):
        training, held_out = (part.rows(np.arange(len(part))) for part in parts)
        assert sorted([*training, *held_out]) == list(range(len(episode))) and len(training)
        assert bool(len(held_out)) == bool(share and len(lengths if whole else episode) > 1)
        assert not whole or not {*episode[training]} & {*episode[held_out]}
