"""Chooses the frame of a clip that each row of its episode gets.

A clip with one frame for each row is matched one to one. LeRobot records in that way, and the rows' timestamps and the
video's rate are both often wrong then. Any other clip is matched by time. A row's time can be read from its timestamp
or from its frame number, and the reading that fits the length of the clip is taken.
"""

from typing import NamedTuple

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.lerobot_doubts import in_seconds, is_on_grid
from raytrain_app.data.formats.lerobot_rows import EpisodeRows

# A row that has no frame gets this position.
NO_FRAME = -1
# A frame was taken at a row's time if it is this close, in periods of the video or of the rows, whichever is shorter.
_MAX_OFFSET_PERIODS = 0.75
# The rows and the clip end together if their ends are this close, in the longer of the two periods.
_MAX_END_OFFSET_PERIODS = 1.5
# Two rates count as the same within this fraction.
_RATE_TOLERANCE = 0.05
# Of two frames that are equally near, apart from the rounding of float32, a row gets the earlier.
_TIE_PERIODS = 0.01

_ADVICE = "If that is wrong, correct the dataset, or leave those episodes out with `episodes`."
_OTHER_RATE = (
    "The video has one frame for each row, but its rate is not the rows'. The rate is taken to be mislabelled, and "
    f"frames are matched to rows one to one. {_ADVICE}"
)
_STALLS = (
    "The video has one frame for each row, but its frames have gaps in time that the rows do not. Frames are matched "
    f"to rows one to one. {_ADVICE}"
)
_READINGS_DIFFER = (
    "The video does not have one frame for each row, and the rows' timestamps and frame numbers point to different "
    f"frames. Rows are matched by {{}}. {_ADVICE}"
)
_LONGER = f"The video goes on after the episode's last row. The two are taken to start together. {_ADVICE}"
_MASKED = "The video has no frame at a row's time, because it is slower, dropped frames or ends early."


class Alignment(NamedTuple):
    # For each row, the position of its frame in the clip, or `NO_FRAME`.
    positions: np.ndarray
    findings: list[Finding]


class _Reading(NamedTuple):
    """One way to tell the rows' times, in seconds from the start of the clip."""

    name: str
    times: np.ndarray
    period: float


def align(rows: EpisodeRows, times: np.ndarray, span: float, nominal_period: float, fps: float | None) -> Alignment:
    """Matches rows to frames that have these times, in seconds from the start of a clip that lasts for `span`.

    The frames include one at the very end of the clip, if no other episode begins with it. Some datasets give the time
    of an episode's last frame as its end.
    """
    row_count = len(rows.frames)
    example = f"episode {rows.episode.number}"
    if not len(times):
        return Alignment(np.full(row_count, NO_FRAME), [Finding(_MASKED, row_count, example)])
    # Frames come in the order in which they are shown, even if a faulty writer stamped them in another.
    times = np.sort(times)
    period = _typical_step(times, default=nominal_period)
    inner_count = int((times < span - nominal_period / 2).sum())
    has_dropped_frames = bool((np.diff(times) > 1.5 * period).any())
    if inner_count == row_count or (len(times) == row_count and not has_dropped_frames):
        is_rate_right = row_count < 2 or _fits_a_rate(rows, period, fps)
        doubt = None if is_rate_right else _OTHER_RATE
        if has_dropped_frames and is_rate_right and not _has_same_gaps(rows, times[:row_count], period):
            doubt = _STALLS
        # A faster video that dropped frames has as many as there are rows only by chance.
        if is_rate_right or not (has_dropped_frames and _lasts_as_long(rows, times, period, fps)):
            return Alignment(np.arange(row_count), [Finding(doubt, row_count, example)] if doubt else [])

    # The start of a clip is often rounded.
    if abs(times[0]) < _MAX_OFFSET_PERIODS * period:
        times = times - times[0]
    duration = times[max(inner_count, 1) - 1] + period
    readings = _readings(rows, times, video_period=period, duration=duration, fps=fps)
    # If the video's rate is mislabelled and a frame or some rows are lost, only counting its frames fits.
    counting = _Reading("counting the video's frames", rows.frames * period, period)
    ending_together = [each for each in (*readings, counting) if _ends_with_clip(each, period, duration)]
    within_clip = [each for each in readings if each.times[-1] < duration]
    chosen = (ending_together or within_clip or readings)[0]
    positions = _nearest_frames(chosen, times, period)

    findings = []
    if any(not np.array_equal(_nearest_frames(other, times, period), positions) for other in readings):
        findings.append(Finding(_READINGS_DIFFER.format(chosen.name), row_count, example))
    if not ending_together and within_clip:
        findings.append(Finding(_LONGER, row_count, example))
    masked_frames = rows.frames[positions == NO_FRAME]
    if len(masked_frames):
        findings.append(Finding(_MASKED, len(masked_frames), f"{example} frame {masked_frames[0]}"))
    return Alignment(positions, findings)


