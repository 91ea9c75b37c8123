"""Finds the robots whose few episodes give a policy nothing to learn from one state alone.

A joint passes the same position on its way out and on its way back. With many episodes, the rest of the state tells
the two apart. With few, a network can only memorise them, and then does worse on a new episode than one that stays
still. Earlier states show which way the joint is moving.

The test cross-validates two simple predictors on the training episodes, so it takes well under a second.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.core.robot import Robot
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import EpisodeSubset

# This is the history that a job gets if one of its robots needs any.
HISTORY = 4

_FOLDS = 3
_MAX_EPISODES = 50
# Fewer frames than this are too few to judge by.
_MIN_FRAMES = 1000
_MAX_FRAMES = 2000
_NEIGHBOURS = 5
# Frames with different instructions are this much further apart, in normalised units.
_INSTRUCTION_DISTANCE = 10.0
_RIDGE = 0.03
# A predictor beats holding the state if its error is below this share of that baseline's.
_WINNING_SHARE = 0.9


class _Frames(NamedTuple):
    """Some training frames of one robot, in raw units."""

    state: np.ndarray
    actions: np.ndarray
    episode: np.ndarray
    text: np.ndarray


def has_few_episodes(sources: Sequence[PreparedSource]) -> bool:
    """Returns whether a robot with these sources is worth testing. It reads no frames."""
    subsets = [source.training for source in sources if source.is_sampled]
    episodes = sum(len(subset.start_rows) for subset in subsets if isinstance(subset, EpisodeSubset))
    return _FOLDS <= episodes < _MAX_EPISODES and sum(map(len, subsets)) >= _MIN_FRAMES


def needs_history(robot: Robot, sources: Sequence[PreparedSource], horizon: int) -> bool:
    """Returns whether predictions from one state fail to beat holding that state. `sources` are the robot's."""
    if not robot.held and not robot.rates:
        return False
    frames = _sample_frames([source for source in sources if source.is_sampled and len(source.training)], horizon)
    episodes, episode_ranks = np.unique(frames.episode, return_inverse=True)
    if len(episodes) < _FOLDS:
        return False

    texts = frames.text[:, None] == np.unique(frames.text)
    state = np.hstack([robot.normalise_state(frames.state), _INSTRUCTION_DISTANCE * texts])
    targets = robot.normalise_actions(frames.actions, frames.state).reshape(len(state), -1)
    folds = episode_ranks % _FOLDS

    def error(normalised: np.ndarray) -> float:
        actions = robot.restore_actions(normalised.reshape(frames.actions.shape), frames.state)
        return float(robot.action_errors(actions, frames.actions).mean())

    hold_error = robot.action_errors(robot.hold(frames.state), frames.actions).mean()
    state_error = min(error(_linear(state, targets, folds)), error(_nearest(state, targets, folds)))
    return bool(state_error > _WINNING_SHARE * hold_error > 0)


def _sample_frames(sources: Sequence[PreparedSource], horizon: int) -> _Frames:
    """Returns evenly spaced frames, without those that hold a NaN or an infinity."""
    spacing = -(-sum(len(source.training) for source in sources) // _MAX_FRAMES)
    parts = []
    first_episode = 0
    for source in sources:
        rows = source.training.rows(np.arange(0, len(source.training), spacing))
        starts = source.store.episode_starts
        episodes = np.searchsorted(starts, rows, side="right") - 1
        chunk_rows = np.minimum(rows[:, None] + np.arange(horizon) * source.stride, starts[episodes + 1, None] - 1)
        part = _Frames(
            state=source.read("state", rows),
            actions=source.read("action", chunk_rows),
            episode=first_episode + episodes,
            text=np.array(source.texts)[source.store.arrays["#text"][rows]],
        )
        parts.append(part)
        first_episode += len(starts)
    frames = _Frames(*map(np.concatenate, zip(*parts, strict=True)))
    is_finite = np.isfinite(frames.state).all(axis=1) & np.isfinite(frames.actions).all(axis=(1, 2))
    return _Frames(*(values[is_finite] for values in frames))


def _linear(inputs: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predicts each fold's targets by ridge regression on the other folds."""
    predictions = np.empty_like(targets)
    for fold in range(_FOLDS):
        known = folds != fold
        centred = inputs - inputs[known].mean(axis=0)
        gram = centred[known].T @ centred[known] + _RIDGE * known.sum() * np.eye(inputs.shape[1])
        weights = np.linalg.solve(gram, centred[known].T @ targets[known])
        predictions[~known] = centred[~known] @ weights + targets[known].mean(axis=0)
    return predictions


def _nearest(inputs: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predicts each target as the mean of those of the nearest frames in the other folds."""
    # A row's own squared length is left out of its distances, because it does not change their order.
    distances = np.square(inputs).sum(axis=1) - 2 * inputs @ inputs.T
    distances[folds[:, None] == folds] = np.inf
    count = min(_NEIGHBOURS, len(inputs) - 1)
    return targets[np.argpartition(distances, count, axis=1)[:, :count]].mean(axis=1)
