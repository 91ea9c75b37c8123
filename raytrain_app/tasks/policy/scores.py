"""The open-loop scores of a policy: the error of its sampled actions, and the errors of two baselines."""

from collections.abc import Callable, Iterator

import numpy as np

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import DataSpec, Robot

# The data pipeline chooses the held-out rows to score, and marks their steps as tokens of the kind `scored`.
SCORES = (
    Term("action_error", kind="scored", baselines=("hold_error", "mean_action_error")),
    Term("hold_error", kind="scored"),
    Term("mean_action_error", kind="scored"),
)


def open_loop_errors(batch: Batch, data: DataSpec, sample_actions: Callable[[Batch], np.ndarray]) -> Arrays:
    """Returns the mean absolute error of each step, as `[B, horizon]` in raw units, for each of `SCORES`.

    `sample_actions` is called only on the rows that are scored, and the other rows have zeros. A robot that cannot
    hold its state has NaN for `hold_error`, which leaves it out of that baseline.
    """
    errors = {score.name: np.zeros(batch.masks["scored"].shape, np.float32) for score in SCORES}
    scored_rows = np.flatnonzero(batch.tokens["scored"])
    if len(scored_rows) == 0:
        return errors
    scored_batch = batch.take(scored_rows)
    sampled_actions = sample_actions(scored_batch)
    for robot, row_mask in robots_in(scored_batch, data):
        width = robot.action.width
        true_actions = scored_batch.inputs["raw_action"][row_mask, :, :width]
        predictions = {
            "action_error": sampled_actions[row_mask],
            "hold_error": robot.hold(scored_batch.inputs["raw_state"][row_mask]),
            "mean_action_error": np.array(robot.mean_action),
        }
        for name, prediction in predictions.items():
            value_errors = robot.action_errors(prediction[..., :width], true_actions)
            errors[name][scored_rows[row_mask]] = value_errors.mean(axis=-1)
    return errors


def robots_in(batch: Batch, data: DataSpec) -> Iterator[tuple[Robot, np.ndarray]]:
    """Yields each robot that the batch holds, with a boolean mask of its rows."""
    embodiments = batch.tags["embodiment"]
    for index in np.unique(embodiments):
        yield data.robots[data.embodiments[index]], embodiments == index
