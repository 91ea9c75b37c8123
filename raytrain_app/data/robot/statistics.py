"""Describes an embodiment as a `Robot`, from its training frames, before any model sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_app.core.notes import Note
from raytrain_app.core.robot import Counterpart, Normaliser, Robot, by_position, learnt, subtract, unwrap
from raytrain_app.core.spec import Chunks
from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.angles import AnglesByVector, find_angles
from raytrain_app.data.robot.comparison import compare_values
from raytrain_app.data.robot.counterparts import Matcher, Pairing
from raytrain_app.data.robot.earlier import (
    check_depth,
    check_listed_angles,
    clipping_notes,
    merge_angles,
    version_1_corrections,
    with_earlier_normalisation,
)
from raytrain_app.data.robot.frames import VECTORS, FrameSample, Survey, join_steps, sample_frames, survey_sources
from raytrain_app.data.robot.names import format_dimensions, format_ranges
from raytrain_app.data.robot.normalise import FitResult
from raytrain_app.data.robot.pooling import embodiment_names
from raytrain_app.data.robot.seen import masked_cameras, trained_instructions
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError, format_list

# A difference between two values is never a glitch if it is within this many times the span of the values.
_PLAUSIBLE_SPANS = 1.5
# Rates are compared and stored with this many decimals.
_HZ_DECIMALS = 2

_Labels = Mapping[str, Sequence[str]]


def describe_robot(
    name: str, sources: Sequence[PreparedSource], layout: Chunks, earlier_robot: Robot | None, notes: list[Note]
) -> Robot:
    """Describes the embodiment `name`. An `earlier_robot` keeps its normalisation, so that its weights stay valid."""
    cameras = _camera_keys(sources, earlier_robot)
    if not any(len(source.training) for source in sources):
        if earlier_robot is None:
            raise JobError(f"{name} has only validation sources. Add one to train on, or correct their `embodiment`.")
        return keep_robot(name, sources, earlier_robot, notes).model_copy(update={"cameras": cameras})

    check_depth(sources, kept_robot=None, notes=notes)
    labels = embodiment_names(sources, earlier_robot)
    surveys = survey_sources(sources)
    angles = find_angles(name, sources, surveys, notes)
    if all(source.angles is None for source in sources):
        notes += _learnt_angle_notes(name, angles, labels)
    if earlier_robot is not None:
        if any(source.angles is not None for source in sources):
            check_listed_angles(name, angles, earlier_robot)
        angles["state"] = merge_angles(earlier_robot.state_angles, angles["state"])
        angles["action"] = merge_angles(earlier_robot.action_angles, angles["action"])
    notes += compare_values(sources, surveys, earlier_robot, angles)

    sample = sample_frames(sources, layout.horizon, max_rows=normalise.MAX_ROWS)
    state_fit = normalise.fit(unwrap(sample.state, angles["state"]), layout.normalisation)
    action_fit = normalise.fit(unwrap(sample.action, angles["action"]), layout.normalisation)
    notes += _odd_dimension_notes(f"{name}: state", state_fit)
    notes += _odd_dimension_notes(f"{name}: action", action_fit)
    pairing = _pair(name, surveys, sample, action_fit=action_fit, labels=labels, angles=angles, notes=notes)
    relative_to = _relative_counterparts(name, sources, earlier_robot, pairing=pairing, notes=notes)
    relative = [pair.action for pair in relative_to]
    state_changes = subtract(sample.later_state, sample.state, angles["state"])
    robot = Robot(
        state=state_fit.normaliser,
        # This is replaced below, once the robot can work out its targets.
        action=action_fit.normaliser,
        change=_fit_differences(state_changes, state_fit, layout.normalisation),
        relative=relative,
        relative_to=None if relative_to == by_position(relative) else relative_to,
        **_hold_fields(pairing),
        mean_action=action_fit.means,
        cameras=cameras,
        text=next(iter(sample.texts)) if len(sample.texts) == 1 else None,
        hz=_common_hz(name, sources, notes),
        stride=_common_stride(sources),
        frame_sizes={key: size for source in sources for key, size in source.frame_sizes.items() if key in cameras},
        state_columns=_common_state_columns(sources),
        state_angles=angles["state"],
        action_angles=angles["action"],
        state_names=labels.get("state"),
        action_names=labels.get("action"),
        state_summary=state_fit.summary,
        action_summary=action_fit.summary,
        texts=trained_instructions(sources),
        masked_cameras=masked_cameras(sources, cameras),
    )

    targets = unwrap(sample.action, angles["action"]).copy()
    targets[:, relative] = robot.action_targets(sample.later_action[:, None], sample.state)[:, 0, relative]
    robot = robot.model_copy(update={"action": _fit_differences(targets, action_fit, layout.normalisation)})
    if earlier_robot is not None:
        robot = with_earlier_normalisation(robot, earlier_robot)
        notes += clipping_notes(f"{name}: state", robot.normalise_state(sample.state))
        notes += clipping_notes(f"{name}: action", robot.action.normalise(targets))
    return robot


def keep_robot(name: str, sources: Sequence[PreparedSource], robot: Robot, notes: list[Note]) -> Robot:
    """Returns the robot of a run that resumes or is scored. Only its scores may change, and never what it learnt."""
    lost_depth_cameras = check_depth(sources, kept_robot=robot, notes=notes)
    labels = embodiment_names(sources, robot)
    surveys = survey_sources(sources)
    found = find_angles(name, sources, surveys, notes)
    angles = {}
    for vector, known in (("state", robot.state_angles), ("action", robot.action_angles)):
        known_dimensions = {angle.dimension for angle in known}
        new = [angle for angle in found[vector] if angle.dimension not in known_dimensions]
        angles[vector] = [*known, *(angle.model_copy(update={"is_learnt": False}) for angle in new)]
    unlearnt = {vector: [angle for angle in angles[vector] if not angle.is_learnt] for vector in VECTORS}
    for subject in _angle_subjects(unlearnt, labels):
        text = f"{subject}, and these weights take it for a plain number. A new run.name learns it around the circle."
        notes.append(Note(text).about(name))
    # The run's own statistics have only its learnt angles unwrapped.
    notes += compare_values(sources, surveys, robot, {vector: learnt(angles[vector]) for vector in VECTORS})
    updated = robot.model_copy(update={"state_angles": angles["state"], "action_angles": angles["action"]})
    if not robot.is_version_1:
        return updated

    # Format version 1 paired the action with the state by position.
    sample = sample_frames(sources, horizon=1, max_rows=normalise.MAX_ROWS)
    action_fit = normalise.fit(unwrap(sample.action, angles["action"]))
    pairing = _pair(name, surveys, sample, action_fit=action_fit, labels=labels, angles=angles, notes=notes)
    mean_action = list(robot.mean_action)
    for angle in angles["action"]:
        mean_action[angle.dimension] = action_fit.means[angle.dimension]
    changes = {
        "mean_action": mean_action,
        "lost_depth_cameras": lost_depth_cameras,
        "texts": trained_instructions(sources) or None,
        "masked_cameras": masked_cameras(sources, robot.cameras),
    }
    updated = updated.model_copy(update=_hold_fields(pairing) | changes)
    notes += [note.about(name) for note in version_1_corrections(robot, updated, pairing)]
    return updated


def mismatch_warnings(source: PreparedSource, robot: Robot) -> list[str]:
    """Returns a warning for each way in which a source differs from the robot that a model was trained on."""
    warnings = []
    for key in robot.cameras:
        if key not in source.cameras:
            warnings.append(f"{source.name} lacks the camera {key}, so it is masked.")
    for key in source.cameras:
        if key not in robot.cameras:
            warnings.append(f"{source.name} has {key} in its `cameras`, and the model has no such camera.")
    if source.hz and robot.hz and round(source.hz, _HZ_DECIMALS) != robot.hz:
        warnings.append(
            f"{source.name} steps at {source.hz:.4g} Hz, and the model at {robot.hz:.4g}. Set its `stride`."
        )
    return warnings


def relate_dimensions(source: PreparedSource, notes: list[Note]) -> Pairing:
    """Pairs the dimensions of one source and warns of its angles, as a new run on that source alone does."""
    name = source.embodiment
    surveys = survey_sources([source])
    angles = find_angles(name, [source], surveys, notes)
    notes += _learnt_angle_notes(name, angles, source.names)
    sample = sample_frames([source], horizon=1, max_rows=normalise.MAX_ROWS)
    action_fit = normalise.fit(unwrap(sample.action, angles["action"]))
    return _pair(name, surveys, sample, action_fit=action_fit, labels=source.names, angles=angles, notes=notes)


def _pair(
    name: str,
    surveys: Sequence[Survey],
    sample: FrameSample,
    *,
    action_fit: FitResult,
    labels: _Labels,
    angles: AnglesByVector,
    notes: list[Note],
) -> Pairing:
    matcher = Matcher(join_steps(surveys, "state"), join_steps(surveys, "action").values, labels=labels, angles=angles)
    pairing = matcher.pair(sample.state, sample.action, means=action_fit.means, constant=action_fit.normaliser.constant)
    if pairing.misnamed:
        positions = [pair.state for pair in pairing.counterparts if pair.action in pairing.misnamed]
        text = (
            f"the values of action {format_dimensions(pairing.misnamed, labels['action'])} follow state "
            f"{format_dimensions(positions, labels['state'])}, against their names. They are paired by their values. "
            "Correct the names in meta/, or set `relative`."
        )
        notes.append(Note(text).about(name))
    return pairing


def _hold_fields(pairing: Pairing) -> dict[str, Any]:
    held = [pair.action for pair in pairing.counterparts]
    return {"held": held, "held_by": pairing.counterparts, "rates": pairing.rates}


def _learnt_angle_notes(name: str, angles: AnglesByVector, labels: _Labels) -> list[Note]:
    effect = "so it is learnt and scored around the circle. `angles` sets this."
    return [Note(f"{name}: {subject}, {effect}") for subject in _angle_subjects(angles, labels)]


def _angle_subjects(angles: AnglesByVector, labels: _Labels) -> list[str]:
    """Returns the start of a sentence about the angles, or nothing if there are none."""
    parts = []
    for vector in VECTORS:
        if angles[vector]:
            dimensions = [angle.dimension for angle in angles[vector]]
            parts.append(f"{vector} {format_dimensions(dimensions, labels.get(vector))}")
    return [f"an angle wraps in {' and '.join(parts)}"] if parts else []


def _camera_keys(sources: Sequence[PreparedSource], earlier_robot: Robot | None) -> list[str]:
    """Returns all the robot's cameras. The earlier ones come first, so that each keeps its slot in the images."""
    keys = list(earlier_robot.cameras) if earlier_robot else []
    for source in sources:
        keys.extend(source.cameras)
    return list(dict.fromkeys(keys))


