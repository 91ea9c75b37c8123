"""Describes an embodiment as a `Robot`, from its training frames, before any model sees them."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from raytrain_app.core.spec import Chunks, Normaliser, Robot
from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.normalise import FitResult
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError, format_list

WarnFn = Callable[[str], None]

# An action dimension is taken to be a target for the same dimension of the state if its distance from that state is
# less than this fraction of its distance from its own mean.
_MAX_TRACKING_RATIO = 0.5
_DISTANCE_CAP_QUANTILE = 0.99
# Fine-tuning warns of a dimension if the earlier run's normalisation clips more than this fraction of its values.
_MAX_CLIPPED_FRACTION = 0.02
# A difference between two values is never a glitch if it is within this many times the span of the values.
_PLAUSIBLE_SPANS = 1.5
# Rates are compared and stored with this many decimals.
_HZ_DECIMALS = 2


@dataclass(frozen=True)
class _FrameSample:
    """Evenly spaced training frames. Each also has an action from some way into its chunk, and the state after it."""

    state: np.ndarray
    action: np.ndarray
    later_action: np.ndarray
    later_state: np.ndarray
    # The distinct instructions of the frames.
    texts: set[str]


def describe_robot(
    name: str, sources: Sequence[PreparedSource], layout: Chunks, earlier_robot: Robot | None, warn: WarnFn
) -> Robot:
    """Describes the embodiment `name`. An `earlier_robot` keeps its normalisation, so that its weights stay valid."""
    check_widths(name, sources, earlier_robot)
    cameras = _camera_keys(sources, earlier_robot)
    training_sources = [source for source in sources if len(source.training)]
    if not training_sources:
        if earlier_robot is None:
            raise JobError(f"{name} has only validation sources. Add one to train on, or correct their `embodiment`.")
        return earlier_robot.model_copy(update={"cameras": cameras})

    sample = _sample_frames(training_sources, layout.horizon)
    state_fit = normalise.fit(sample.state, layout.normalisation)
    action_fit = normalise.fit(sample.action, layout.normalisation)
    _warn_of_odd_dimensions(f"{name}: state", state_fit, warn)
    _warn_of_odd_dimensions(f"{name}: action", action_fit, warn)
    hz = _common_hz(name, sources, warn)
    tracked = tracked_dimensions(sample.state, sample.action, action_fit)
    relative = _relative_dimensions(name, sources, earlier_robot, default=tracked)

    targets = sample.action.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        targets[:, relative] = sample.later_action[:, relative] - sample.state[:, relative]
        state_changes = sample.later_state - sample.state
    state_width = sample.state.shape[1]
    action_width = sample.action.shape[1]
    robot = Robot(
        state=state_fit.normaliser,
        action=_fit_differences(targets, action_fit, layout.normalisation),
        change=_fit_differences(state_changes, state_fit, layout.normalisation),
        relative=relative,
        # A state and an action of the same width are taken to be the same joints, whether or not they track.
        held=list(range(action_width)) if state_width == action_width else tracked,
        mean_action=action_fit.means,
        cameras=cameras,
        text=next(iter(sample.texts)) if len(sample.texts) == 1 else None,
        hz=hz,
    )
    if earlier_robot is not None:
        robot = _with_earlier_normalisation(robot, earlier_robot)
        _warn_of_clipping(f"{name}: state", robot.state, sample.state, warn=warn)
        _warn_of_clipping(f"{name}: action", robot.action, targets, warn=warn)
    return robot


def check_widths(name: str, sources: Sequence[PreparedSource], earlier_robot: Robot | None) -> None:
    """Raises unless an embodiment's sources, and the earlier run's robot, agree on the widths of state and action."""
    for vector in ("state", "action"):
        width_by_source = {source.name: _width(source, vector) for source in sources}
        if len(set(width_by_source.values())) > 1:
            widths = format_list(f"{width} in {source_name}" for source_name, width in width_by_source.items())
            raise JobError(
                f"The sources of the embodiment {name} differ in the width of their {vector}: {widths}. "
                "Give each its own `embodiment`."
            )
        if earlier_robot is None:
            continue
        width = _width(sources[0], vector)
        earlier_width = getattr(earlier_robot, vector).width
        if width != earlier_width:
            raise JobError(
                f"{name}'s {vector} has {width} values, and had {earlier_width} in the run that "
                "the weights come from. Give this source a new `embodiment`."
            )


def mismatch_warnings(source: PreparedSource, robot: Robot) -> list[str]:
    """Returns a warning for each way in which a source differs from the robot that a model was trained on."""
    warnings = []
    for key in robot.cameras:
        if key not in source.cameras:
            warnings.append(f"{source.name} lacks the camera {key}, so it is masked.")
    if source.hz and robot.hz and round(source.hz, _HZ_DECIMALS) != robot.hz:
        warnings.append(
            f"{source.name} steps at {source.hz:.4g} Hz, and the model at {robot.hz:.4g}. Set its `stride`."
        )
    return warnings


def tracked_dimensions(state: np.ndarray, action: np.ndarray, action_fit: FitResult) -> list[int]:
    """Returns the action dimensions that stay close to the same dimension of the state, as a joint's target does."""
    tracked = []
    for dimension, (positions, commands) in enumerate(zip(state.T, action.T, strict=False)):
        is_finite = np.isfinite(positions) & np.isfinite(commands)
        if dimension in action_fit.normaliser.constant or not is_finite.any():
            continue
        positions = positions[is_finite].astype(np.float64)
        commands = commands[is_finite].astype(np.float64)
        distance_from_state = _robust_distance(commands, positions)
        distance_from_mean = _robust_distance(commands, action_fit.means[dimension])
        if distance_from_state < _MAX_TRACKING_RATIO * distance_from_mean:
            tracked.append(dimension)
    return tracked


