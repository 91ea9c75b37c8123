"""From a store's rows to inputs, masks and token counts."""

import math

import numpy as np

from raytrain_app.batch import Batch
from raytrain_app.data.store import Store
from raytrain_app.spec import Chunks, DataSpec, Robot, Table


def chunks(store: Store, rows: np.ndarray, layout: Chunks, robot: Robot, spec: DataSpec) -> Batch:
    """A chunk stops at its episode's end, where the last action repeats under the mask."""
    arrays, starts = store.arrays, store.episode_starts
    episode = np.searchsorted(starts, rows, side="right") - 1
    steps, end = rows[:, None] + np.arange(layout.horizon), starts[episode + 1][:, None]
    real = steps < end
    state = np.zeros((len(rows), *spec.columns["state"].shape), np.float32)
    action = np.zeros((len(rows), *spec.columns["action"].shape), np.float32)
    mask = np.zeros(action.shape, bool)
    state[:, : robot.state.width] = robot.state.normalise(arrays["state"][rows])
    action[..., : robot.action.width] = robot.action.normalise(arrays["action"][np.minimum(steps, end - 1)])
    mask[..., : robot.action.width] = real[..., None]
    tags = {"index": arrays["#index"][rows], "episode": arrays["#episode"][rows], "frame": rows - starts[episode]}
    return Batch(
        {"state": state, "action": action}, {"action": mask}, {"action": real.sum(1) * robot.action.width}, tags
    )


def table(store: Store, rows: np.ndarray, layout: Table, spec: DataSpec) -> Batch:
    none = np.full(len(rows), -1)
    inputs = {name: store.arrays[name][rows].astype(column.dtype, copy=False) for name, column in spec.columns.items()}
    batch = Batch(inputs, {}, {}, {"index": rows, "episode": none, "frame": none})
    for kind, tokens in layout.tokens.items():
        values = inputs[tokens.column]
        if tokens.mask not in inputs:
            batch.tokens[kind] = np.full(len(rows), math.prod(values.shape[1:]))
            continue
        given = inputs[tokens.mask] > 0
        mask = np.broadcast_to(given.reshape(given.shape + (1,) * (values.ndim - given.ndim)), values.shape).copy()
        # Masking a NaN afterwards would clean the loss and still poison the gradient.
        if values.dtype.kind == "f":
            values[~mask & ~np.isfinite(values)] = 0
        batch.masks[kind], batch.tokens[kind] = mask, mask.sum(tuple(range(1, mask.ndim)), np.int64)
    return batch
