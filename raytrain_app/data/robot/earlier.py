"""Reconciles a robot's description with that of an earlier run, whose weights must stay valid."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from raytrain_app.core.notes import Note, correction
from raytrain_app.core.robot import Angle, Normaliser, Robot, Summary, learnt
from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.counterparts import Pairing
from raytrain_app.data.robot.names import format_dimensions, format_ranges
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError

# Fine-tuning warns of a dimension if the earlier run's normalisation clips more than this fraction of its values.
_MAX_CLIPPED_FRACTION = 0.02


def merge_angles(earlier: Sequence[Angle], found: Sequence[Angle]) -> list[Angle]:
    """Returns both sets of angles. A learnt one keeps its centre, and is returned in the new data's range."""
    by_dimension = {angle.dimension: angle for angle in found}
    for angle in learnt(earlier):
        current = by_dimension.get(angle.dimension, angle)
        start = current.start if current.period == angle.period else angle.start
        by_dimension[angle.dimension] = angle.model_copy(update={"start": start})
    return [by_dimension[dimension] for dimension in sorted(by_dimension)]


def check_listed_angles(name: str, listed: Mapping[str, Sequence[Angle]], earlier_robot: Robot) -> None:
    for vector, earlier in (("state", earlier_robot.state_angles), ("action", earlier_robot.action_angles)):
        missing = sorted(_dimensions(earlier) - _dimensions(listed[vector]))
        if missing:
            raise JobError(
                f"{name}: `angles` leaves out {vector} {format_dimensions(missing, None)}, which the weights of "
                "run.init_from have learnt around the circle. Change `angles`, or use a new `embodiment`."
            )


def with_earlier_normalisation(robot: Robot, earlier_robot: Robot) -> Robot:
    """Returns the robot with the earlier run's normalisers. It keeps its instruction only if that run had the same."""
    new_state_angles = _dimensions(robot.state_angles) - _dimensions(earlier_robot.state_angles)
    new_action_angles = _dimensions(robot.action_angles) - _dimensions(earlier_robot.action_angles)
    earlier_texts = earlier_robot.texts or ([earlier_robot.text] if earlier_robot.text else [])
    changes = {
        "state": _merge_normalisers(earlier_robot.state, robot.state, refitted=new_state_angles),
        "action": _merge_normalisers(earlier_robot.action, robot.action, refitted=new_action_angles),
        "change": _merge_normalisers(earlier_robot.change, robot.change, refitted=new_state_angles),
        "text": robot.text if robot.text == earlier_robot.text else None,
        "texts": sorted({*earlier_texts, *(robot.texts or ())}),
        "masked_cameras": sorted({*earlier_robot.masked_cameras, *robot.masked_cameras}),
        "state_summary": _widened(robot.state_summary, earlier_robot.state_summary),
    }
    return robot.model_copy(update=changes)


def clipping_notes(subject: str, normalised: np.ndarray) -> list[Note]:
    is_clipped = np.abs(normalised) == normalise.LIMIT
    dimensions = np.flatnonzero(is_clipped.mean(axis=0) > _MAX_CLIPPED_FRACTION).tolist()
    if not dimensions:
        return []
    text = (
        f"{subject} dimensions {format_ranges(dimensions)} often lie "
        "beyond the earlier run's range, and are clipped. Give its sources a new `embodiment`."
    )
    return [Note(text)]


def check_depth(sources: Sequence[PreparedSource], kept_robot: Robot | None, notes: list[Note]) -> list[str]:
    """Raises for a depth camera, unless `kept_robot` was trained on it. Returns that robot's `lost_depth_cameras`."""
    allowed: list[str] = []
    if kept_robot is not None:
        allowed = kept_robot.cameras if kept_robot.is_version_1 else kept_robot.lost_depth_cameras
    for source in sources:
        for key in source.depth_cameras:
            if key not in allowed:
                raise JobError(
                    f"{source.name}: the camera {key} holds depth or other measurements. Cameras are stored as 8-bit "
                    "RGB, which would destroy them. Take it out of `cameras`, or scale it to 8 bits."
                )
            text = (
                f"{key}: a new run refuses this camera. This run keeps the 8-bit frames that its weights learnt from."
            )
            notes.append(correction(text).about(source.name))
    return [key for key in allowed if any(key in source.depth_cameras for source in sources)]


def version_1_corrections(released: Robot, robot: Robot, pairing: Pairing) -> list[Note]:
    """Says how `robot`, and a new run on the same data, differ from the robot that format version 1 stored."""
    notes = []
    if robot.held_counterparts != released.held_counterparts or robot.rates:
        text = (
            "the hold baseline pairs the action with the state by their names and values, and not by position. "
            "The earlier hold errors and error ratios are not comparable."
        )
        notes.append(correction(text))
    if robot.action_angles:
        notes.append(correction("the errors of angles are measured around the circle."))
    moved = [pair.action for pair in pairing.counterparts if pair.state != pair.action]
    dimensions = [dimension for dimension in moved if dimension in pairing.tracked or dimension in released.relative]
    if dimensions:
        text = (
            f"a new run would learn action {format_dimensions(dimensions, None)} relative to other positions of the "
            "state. This run keeps the treatment that its weights learnt."
        )
        notes.append(correction(text))
    return notes


def _dimensions(angles: Sequence[Angle]) -> set[int]:
    return {angle.dimension for angle in learnt(angles)}


def _merge_normalisers(earlier: Normaliser, current: Normaliser, refitted: Collection[int]) -> Normaliser:
    """Keeps `earlier`, except where it has no scale worth keeping: in the constant and the `refitted` dimensions."""
    mean = list(earlier.mean)
    scale = list(earlier.scale)
    replaced = sorted({*earlier.constant, *refitted})
    for dimension in replaced:
        mean[dimension] = current.mean[dimension]
        scale[dimension] = current.scale[dimension]
    still_constant = [dimension for dimension in replaced if dimension in current.constant]
    return Normaliser(mean=mean, scale=scale, limit=earlier.limit, constant=still_constant)


def _widened(summary: Summary | None, earlier: Summary | None) -> Summary | None:
    """The model has seen the earlier run's range too."""
    if summary is None or earlier is None:
        return summary
    low = np.minimum(summary.low, earlier.low).tolist()
    high = np.maximum(summary.high, earlier.high).tolist()
    return summary.model_copy(update={"low": low, "high": high})