def _robust_distance(values: np.ndarray, reference: np.ndarray | float) -> float:
    """Returns the mean absolute difference, with the largest differences capped.

    Glitches would swamp a plain mean, and a median would miss a joint that is mostly at rest.
    """
    distances = np.abs(values - reference)
    return np.minimum(distances, np.quantile(distances, _DISTANCE_CAP_QUANTILE)).mean()


def similar_name_warnings(embodiments: Sequence[str]) -> list[str]:
    """Returns a warning for each group of embodiments that are probably one robot, spelt in several ways."""
    spellings_by_stem = defaultdict(list)
    for name in embodiments:
        # LeRobot calls the same arm both `so100` and `so100_follower`.
        stem = re.sub(r"[\W_]|follower", "", name.casefold())
        spellings_by_stem[stem].append(name)
    return [
        f"{format_list(spellings)} may be one robot. To share its layers, give their sources one `embodiment`."
        for spellings in spellings_by_stem.values()
        if len(spellings) > 1
    ]


def format_ranges(numbers: Sequence[int]) -> str:
    """Formats ascending numbers with the consecutive ones as ranges, as in "0-2, 5"."""
    group_starts = np.flatnonzero(np.diff(numbers) > 1) + 1
    groups = np.split(np.array(numbers), group_starts)
    return format_list(f"{group[0]}-{group[-1]}" if len(group) > 1 else group[0] for group in groups)


def _width(source: PreparedSource, vector: str) -> int:
    return source.store.columns[vector].shape[0]


def _camera_keys(sources: Sequence[PreparedSource], earlier_robot: Robot | None) -> list[str]:
    """Returns all the robot's cameras. The earlier ones come first, so that each keeps its slot in the images."""
    keys = list(earlier_robot.cameras) if earlier_robot else []
    for source in sources:
        keys.extend(source.cameras)
    return list(dict.fromkeys(keys))


def _sample_frames(sources: Sequence[PreparedSource], horizon: int) -> _FrameSample:
    total_rows = sum(len(source.training) for source in sources)
    spacing = max(1.0, total_rows / normalise.MAX_ROWS)
    samples = [_sample_source(source, spacing, horizon) for source in sources]
    return _FrameSample(
        state=np.concatenate([sample.state for sample in samples]),
        action=np.concatenate([sample.action for sample in samples]),
        later_action=np.concatenate([sample.later_action for sample in samples]),
        later_state=np.concatenate([sample.later_state for sample in samples]),
        texts={text for sample in samples for text in sample.texts},
    )


