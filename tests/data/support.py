"""What the tests of the data package have in common."""

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support.jobs import policy_job, table_job

# The tests write these rows in every format, and expect to read the same back.
ROWS = [{"x": [n, n / 2], "target": n * 1.5, "embodiment": "é" if n % 2 else "b"} for n in range(40)]


def training_samples(resolved):
    """Returns every sample that the run would train on, as one batch."""
    return Batch.join(list(resolved.training_batches(DataShard(), steps_taken=0)))


def validation_samples(resolved):
    return Batch.join(list(resolved.validation_batches(DataShard())))


def read_table(path, overrides=None):
    """Returns every row of a table as one batch, in the table's order, and the DataSpec."""
    one_epoch = {"data.validation": 0, "train.epochs": 1, "train.batch_size": 1, "task.model": None}
    resolved = resolve(table_job(path, one_epoch | (overrides or {})))
    batch = training_samples(resolved)
    return batch.take(np.argsort(batch.tags["index"])), resolved.mixture.spec


def assert_has_the_rows(batch, spec):
    assert batch.inputs["x"].tolist() == [row["x"] for row in ROWS]
    assert batch.inputs["x"].dtype == "float32"
    assert batch.inputs["target"].tolist() == [row["target"] for row in ROWS]
    embodiments = [spec.embodiments[position] for position in batch.tags["embodiment"]]
    assert embodiments == [row["embodiment"] for row in ROWS]


def prepare_store(root, **overrides):
    """Prepares a LeRobot folder, and returns its store."""
    (source,) = resolve(policy_job(root, **overrides)).mixture.sources
    return source.store
