"""Finds the dimensions that are angles which wrap, such as a roll that is stored from -pi to pi and sits near pi.

A dimension wraps if it keeps to the range of one turn, and its values continue from one end of that range to the
other. A joint that merely spans a wide range does not, and neither does a gripper that switches between two values.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.core.notes import Note
from raytrain_app.core.robot import Angle, wrap
from raytrain_app.data.robot import names
from raytrain_app.data.robot.counterparts import follows
from raytrain_app.data.robot.frames import VECTORS, Steps, Survey, join_steps
from raytrain_app.data.robot.normalise import without_glitches
from raytrain_app.data.robot.rotations import find_flips
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError

# This holds the angles under `state` and `action`.
AnglesByVector = dict[str, list[Angle]]


class _Range(NamedTuple):
    period: float
    start: float | None


_RANGES = (_Range(math.tau, -math.pi), _Range(math.tau, 0.0), _Range(360.0, -180.0), _Range(360.0, 0.0))
# The next five are fractions of a turn. A stored value may pass an end of its range by this, as 3.142 does.
_ROUNDING = 2e-4
# A step from one end of the range to the other is no longer than this, around the circle.
_MAX_CROSSING_STEP = 1 / 8
# Without such steps, the values must come this near each other across the ends, and leave a gap this wide elsewhere.
_MAX_GAP_AT_ENDS = 0.03
_MIN_GAP_ELSEWHERE = 0.25
# An action that follows a wrapping state may overshoot, and span this much.
_MAX_FOLLOWER_SPAN = 1.25
# A step across the ends is at most this many times as long as the dimension's other steps.
_MAX_STEP_RATIO = 3
# A dimension jumps between two limits if it does so this often, and the gap at the ends is this fraction of a jump.
_MIN_JUMPS = 4
_MIN_GAP_PER_JUMP = 0.75
# A dimension with fewer distinct values is a switch or a counter.
_MIN_DISTINCT_VALUES = 16
# These two tell a wrap in unknown units from a switch. A switch rests at a limit in more than this fraction of frames,
# or its steps are noise, and so longer than this fraction of its standard deviation.
_MAX_FRACTION_AT_LIMITS = 0.05
_MAX_STEP_PER_STD = 0.4
# In fewer frames, noise looks smooth by chance too often.
_MIN_FRAMES = 100


def find_angles(
    name: str, sources: Sequence[PreparedSource], surveys: Sequence[Survey], notes: list[Note]
) -> AnglesByVector:
    """Returns the angles that the sources' `angles` key lists, or else those that wrap in any source."""
    listed = _listed_angles(name, sources)
    angles = {}
    for vector in VECTORS:
        ranges: dict[int, _Range] = {}
        steps = join_steps(surveys, vector)
        for dimension in listed[vector] if listed else ():
            ranges[dimension] = _listed_range(f"{name}: {vector} dimension {dimension}", steps.column(dimension))
        for source, survey in zip(sources, surveys, strict=True):
            flipping = _warn_of_flips(source, vector, survey[vector], notes)
            if listed is None:
                ranges = _wrapping_ranges(source, vector, survey[vector], skipped=flipping, notes=notes) | ranges
                _warn_of_other_units(source, vector, survey[vector], skipped={*flipping, *ranges}, notes=notes)
        angles[vector] = [_angle(each, steps.values[:, each], ranges[each]) for each in sorted(ranges)]
    if listed is None:
        angles["action"] = _with_followers(angles, surveys, labels=sources[0].names.get("action"))
    return angles


def _listed_angles(name: str, sources: Sequence[PreparedSource]) -> dict[str, list[int]] | None:
    choices = []
    for source in sources:
        if source.angles is not None:
            choices.append({vector: sorted(set(source.angles[vector])) for vector in VECTORS})
    if not choices:
        return None
    if any(choice != choices[0] for choice in choices):
        raise JobError(f"{name}'s sources differ in their `angles`. Give them the same, or each its own `embodiment`.")
    for vector, dimensions in choices[0].items():
        width = sources[0].width(vector)
        if dimensions and dimensions[-1] >= width:
            raise JobError(f"{name}: `angles` has dimension {dimensions[-1]}. Its {vector} has 0 to {width - 1}.")
    return choices[0]


