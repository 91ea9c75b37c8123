"""The samples that could not be read. Their inputs are placeholders, which the model must never see."""

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import describe_sample, identify_sample
from raytrain_app.core.read_errors import fatal_message
from raytrain_app.core.spec import DataSpec
from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import JobError

KIND = "unreadable"


def rows_by_reason(batch: Batch, among: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the unreadable ones among these rows, grouped by why they could not be read."""
    groups: dict[str, list[int]] = {}
    for row in np.intersect1d(batch.unreadable_rows(), among):
        groups.setdefault(str(batch.tags["error"][row]), []).append(row)
    return {reason: np.array(rows) for reason, rows in groups.items()}


def find_fatal_read(batch: Batch, data: DataSpec) -> RankError | None:
    """Returns the error for the first sample whose reading has shown a mistake in the job, if there is one."""
    for reason, rows in rows_by_reason(batch, among=batch.unreadable_rows()).items():
        if (message := fatal_message(reason)) is not None:
            return RankError(message, JobError, culprit=describe_sample(identify_sample(data, batch.tags, rows[0])))
    return None