def _odd_dimension_notes(subject: str, result: FitResult) -> list[Note]:
    notes = []
    if result.normaliser.constant:
        notes.append(Note(f"{subject} dimensions {format_ranges(result.normaliser.constant)} are constant."))
    if result.glitched:
        notes.append(Note(f"{subject} dimensions {format_ranges(result.glitched)} have outliers, which are clipped."))
    return notes


def _common_stride(sources: Sequence[PreparedSource]) -> int | None:
    strides = {source.stride for source in sources if len(source.training)}
    return strides.pop() if len(strides) == 1 else None


def _common_state_columns(sources: Sequence[PreparedSource]) -> list[tuple[str, int]]:
    """A source that is read in another order than it is stored in says nothing about the embodiment's columns."""
    choices = {tuple(source.state_columns) for source in sources if "state" not in source.orders}
    return list(choices.pop()) if len(choices) == 1 else []


def _common_hz(name: str, sources: Sequence[PreparedSource], notes: list[Note]) -> float | None:
    """Returns the rate at which the sources step, or None if they declare none or disagree."""
    rates = {round(source.hz, _HZ_DECIMALS) for source in sources if source.hz}
    if len(rates) > 1:
        text = f"{name}'s sources step at {format_list(sorted(rates))} Hz. Set `stride` on the faster ones to match."
        notes.append(Note(text))
    return rates.pop() if len(rates) == 1 else None


