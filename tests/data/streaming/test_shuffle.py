"""The order of a source that is read a few shards at a time."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.data.plan import DataShard, TrainingPlan
from raytrain_app.data.streaming.shuffle import UNCOUNTED, ShardShuffle

STRIDE = 1000


class Shards:
    def __init__(self, sizes, is_counted):
        self._sizes = np.array(sizes)
        self.training_sizes = self._sizes.copy() if is_counted else np.full(len(sizes), UNCOUNTED)
        self.announced = []

    def count(self, shards):
        self.training_sizes[shards] = self._sizes[shards]

    def fetch_ahead(self, shards):
        self.announced = shards


def plan_of(shards, width, batch_size=1, seed=0):
    shuffle = ShardShuffle(shards, np.arange(len(shards.training_sizes)) * STRIDE, width, max_rows_ahead=None)
    # The size is only an estimate, and must not matter.
    return partial(TrainingPlan([7], [1], batch_size, seed).indices, shard=DataShard(), shuffles={0: shuffle})


@given(st.lists(st.integers(0, 9), min_size=1, max_size=20).filter(any), st.integers(1, 20), st.data())
def test_each_epoch_has_every_row_once_wherever_the_reading_starts(sizes, width, data):
    width = min(width, len(sizes))
    rows = [STRIDE * shard + row for shard, size in enumerate(sizes) for row in range(size)]
    whole = plan_of(Shards(sizes, is_counted=True), width)(0, 3 * len(rows))
    assert np.sort(whole.position.reshape(3, -1)).tolist() == [rows] * 3
    assert [len(set(keys)) for keys in whole.epoch_key.reshape(3, -1).tolist()] == [1, 1, 1]
    assert len(set(whole.epoch_key.tolist())) == 3

    start = data.draw(st.integers(0, 3 * len(rows) - 1))
    stop = data.draw(st.integers(start + 1, 3 * len(rows)))
    resumed = plan_of(Shards(sizes, is_counted=False), width)(start, stop)
    assert resumed.position.tolist() == whole.position[start:stop].tolist()
    assert resumed.epoch_key.tolist() == whole.epoch_key[start:stop].tolist()


def test_a_window_has_few_shards_from_all_over_the_source_and_differs_by_epoch_and_seed():
    def windows(seed):
        plan = plan_of(Shards([50] * 40, is_counted=True), width=4, batch_size=200, seed=seed)
        return (plan(0, 20).position // STRIDE).reshape(20, 200)

    shards = windows(seed=0)
    for window in shards:
        # With ten shards for each of four classes, every stretch of 40 samples has every class.
        assert sorted(np.unique(window) // 10) == [0, 1, 2, 3]
        assert len(set(window[:40] // 10)) == 4
    assert not np.array_equal(np.sort(shards[:10]), np.sort(shards[10:]))
    assert not np.array_equal(np.sort(shards), np.sort(windows(seed=1)))


def test_only_the_first_window_is_counted_at_first_and_the_next_is_announced_halfway():
    shards = Shards([10] * 1000, is_counted=False)
    plan = plan_of(shards, width=4, batch_size=10)
    plan(0, 2)
    assert (shards.training_sizes != UNCOUNTED).sum() == 4
    assert shards.announced == []
    plan(2, 3)
    announced = shards.announced
    assert set(plan(4, 8).position // STRIDE) == set(announced)
