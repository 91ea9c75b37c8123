"""Which rows are held out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.data.split import split_episodes, split_rows
from raytrain_app.job.resolver import resolve
from tests.data.support import training_samples, validation_samples
from tests.support.datasets import write_parquet
from tests.support.jobs import table_job

FRACTIONS = st.sampled_from([0, 0.01, 0.1, 0.5, 0.99])


def all_rows(subset):
    return subset.rows(np.arange(len(subset)))


def assert_divides_the_rows(split, total_rows):
    assert sorted([*all_rows(split.training), *all_rows(split.validation)]) == list(range(total_rows))
    assert len(split.training) > 0


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=40), fraction=FRACTIONS)
def test_a_split_of_episodes_divides_the_rows_and_keeps_episodes_whole(lengths, fraction):
    split = split_episodes(np.cumsum([0, *lengths]), fraction)
    assert_divides_the_rows(split, sum(lengths))
    should_hold_out = fraction > 0 and len(lengths) > 1
    assert (len(split.validation) > 0) == should_hold_out
    episode_of_row = np.repeat(np.arange(len(lengths)), lengths)
    assert set(episode_of_row[all_rows(split.training)]).isdisjoint(episode_of_row[all_rows(split.validation)])


@given(total_rows=st.integers(1, 240), fraction=FRACTIONS)
def test_a_split_of_a_table_divides_the_rows(total_rows, fraction):
    split = split_rows(total_rows, fraction)
    assert_divides_the_rows(split, total_rows)
    should_hold_out = fraction > 0 and total_rows > 1
    assert (len(split.validation) > 0) == should_hold_out


def test_an_explicit_validation_source_is_all_that_is_held_out(tmp_path):
    zeros = write_parquet(tmp_path / "0.parquet", {"x": [0.0] * 20, "target": [0.0] * 20})
    ones = write_parquet(tmp_path / "1.parquet", {"x": [1.0] * 20, "target": [0.0] * 20})
    resolved = resolve(table_job(zeros, {"data.sources.1": {"path": ones, "split": "validation"}}))
    training = training_samples(resolved)
    assert set(training.inputs["x"]) == {0}
    assert len(set(training.tags["index"])) == 20
    assert validation_samples(resolved).inputs["x"].tolist() == [1] * 20