def _relative_counterparts(
    name: str, sources: Sequence[PreparedSource], earlier_robot: Robot | None, pairing: Pairing, notes: list[Note]
) -> list[Counterpart]:
    """Returns what is subtracted from each relative dimension. The job and the earlier run must agree on those."""
    choices = {tuple(sorted(set(source.relative))) for source in sources if source.relative is not None}
    if earlier_robot is not None:
        choices.add(tuple(earlier_robot.relative))
    if len(choices) > 1:
        raise JobError(
            f"{name} has `relative` set to {format_list(map(list, choices))}, here or in run.init_from. Choose one."
        )
    if earlier_robot is not None:
        return earlier_robot.relative_counterparts

    found = {pair.action: pair for pair in pairing.counterparts}
    relative = list(choices.pop()) if choices else pairing.tracked
    unpaired = [dimension for dimension in relative if dimension not in found]
    common_width = min(sources[0].width("state"), sources[0].width("action"))
    if unpaired and unpaired[-1] >= common_width:
        raise JobError(
            f"{name}: `relative` has dimension {unpaired[-1]}, which has no counterpart in the state. "
            f"Its state and action share 0 to {common_width - 1}."
        )
    if unpaired:
        text = (
            f"`relative` lists action {format_dimensions(unpaired, sources[0].names.get('action'))}, for which the "
            "state shows no counterpart. The same position of the state is subtracted. Check `relative`."
        )
        notes.append(Note(text).about(name))
    # The normaliser takes up any offset, so only the gain is kept.
    pairs = [found.get(dimension) or Counterpart(action=dimension, state=dimension) for dimension in relative]
    return [Counterpart(action=pair.action, state=pair.state, gain=pair.gain) for pair in pairs]


def _fit_differences(differences: np.ndarray, absolute_fit: FitResult, kind: str) -> Normaliser:
    """Fits a normaliser to differences between values, given the fit of the values themselves.

    Among differences, a gripper's one stroke would look like a glitch. The span of the values shows that it is real.
    """
    plausible_bounds = [_PLAUSIBLE_SPANS * span for span in absolute_fit.spans]
    return normalise.fit(differences, kind, plausible_bounds).normaliser