def _typical_step(times: np.ndarray, default: float) -> float:
    step = float(np.median(np.diff(times))) if len(times) > 1 else 0
    return step if step > 0 else default


def _is_same_rate(period: float, other_period: float) -> bool:
    return abs(period / other_period - 1) < _RATE_TOLERANCE


def _fits_a_rate(rows: EpisodeRows, period: float, fps: float | None) -> bool:
    """Returns whether a video's period is that of `fps` or of the timestamps, or there is nothing to compare it to."""
    row_periods = [1 / fps] if fps else []
    seconds = in_seconds(rows.timestamps, expected_period=period)
    if seconds is not None:
        row_periods.append(_typical_step(seconds, default=period))
    return not row_periods or any(_is_same_rate(period, row_period) for row_period in row_periods)


def _lasts_as_long(rows: EpisodeRows, times: np.ndarray, period: float, fps: float | None) -> bool:
    """Returns whether frames that were taken at a fixed rate end with the rows."""
    if not fps or not is_on_grid(times, period):
        return False
    return _ends_with_clip(_Reading("", rows.frames / fps, 1 / fps), period, duration=times[-1] + period)


def _has_same_gaps(rows: EpisodeRows, times: np.ndarray, period: float) -> bool:
    """Returns whether the rows' frame numbers or timestamps advance as the times of their frames do."""
    seconds = in_seconds(rows.timestamps, expected_period=period)
    readings = [rows.frames * period] if seconds is None else [rows.frames * period, seconds]
    return any(np.ptp(row_times - times) < _MAX_OFFSET_PERIODS * period for row_times in readings)


def _readings(
    rows: EpisodeRows, times: np.ndarray, video_period: float, duration: float, fps: float | None
) -> list[_Reading]:
    """Returns the ways to tell the rows' times, the likeliest first."""
    row_period = 1 / fps if fps else video_period
    number_times = rows.frames * row_period
    if _starts_elsewhere(number_times, row_period, duration):
        number_times = number_times - number_times[0]
    by_number = _Reading("frame number / fps", number_times, row_period)

    seconds = in_seconds(rows.timestamps, expected_period=row_period)
    if seconds is None:
        return [by_number]
    timestamp_period = _typical_step(seconds, default=row_period)
    if _starts_elsewhere(seconds, timestamp_period, duration):
        seconds = seconds - seconds[0] + number_times[0]
    by_timestamp = _Reading("their timestamps", seconds, timestamp_period)
    if not fps:
        return [by_timestamp]
    # A recorder that adds a frame with each row stamps the rows by its wall clock, and the frames by their numbers.
    is_stamped_by_number = _is_same_rate(video_period, row_period) and is_on_grid(times, video_period)
    if is_stamped_by_number and not is_on_grid(seconds, row_period):
        return [by_number, by_timestamp]
    return [by_timestamp, by_number]


def _starts_elsewhere(times: np.ndarray, period: float, duration: float) -> bool:
    """Returns whether times count from before the clip, as those of a wall clock or of a longer recording do.

    Times that start above zero and still fit in the clip mean that the episode's first rows were trimmed.
    """
    if times[0] < -period or times[0] >= duration:
        return True
    is_as_long_as_clip = abs(times[-1] - times[0] + period - duration) < period / 2
    return bool(is_as_long_as_clip and times[0] > period / 2)


def _ends_with_clip(reading: _Reading, video_period: float, duration: float) -> bool:
    offset = abs(reading.times[-1] + reading.period - duration)
    return bool(offset < _MAX_END_OFFSET_PERIODS * max(reading.period, video_period))


def _nearest_frames(reading: _Reading, times: np.ndarray, video_period: float) -> np.ndarray:
    midpoints = (times[:-1] + times[1:]) / 2
    positions = np.searchsorted(midpoints, reading.times - _TIE_PERIODS * video_period)
    is_near = np.abs(times[positions] - reading.times) <= _MAX_OFFSET_PERIODS * min(video_period, reading.period)
    return np.where(is_near, positions, NO_FRAME)


def positions_in_version_1(frames: np.ndarray, frame_count: int) -> np.ndarray:
    """Returns the positions that format version 1 chose for these frame numbers, in a clip of so many frames."""
    if min(frame_count, frames.max() + 1) == len(frames):
        return np.arange(len(frames))
    return np.where(frames < frame_count, frames, NO_FRAME)
