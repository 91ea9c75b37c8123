"""Warns of a source whose values show other units or another order than the rest of its embodiment.

It only warns, because another task in another part of the workspace can look the same.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.core.notes import Note
from raytrain_app.core.robot import Angle, Counterpart, Robot, Summary, unwrap
from raytrain_app.data.robot import names, normalise
from raytrain_app.data.robot.counterparts import Matcher, Pairing, follows
from raytrain_app.data.robot.frames import VECTORS, Survey
from raytrain_app.data.robot.pooling import EARLIER_RUN
from raytrain_app.data.source import PreparedSource

_ADVICE = "Store them alike, or give this source its own `embodiment`."
# Values that are this many times larger, and vary this many times more, are in other units. A radian is 57 degrees.
_MIN_UNIT_RATIO = 15
# A dimension with a smaller standard deviation may be a joint at rest, whose size says nothing about its units.
_MIN_MOVING_STD = 0.02
# Two dimensions lie apart, or together, if their means differ by this many times the sum of their standard deviations.
_MIN_DISTANCE_APART = 1.5
_MAX_DISTANCE_TOGETHER = 0.5
# An offset between the state and the action counts if it is this many of the action's standard deviations,
# and more than a loaded joint sags in radians.
_MIN_OFFSET = 0.3
_MIN_OFFSET_STDS = 3
# A validation source is out of range in a dimension if the normaliser clips this fraction of its values.
_MIN_CLIPPED_FRACTION = 0.5
_MAX_COMPARED_ROWS = 2000


class _Reference(NamedTuple):
    """What the sources are compared with."""

    name: str
    summaries: Mapping[str, Summary | None]
    counterparts: Sequence[Counterpart]


def compare_values(
    sources: Sequence[PreparedSource],
    surveys: Sequence[Survey],
    earlier_robot: Robot | None,
    angles: Mapping[str, Sequence[Angle]],
) -> list[Note]:
    """Warns of each source whose values show other units or another order than the earlier run's or the first's."""
    compared = sorted(zip(sources, surveys, strict=True), key=lambda pair: not len(pair[0].training))
    if earlier_robot is not None:
        reference = _earlier_reference(earlier_robot)
    elif len(sources) > 1:
        first_source, first_survey = compared.pop(0)
        summaries = _summarise(first_survey, angles)
        pairing = _pair(first_source, first_survey, summaries["action"], angles)
        tracked = [pair for pair in pairing.counterparts if pair.action in pairing.tracked]
        reference = _Reference(first_source.name, summaries, tracked)
    else:
        return []

    notes = []
    for source, survey in compared:
        summaries = _summarise(survey, angles)
        problems = []
        for vector in VECTORS:
            expected = reference.summaries[vector]
            if expected is None:
                continue
            labels = source.names.get(vector)
            if dimensions := _in_other_units(summaries[vector], expected):
                subject = f"{vector} {names.format_dimensions(dimensions, labels)}"
                problems.append(f"the size of {subject} suggests other units than in {reference.name}")
            elif dimensions := _in_other_order(summaries[vector], expected):
                subject = f"{vector} {names.format_dimensions(dimensions, labels)}"
                problems.append(f"the values of {subject} suggest another order than in {reference.name}")
        if not problems and (dimensions := _paired_otherwise(source, survey, summaries["action"], reference, angles)):
            subject = f"action {names.format_dimensions(dimensions, source.names.get('action'))}"
            problems.append(f"the state holds {subject} in another order or other units than in {reference.name}")
        notes += [Note(f"{problem}. {_ADVICE}").about(source.name) for problem in problems]
    return notes


def out_of_range_notes(sources: Sequence[PreparedSource], robot: Robot) -> list[Note]:
    """Warns of each validation source whose states the normaliser clips, as it may after another calibration."""
    notes = []
    for source in sources:
        if len(source.training):
            continue
        states = source.read("state", slice(None, None, 1 + source.store.rows // _MAX_COMPARED_ROWS))
        is_clipped = np.abs(robot.normalise_state(states)) == robot.state.limit
        dimensions = np.flatnonzero(is_clipped.mean(axis=0) > _MIN_CLIPPED_FRACTION).tolist()
        if dimensions:
            subject = names.format_dimensions(dimensions, source.names.get("state"))
            text = f"the values of state {subject} lie far outside the training range, and are clipped. {_ADVICE}"
            notes.append(Note(text).about(source.name))
    return notes


def _earlier_reference(robot: Robot) -> _Reference:
    state_summary = robot.state_summary
    if state_summary is None:
        # Format version 1 stored no summary, and its normaliser is the nearest thing to one.
        std = np.array(robot.state.scale)
        std[robot.state.constant] = 0
        state_summary = Summary(mean=robot.state.mean, std=std.tolist(), low=[], high=[])
    summaries = {"state": state_summary, "action": robot.action_summary}
    # An explicit `relative` may list dimensions that have no counterpart.
    tracked = [pair for pair in robot.held_counterparts if pair.action in robot.relative]
    return _Reference(EARLIER_RUN, summaries, tracked)


def _summarise(survey: Survey, angles: Mapping[str, Sequence[Angle]]) -> dict[str, Summary]:
    return {vector: normalise.fit(unwrap(_few(survey, vector), angles[vector])).summary for vector in VECTORS}


def _few(survey: Survey, vector: str) -> np.ndarray:
    values = survey[vector].values
    return values[:: 1 + len(values) // _MAX_COMPARED_ROWS]


def _pair(source: PreparedSource, survey: Survey, summary: Summary, angles: Mapping[str, Sequence[Angle]]) -> Pairing:
    matcher = Matcher(survey["state"], survey["action"].values, labels=source.names, angles=angles)
    constant = [dimension for dimension, std in enumerate(summary.std) if not std]
    return matcher.pair(_few(survey, "state"), _few(survey, "action"), means=summary.mean, constant=constant)


def _in_other_units(own: Summary, expected: Summary) -> list[int]:
    stds = np.array([own.std, expected.std])
    sizes = np.hypot([own.mean, expected.mean], stds)
    is_moving = stds.min(axis=0) > 0
    differs = np.zeros_like(is_moving)
    for larger, smaller in ((0, 1), (1, 0)):
        is_larger = sizes[larger] > _MIN_UNIT_RATIO * sizes[smaller]
        differs |= is_moving & is_larger & (stds[larger] > _MIN_UNIT_RATIO * stds[smaller])
    if differs.sum() <= is_moving.sum() / 2:
        differs &= stds.min(axis=0) > _MIN_MOVING_STD
    return np.flatnonzero(differs).tolist()


def _in_other_order(own: Summary, expected: Summary) -> list[int]:
    """Returns the dimensions that lie apart from their own positions, if each lies together with another of them."""
    own_mean = np.array(own.mean)
    own_std = np.array(own.std)
    mean = np.array(expected.mean)
    std = np.array(expected.std)
    lies_apart = np.abs(own_mean - mean) > _MIN_DISTANCE_APART * (own_std + std)
    apart = np.flatnonzero(lies_apart & (own_std + std > 0))
    differences = np.abs(own_mean[apart, None] - mean[apart])
    lies_together = differences <= _MAX_DISTANCE_TOGETHER * (own_std[apart, None] + std[apart])
    is_shuffled = lies_together.any(axis=0).all() and lies_together.any(axis=1).all()
    return apart.tolist() if is_shuffled else []


def _mean_command(pair: Counterpart, state: np.ndarray) -> float:
    return float(pair.convert(normalise.without_glitches(state[:, pair.state])).mean())


def _paired_otherwise(
    source: PreparedSource,
    survey: Survey,
    summary: Summary,
    reference: _Reference,
    angles: Mapping[str, Sequence[Angle]],
) -> list[int]:
    """Returns the action dimensions that follow the state in the reference, and have another counterpart here."""
    state = unwrap(_few(survey, "state"), angles["state"])
    action = _few(survey, "action")
    periods = {angle.dimension: angle.period for angle in angles["action"]}
    doubted = {}
    for pair in reference.counterparts:
        positions = pair.convert(state[:, pair.state])
        mean = summary.mean[pair.action]
        if not follows(action[:, pair.action], positions, mean=mean, period=periods.get(pair.action)):
            doubted[pair.action] = pair
    if not doubted:
        return []
    dimensions = []
    for pair in _pair(source, survey, summary, angles).counterparts:
        expected = doubted.get(pair.action)
        if expected is None:
            continue
        # A joint that hardly moves lags and sags, which changes its fitted gain a little.
        has_other_gain = not 1 / _MIN_UNIT_RATIO < pair.gain / expected.gain < _MIN_UNIT_RATIO
        std = summary.std[pair.action]
        shift = _mean_command(pair, state) - _mean_command(expected, state)
        has_other_origin = abs(shift) > max(_MIN_OFFSET, _MIN_OFFSET_STDS * std)
        if pair.state != expected.state or has_other_gain or has_other_origin:
            dimensions.append(pair.action)
    return dimensions
