"""A rank of a sharded run screens and blames its rows alone, while the others serve it."""

import pytest

from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.engine.crashes.test_dying_rows import drops, make_job
from tests.support import toys
from tests.support.jobs import exported, plain_table_loop, run_engine
from tests.support.poison import POISON, assert_same_weights, drive

FULL = {"scaling.shard": "full", "scaling.blocks": ["first", "second"], "train.steps": 4}
pytestmark = pytest.mark.slow


@pytest.fixture
def rows(tmp_path):
    """The rows of step 3. Those in odd places are rank 1's."""
    batches = resolve(make_job(tmp_path, name="clean")).training_batches(DataShard(), 2)
    return next(iter(batches)).tags["index"].tolist()


def test_a_row_that_ends_its_process_costs_only_itself(tmp_path, rows):
    job = make_job(tmp_path, {rows[3]: POISON, rows[0]: toys.NAN_GRAD}, overrides=FULL, phase="backward")
    outcome = drive(job, tmp_path / "run", world_sizes=(2,))

    assert outcome.results == [True, True]
    assert drops(tmp_path / "run") == {(3, "backward", rows[3])}
    assert drops(tmp_path / "run", "nonfinite_grad") == {(3, "backward", rows[0])}
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))


def test_a_row_that_raises_is_named_on_all_ranks(tmp_path, rows):
    job = make_job(tmp_path, {rows[3]: POISON}, overrides=FULL, how="raise")
    for result in run_engine(job, tmp_path / "run", world_size=2, may_fail=True):
        assert result.message.startswith(f"Rank 1 failed at step 3, on rows.parquet row {rows[3]}:")
