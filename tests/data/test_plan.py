"""The plan is a pure function of the seed and the step."""

from typing import NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.data.plan import DataShard, TrainingPlan, ValidationPlan
from raytrain_app.utils.hashing import keyed_hash, permute

SOURCE_SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=6)
WEIGHTS = st.lists(st.sampled_from([0, 0.001, 0.3, 1, 7]), min_size=1, max_size=8).filter(any)
WHOLE_BATCH = DataShard()


class Sample(NamedTuple):
    source: int
    position: int
    key: int


def planned_samples(plan, start, stop, shard=WHOLE_BATCH):
    indices = plan.indices(start, stop, shard)
    columns = (indices.source.tolist(), indices.position.tolist(), indices.key.tolist())
    return [Sample(*values) for values in zip(*columns, strict=True)]


def rows_of(samples):
    return [(sample.source, sample.position) for sample in samples]


def every_row(sizes):
    return [(source, position) for source, size in enumerate(sizes) for position in range(size)]


@given(size=st.integers(1, 3000), key=st.integers(0, 2**63))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, keyed_hash(key))) == list(range(size))


def test_shuffles_are_uniform():
    destinations = permute(np.zeros(20_000, int), 10, keyed_hash(np.arange(20_000)))
    assert np.abs(np.bincount(destinations) - 2000).max() < 200


@given(
    sizes=SOURCE_SIZES,
    batch_size=st.integers(1, 20),
    world_size=st.integers(1, 25),
    step=st.sampled_from([0, 7, 10**10]),
)
def test_a_batch_does_not_depend_on_workers_or_on_where_loading_began(sizes, batch_size, world_size, step):
    weights = [0.1 + size % 3 for size in sizes]
    plan = TrainingPlan(sizes, weights, batch_size, seed=3)
    three_batches = planned_samples(plan, start=step, stop=step + 3)
    third_batch = three_batches[2 * batch_size :]
    for rank in range(world_size):
        samples = planned_samples(plan, start=step + 2, stop=step + 3, shard=DataShard(rank, world_size))
        assert samples == third_batch[rank::world_size]


@given(weights=WEIGHTS, batch_size=st.integers(1, 50))
def test_weights_are_met_within_a_few_samples_at_every_step(weights, batch_size):
    steps = 30
    plan = TrainingPlan(sizes=[9] * len(weights), weights=weights, batch_size=batch_size, seed=0)
    source_ids_by_step = plan.indices(start=0, stop=steps, shard=WHOLE_BATCH).source.reshape(steps, -1)
    counts_by_step = [np.bincount(source_ids, minlength=len(weights)) for source_ids in source_ids_by_step]
    totals = np.cumsum(counts_by_step, axis=0)
    expected_totals = np.outer(np.arange(1, steps + 1) * batch_size, weights) / sum(weights)
    assert np.abs(totals - expected_totals).max() <= 1.5
    assert not totals[-1][np.array(weights) == 0].any()


@given(sizes=SOURCE_SIZES)
def test_without_weights_an_epoch_holds_each_row_once(sizes):
    epoch_length = sum(sizes)
    plan = TrainingPlan(sizes, weights=sizes, batch_size=1, seed=0)
    samples = planned_samples(plan, start=0, stop=2 * epoch_length)
    for epoch in (samples[:epoch_length], samples[epoch_length:]):
        assert sorted(rows_of(epoch)) == every_row(sizes)
    assert len({sample.key for sample in samples}) == len(samples)


def test_epochs_and_seeds_shuffle_differently():
    orders = set()
    for seed in (0, 1):
        plan = TrainingPlan(sizes=[50], weights=[1], batch_size=50, seed=seed)
        for epoch in (0, 1):
            orders.add(tuple(plan.indices(epoch, epoch + 1, WHOLE_BATCH).position))
    assert len(orders) == 4


@given(
    sizes=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    batch_size=st.integers(1, 9),
    world_size=st.integers(1, 5),
)
def test_validation_has_each_row_once_with_noise_of_its_own(sizes, batch_size, world_size):
    plan = ValidationPlan(sizes, batch_size)
    samples = []
    for rank in range(world_size):
        samples += planned_samples(plan, start=0, stop=plan.batches, shard=DataShard(rank, world_size))
    samples.sort()
    assert rows_of(samples) == every_row(sizes)
    assert samples == planned_samples(ValidationPlan(sizes, batch_size=100), start=0, stop=1)