def _sample_source(source: PreparedSource, spacing: float, horizon: int) -> _FrameSample:
    # Stopping half a row early keeps rounding error from giving a position past the end.
    positions = np.arange(0, len(source.training) - 0.5, spacing).astype(int)
    rows = source.training.rows(positions)
    arrays = source.store.arrays
    episode_starts = source.store.episode_starts
    last_rows = episode_starts[np.searchsorted(episode_starts, rows, side="right")] - 1
    # The frames cycle through the steps of a chunk, so that the sample covers every step equally.
    steps_ahead = np.arange(len(rows)) % horizon
    later_rows = rows + steps_ahead * source.stride
    return _FrameSample(
        state=arrays["state"][rows],
        action=arrays["action"][rows],
        later_action=arrays["action"][np.minimum(later_rows, last_rows)],
        later_state=arrays["state"][np.minimum(later_rows + source.stride, last_rows)],
        texts={source.texts[code] for code in np.unique(arrays["#text"][rows])},
    )


def _warn_of_odd_dimensions(subject: str, result: FitResult, warn: WarnFn) -> None:
    if result.normaliser.constant:
        warn(f"{subject} dimensions {format_ranges(result.normaliser.constant)} are constant.")
    if result.glitched:
        warn(f"{subject} dimensions {format_ranges(result.glitched)} have outliers, which are clipped.")


def _common_hz(name: str, sources: Sequence[PreparedSource], warn: WarnFn) -> float | None:
    """Returns the rate at which the sources step, or None if they declare none or disagree."""
    rates = {round(source.hz, _HZ_DECIMALS) for source in sources if source.hz}
    if len(rates) > 1:
        warn(f"{name}'s sources step at {format_list(sorted(rates))} Hz. Set `stride` on the faster ones to match.")
    return rates.pop() if len(rates) == 1 else None


def _relative_dimensions(
    name: str, sources: Sequence[PreparedSource], earlier_robot: Robot | None, default: list[int]
) -> list[int]:
    """Returns the action dimensions to learn relative to the state. The job and the earlier run must agree on them."""
    choices = {tuple(sorted(set(source.relative))) for source in sources if source.relative is not None}
    if earlier_robot is not None:
        choices.add(tuple(earlier_robot.relative))
    if len(choices) > 1:
        raise JobError(
            f"{name} has `relative` set to {format_list(map(list, choices))}, here or in run.init_from. Choose one."
        )
    relative = list(choices.pop()) if choices else default
    common_width = min(_width(sources[0], "state"), _width(sources[0], "action"))
    if relative and relative[-1] >= common_width:
        raise JobError(
            f"{name}: `relative` has dimension {relative[-1]}. Its state and action share 0 to {common_width - 1}."
        )
    return relative


def _fit_differences(differences: np.ndarray, absolute_fit: FitResult, kind: str) -> Normaliser:
    """Fits a normaliser to differences between values, given the fit of the values themselves.

    Among differences, a gripper's one stroke would look like a glitch. The span of the values shows that it is real.
    """
    plausible_bounds = [_PLAUSIBLE_SPANS * span for span in absolute_fit.spans]
    return normalise.fit(differences, kind, plausible_bounds).normaliser


def _with_earlier_normalisation(robot: Robot, earlier_robot: Robot) -> Robot:
    """Returns the robot with the earlier run's normalisers. It keeps its instruction only if that run had the same."""
    changes = {
        "state": _merge_normalisers(earlier_robot.state, robot.state),
        "action": _merge_normalisers(earlier_robot.action, robot.action),
        "change": _merge_normalisers(earlier_robot.change, robot.change),
        "text": robot.text if robot.text == earlier_robot.text else None,
    }
    return robot.model_copy(update=changes)


def _merge_normalisers(earlier: Normaliser, current: Normaliser) -> Normaliser:
    """Keeps `earlier`, except where it was constant. Such a dimension has no scale worth keeping, and may move now."""
    mean = list(earlier.mean)
    scale = list(earlier.scale)
    for dimension in earlier.constant:
        mean[dimension] = current.mean[dimension]
        scale[dimension] = current.scale[dimension]
    still_constant = [dimension for dimension in earlier.constant if dimension in current.constant]
    return Normaliser(mean=mean, scale=scale, limit=earlier.limit, constant=still_constant)


def _warn_of_clipping(subject: str, normaliser: Normaliser, values: np.ndarray, warn: WarnFn) -> None:
    is_clipped = np.abs(normaliser.normalise(values)) == normalise.LIMIT
    dimensions = np.flatnonzero(is_clipped.mean(axis=0) > _MAX_CLIPPED_FRACTION).tolist()
    if dimensions:
        warn(
            f"{subject} dimensions {format_ranges(dimensions)} often lie "
            "beyond the earlier run's range, and are clipped. Give its sources a new `embodiment`."
        )