def _listed_range(subject: str, column: Steps) -> _Range:
    values = without_glitches(column.values)
    stored_range = _range_of(values)
    turns = (values[-1] - values[0]) / stored_range.period
    if abs(turns - 1) > 2 * _MAX_CROSSING_STEP and _wraps_at_its_extremes(column):
        raise JobError(f"{subject} wraps, but not in radians or degrees. Convert it, or take it out of `angles`.")
    return stored_range


def _warn_of_other_units(
    source: PreparedSource, vector: str, steps: Steps, skipped: set[int], notes: list[Note]
) -> None:
    """An angle may be in an encoder's ticks or scaled to a unit range. Its values do not give its exact period."""
    with np.errstate(invalid="ignore", over="ignore"):
        jumps = (np.abs(steps.following - steps.values) > np.ptp(steps.values, axis=0) / 2).any(axis=0)
    labels = source.names.get(vector)
    for dimension in np.flatnonzero(jumps).tolist():
        is_gripper = bool(labels and names.is_gripper(labels[dimension]))
        if dimension not in skipped and not is_gripper and _wraps_at_its_extremes(steps.column(dimension)):
            text = (
                f"{vector} {names.format_dimensions([dimension], labels)} wraps from one end of its range to the "
                "other, and is learnt as a plain number. If it is an angle, store it in radians or degrees. If not, "
                "set `angles` without it."
            )
            notes.append(Note(text).about(source.name))


def _wraps_at_its_extremes(column: Steps) -> bool:
    """Returns whether a dimension moves smoothly, and steps from its highest values to its lowest in the same way."""
    is_finite = np.isfinite(column.values) & np.isfinite(column.following)
    values = column.values[is_finite].astype(np.float64)
    if len(values) < _MIN_FRAMES or len(np.unique(values)) < _MIN_DISTINCT_VALUES:
        return False
    span = np.ptp(values)
    distances = np.abs(column.following[is_finite] - values)
    is_crossing = distances > span / 2
    at_limits = np.isin(values, [values.min(), values.max()])
    if not is_crossing.any() or is_crossing.all() or at_limits.mean() > _MAX_FRACTION_AT_LIMITS:
        return False
    usual_step = np.median(distances[~is_crossing])
    # The values may gather in the middle of their range or across its ends.
    deviation = min(values.std(), wrap(values - values.min(), span).std())
    is_smooth = usual_step < _MAX_STEP_PER_STD * deviation
    crossing_step = np.median(span - distances[is_crossing])
    return bool(is_smooth and crossing_step < min(_MAX_STEP_RATIO * usual_step, _MAX_CROSSING_STEP * span))


def _warn_of_flips(source: PreparedSource, vector: str, steps: Steps, notes: list[Note]) -> set[int]:
    """Returns the dimensions that it warned of."""
    flips = find_flips(steps, source.names.get(vector))
    for flip in flips:
        dimensions = names.format_dimensions(flip.dimensions, source.names.get(vector))
        text = (
            f"{vector} {dimensions} hold a {flip.kind} that changes sign for the same rotation. The policy and the "
            f"scores take that for a movement. Store it with one sign, or set `{vector}` to columns in another form."
        )
        notes.append(Note(text).about(source.name))
    return {dimension for flip in flips for dimension in flip.dimensions}


def _wrapping_ranges(
    source: PreparedSource, vector: str, steps: Steps, skipped: set[int], notes: list[Note]
) -> dict[int, _Range]:
    ranges = {}
    labels = source.names.get(vector)
    with np.errstate(invalid="ignore", over="ignore"):
        is_narrow = np.ptp(steps.values, axis=0) < math.tau * (1 - 2 * _MAX_CROSSING_STEP)
    for dimension in np.flatnonzero(~is_narrow).tolist():
        label = labels[dimension] if labels else ""
        if dimension in skipped or names.is_gripper(label):
            continue
        column = steps.column(dimension)
        distinct = np.unique(without_glitches(column.values))
        stored_range = _range_of(distinct)
        if stored_range.start is None:
            continue
        gap_at_ends = 1 - (distinct[-1] - distinct[0]) / stored_range.period
        if len(distinct) >= _MIN_DISTINCT_VALUES:
            if _continues_across_ends(column, distinct, stored_range.period):
                ranges[dimension] = stored_range
        elif gap_at_ends < _MAX_GAP_AT_ENDS and names.is_angle(label):
            ranges[dimension] = stored_range
        elif gap_at_ends < 2 * _ROUNDING and stored_range.period == math.tau:
            text = (
                f"{vector} {names.format_dimensions([dimension], labels)} switches between values that are a whole "
                "turn apart, and is learnt as a plain number. If it is an angle, list it in `angles`."
            )
            notes.append(Note(text).about(source.name))
    return ranges


