"""Builds the content of `eval.json`.

Every task has its validation metrics there. A policy also has some predicted action chunks for the report to plot,
and `sim_results` adds its closed-loop scores.
"""

import math
from typing import Any

import numpy as np
import torch

from raytrain_app.core.contract import Task
from raytrain_app.core.crashes import CrashFindings
from raytrain_app.core.robot import Robot, unwrap
from raytrain_app.data.plan import SampleIndices
from raytrain_app.data.source import PreparedSource
from raytrain_app.inference import Trained
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.tasks.policy.controller import chunk_layout
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.stats import Row
from raytrain_app.utils.hashing import keyed_hash

_MAX_PLOTTED_ROBOTS = 12
_MAX_PLOTTED_CHUNKS = 8
_MAX_PLOTTED_DIMENSIONS = 3
_MAX_PLOTTED_FRAMES = 1000
# Dimensions dominate if each varies this many times as much as the median one, and they have this share of the total.
_DOMINANT_RATIO = 15
_DOMINANT_SHARE = 0.75


@torch.no_grad()
def build_results(
    resolved: ResolvedJob, trained: Trained, *, export_name: str, row: Row, device: torch.device, crashes: CrashFindings
) -> dict[str, Any]:
    """Returns the content of `eval.json`. `row` is a row of metrics that holds the model's validation scores."""
    task = trained.task
    chunks: dict[str, Any] = {}
    if is_policy(task):
        for source_index, prepared in enumerate(resolved.mixture.sources):
            embodiment = prepared.embodiment
            needs_plot = embodiment not in chunks and len(chunks) < _MAX_PLOTTED_ROBOTS
            if needs_plot and task.metrics and len(prepared.validation):
                plot = _predict_chunks(
                    resolved, source_index, task=task, model=trained.model, device=device, crashes=crashes
                )
                if plot is not None:
                    chunks[embodiment] = plot
    return {
        "format_version": scores.FORMAT_VERSION,
        "export": export_name,
        "step": trained.meta["step"],
        "metrics": {key: value for key, value in row.items() if key.startswith("val")},
        "embodiments": task.data.embodiments,
        "chunks": chunks,
        "closed_loop": {},
        "dominant_dimensions": {name: _dominant_dimensions(robot) for name, robot in task.data.robots.items()},
    }


def is_policy(task: Task) -> bool:
    """Returns whether the task chooses a robot's actions, and samples them for a held-out batch with `act`."""
    return bool(task.data.robots) and getattr(task, "acts", False) and hasattr(task, "act")


def _dominant_dimensions(robot: Robot) -> list[int]:
    """Returns the action dimensions whose units are so small that they make up most of a mean error."""
    if robot.action_summary is None or not any(robot.action_summary.std):
        return []
    deviations = np.array(robot.action_summary.std)
    typical = np.quantile(deviations[deviations > 0], 0.5, method="lower")
    is_large = deviations > _DOMINANT_RATIO * typical
    is_dominant = deviations[is_large].sum() > _DOMINANT_SHARE * deviations.sum()
    return np.flatnonzero(is_large).tolist() if is_dominant else []


def _predict_chunks(
    resolved: ResolvedJob,
    source_index: int,
    *,
    task: Any,
    model: torch.nn.Module,
    device: torch.device,
    crashes: CrashFindings,
) -> dict[str, Any] | None:
    """Returns the true actions of a source's first held-out episode, and chunks predicted at points spread over it."""
    source = resolved.mixture.sources[source_index]
    episode_rows = _first_validation_episode(source)
    num_frames = episode_rows.stop - episode_rows.start
    frames_per_chunk = chunk_layout(task).horizon * source.stride
    # Neighbouring chunks overlap by less than half, so that the plot stays readable.
    chunk_spacing = max(frames_per_chunk // 2 + 1, math.ceil(num_frames / _MAX_PLOTTED_CHUNKS))
    chunk_starts = np.arange(0, num_frames, chunk_spacing)

    # The validation set starts with this episode, so a frame's number is also its position in that set.
    source_indices = np.full(len(chunk_starts), source_index)
    indices = SampleIndices(source=source_indices, position=chunk_starts, key=keyed_hash(chunk_starts))
    batch = resolved.mixture.load(indices, is_validation=True)
    chunk_starts = np.delete(chunk_starts, batch.unreadable_rows())
    batch = batch.without_unreadable()
    chunk_starts = chunk_starts[~crashes.is_convicted(batch)]
    batch = crashes.without_convicted(batch)
    if not len(batch):
        return None
    # Unwrapped angles are plotted without jumps of a whole turn.
    angles = task.data.robots[source.embodiment].action_angles
    true_actions = unwrap(source.read("action", episode_rows), angles)
    predicted_chunks = unwrap(task.act(model, batch, device), angles)

    dimensions = _most_varied_dimensions(true_actions)
    predictions = []
    for start, chunk in zip(chunk_starts, predicted_chunks, strict=True):
        # A chunk is cut off where the episode ends.
        chunk_frames = np.arange(start, min(start + frames_per_chunk, num_frames), source.stride)
        actions = chunk[: len(chunk_frames), dimensions]
        predictions.append({"frames": chunk_frames.tolist(), "actions": _to_json_rows(actions)})
    plotted_frames = np.arange(0, num_frames, math.ceil(num_frames / _MAX_PLOTTED_FRAMES))
    return {
        "episode": int(batch.tags["episode"][0]),
        "dimensions": dimensions.tolist(),
        "frames": plotted_frames.tolist(),
        "true": _to_json_rows(true_actions[plotted_frames][:, dimensions]),
        "predicted": predictions,
    }


def _first_validation_episode(source: PreparedSource) -> slice:
    """Returns the store's rows from the first held-out row to the end of its episode."""
    first_position = np.zeros(1, int)
    (first_row,) = source.validation.rows(first_position)
    episode_starts = source.store.episode_starts
    next_episode = np.searchsorted(episode_starts, first_row, side="right")
    return slice(int(first_row), int(episode_starts[next_episode]))


def _most_varied_dimensions(actions: np.ndarray) -> np.ndarray:
    """Returns, in ascending order, the few dimensions with the largest standard deviation."""
    deviations = np.nan_to_num(actions).astype(np.float64).std(axis=0)
    largest_first = np.argsort(-deviations, kind="stable")
    return np.sort(largest_first[:_MAX_PLOTTED_DIMENSIONS])


def _to_json_rows(values: np.ndarray) -> list[list[float | None]]:
    rows = []
    for row in values.tolist():
        rows.append([_to_json_number(value) for value in row])
    return rows


def _to_json_number(value: float) -> float | None:
    """Rounds to five significant digits, to keep the file small. JSON has no NaN or infinity, so those become null."""
    return float(f"{value:.5g}") if math.isfinite(value) else None