def _range_of(sorted_values: np.ndarray) -> _Range:
    """Returns the first usual range that holds the values. If none does, it has no start, and the likelier period."""
    low = sorted_values[0]
    high = sorted_values[-1]
    is_in_radians = max(-low, high) <= 2 * math.tau and high - low <= _MAX_FOLLOWER_SPAN * math.tau
    for period, start in _RANGES:
        margin = _ROUNDING * period
        if period != math.tau and is_in_radians:
            return _Range(math.tau, None)
        if start is not None and start - margin <= low and high <= start + period + margin:
            return _Range(period, start)
    return _Range(360.0, None)


def _continues_across_ends(column: Steps, distinct: np.ndarray, period: float) -> bool:
    is_valid = np.ones(len(column.values), bool)
    for values in column:
        is_valid &= np.abs(values) <= 2 * period
    turns = np.abs(column.following[is_valid] - column.values[is_valid]) / period
    is_crossing = turns > 0.5
    gap_at_ends = 1 - (distinct[-1] - distinct[0]) / period
    if not is_crossing.any() or is_crossing.all():
        # Each episode may keep to one side.
        return bool(gap_at_ends < _MAX_GAP_AT_ENDS and np.diff(distinct).max() > _MIN_GAP_ELSEWHERE * period)

    crossing_step = np.median(1 - turns[is_crossing])
    other_steps = turns[~is_crossing]
    if crossing_step > min(_MAX_CROSSING_STEP, _MAX_STEP_RATIO * other_steps.max()):
        return False
    # A gripper jumps between the same two limits each time, whereas an angle's crossings close the gap at the ends.
    is_usual_step = crossing_step <= _MAX_STEP_RATIO * np.median(other_steps)
    jumps_between_limits = is_crossing.sum() >= _MIN_JUMPS and gap_at_ends > _MIN_GAP_PER_JUMP * crossing_step
    return bool(is_usual_step or not jumps_between_limits)


def _angle(dimension: int, column: np.ndarray, stored_range: _Range) -> Angle:
    """Puts the angle's centre opposite the widest gap between its values."""
    period = stored_range.period
    values = without_glitches(column)
    positions = np.sort(values % period)
    gaps = np.diff(positions, append=positions[0] + period)
    centre = positions[gaps.argmax()] + gaps.max() / 2 - period / 2
    # Of the centres that are whole turns apart, this takes the one among the stored values.
    median = values[len(values) // 2]
    centre = median + wrap(centre - median, period)
    return Angle(dimension=dimension, period=period, centre=float(centre), start=stored_range.start)


def _with_followers(angles: AnglesByVector, surveys: Sequence[Survey], labels: names.Names) -> list[Angle]:
    """Returns the action's angles, with those that do not wrap themselves but command a state that does."""
    by_dimension = {angle.dimension: angle for angle in angles["action"]}
    if not angles["state"]:
        return angles["action"]
    state = join_steps(surveys, "state").values
    for dimension, column in enumerate(join_steps(surveys, "action").values.T):
        if labels and names.is_gripper(labels[dimension]):
            continue
        values = without_glitches(column)
        span = values[-1] - values[0]
        for state_angle in angles["state"]:
            period = state_angle.period
            if dimension in by_dimension or not 0 < span <= _MAX_FOLLOWER_SPAN * period:
                continue
            angle = _angle(dimension, column, _Range(period, None))
            mean = angle.centre + wrap(values - angle.centre, period).mean()
            if follows(column, state[:, state_angle.dimension], mean=mean, period=period):
                by_dimension[dimension] = angle
    return [by_dimension[dimension] for dimension in sorted(by_dimension)]
