"""Checks the listed clips of a v3.0 camera against its videos, each of which may hold many episodes.

The list of episodes gives each clip a file and two times, and any of them may be stale. If they cannot be right, and
the episodes laid end to end fill the videos exactly, that is used instead.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.data.formats import video
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_THREADS = 16
# The end of a clip may be off by this many frames through rounding, or by being the time of its last frame.
_SLACK_FRAMES = 1.5


@dataclass(frozen=True)
class Clip:
    """The stretch of a video that shows one episode. The times are in seconds."""

    file: Location
    start: float = 0.0
    end: float = math.inf
    # The next episode in the file starts at this time.
    limit: float = math.inf


class JoinedVideos:
    """A camera's videos, in order, and the clips that are listed in them. Episodes are given by their numbers."""

    def __init__(self, files: Iterable[Location], listed: Mapping[int, Clip], fps: float | None) -> None:
        self._listed = dict(listed)
        self._fps = fps
        self._headers: dict[Location, video.VideoHeader] = {}
        self._times: dict[Location, np.ndarray] = {}
        with ThreadPoolExecutor(_THREADS) as pool:
            futures = {file: pool.submit(video.read_header, file) for file in files}
        for file, future in futures.items():
            # A damaged video is reported when it is decoded, if the source uses it at all.
            with suppress(JobError):
                self._headers[file] = future.result()
        for file, numbers in _group_by_file(listed).items():
            if file in self._headers:
                self._count_from_first_frame(self._headers[file], numbers)

    def _count_from_first_frame(self, header: video.VideoHeader, numbers: list[int]) -> None:
        """A video that lost its first frames starts late. Its listed times count from zero if they end with it."""
        listed_end = max(self._listed[number].end for number in numbers)
        if abs(header.start + header.duration - listed_end) < header.period / 2 < header.start:
            for number in numbers:
                clip = self._listed[number]
                self._listed[number] = replace(clip, start=clip.start - header.start, end=clip.end - header.start)

    def find_clips(self, lengths: dict[int, int]) -> dict[int, Clip]:
        """Returns the likeliest clips. `lengths` has the number of rows of every episode, in order."""
        numbers_by_file = _group_by_file(self._listed)
        full_files = []
        for file, header in self._headers.items():
            if header.frame_count == sum(lengths[number] for number in numbers_by_file.get(file, [])):
                full_files.append(file)
        is_sound = all(self._fits(file, numbers_by_file.get(file, [])) for file in self._headers)
        if not is_sound and len(full_files) < len(self._headers) and (clips := self._lay_end_to_end(lengths)):
            return clips
        clips = dict(self._listed)
        for file in full_files:
            clips |= self._share_out(file, numbers_by_file.get(file, []), lengths)
        return clips

    def ill_fitting_files(self, clips: Mapping[int, Clip]) -> list[Location]:
        """Returns the videos whose clips follow each other without a break, but do not end with the video.

        Such times were added up from the episodes' lengths, so nothing shows where frames were gained or lost.
        """
        files = []
        for file, numbers in _group_by_file(clips).items():
            if file in self._headers and len(numbers) > 1:
                header = self._headers[file]
                starts = sorted(clips[number].start for number in numbers)
                ends = sorted(clips[number].end for number in numbers)
                is_break = np.abs(np.subtract([*starts, header.duration], [0, *ends])) > _SLACK_FRAMES * header.period
                if is_break[-1] and not is_break[:-1].any():
                    files.append(file)
        return files

    def starts_as_listed(self, number: int, clip: Clip) -> bool:
        listed_clip = self._listed.get(number)
        if listed_clip is None:
            return False
        period = self._headers[clip.file].period if clip.file in self._headers else math.inf
        return clip.file == listed_clip.file and abs(clip.start - listed_clip.start) < period / 2

    def is_delayed(self, clip: Clip | None) -> bool:
        """Format version 1 counted times from the declared start of a video, and not from its first frame."""
        return clip is not None and clip.file in self._headers and self._headers[clip.file].delay != 0

    def times_in(self, clip: Clip | None, used_file: Location | None) -> np.ndarray:
        """Returns the times of the frames that format version 1 took for a clip, or infinity if not in `used_file`."""
        if clip is None or clip.file not in self._headers:
            return np.zeros(0)
        times = self._frame_times(clip.file)
        header = self._headers[clip.file]
        shift = header.period / 2 + header.delay
        times = times[(times >= clip.start - shift) & (times < clip.end - shift)]
        return times if clip.file == used_file else np.full(len(times), np.inf)

    def _frame_times(self, file: Location) -> np.ndarray:
        if file not in self._times:
            self._times[file] = video.frame_times(file)
        return self._times[file]

    def _fits(self, file: Location, numbers: list[int]) -> bool:
        """Returns whether the clips that are listed in a file can be right: there are some, apart and within it."""
        header = self._headers[file]
        clips = sorted((self._listed[number] for number in numbers), key=lambda clip: clip.start)
        limits = [clip.start for clip in clips[1:]] + [header.duration]
        slack = _SLACK_FRAMES * header.period
        return bool(clips) and all(clip.end < limit + slack for clip, limit in zip(clips, limits, strict=True))

    def _share_out(self, file: Location, numbers: list[int], lengths: dict[int, int]) -> dict[int, Clip]:
        """Returns better clips for a file that has one frame for each row, if its listed times are wrong or rounded."""
        if not numbers:
            return {}
        header = self._headers[file]
        fits = self._fits(file, numbers)
        if len({self._listed[number].start for number in numbers}) == len(numbers):
            numbers = sorted(numbers, key=lambda number: self._listed[number].start)
        listed_starts = np.array([self._listed[number].start for number in numbers])
        listed_ends = np.array([self._listed[number].end for number in numbers])
        counts = np.array([lengths[number] for number in numbers])
        starts = (np.cumsum(counts) - counts) * header.period
        are_spans_right = np.abs((listed_ends - listed_starts) / header.period - counts) < _SLACK_FRAMES
        if are_spans_right.all() and np.abs(listed_starts - starts).max() < header.period / 2:
            return {}
        # Clips that follow each other through the whole file are right, even if they lack a frame here and gain one
        # there. Only rounding overrules them.
        bounds = np.array([0, *listed_ends]) - np.array([*listed_starts, header.duration])
        fills_file = fits and np.abs(bounds).max() < _SLACK_FRAMES * header.period
        is_rounded = any(np.allclose(starts.round(digits), listed_starts, atol=1e-4) for digits in range(3))
        if fills_file and not is_rounded:
            return {}
        return self._clips_by_count(file, {number: lengths[number] for number in numbers})

    def _clips_by_count(self, file: Location, lengths: dict[int, int]) -> dict[int, Clip]:
        times = self._frame_times(file)
        if len(times) != sum(lengths.values()) or not len(times):
            return {}
        bounds = np.append(times, times[-1] + self._headers[file].period)[np.cumsum([0, *lengths.values()])]
        return _clips_between(file, list(lengths), bounds)

    def _lay_end_to_end(self, lengths: dict[int, int]) -> dict[int, Clip]:
        """Returns the clips if the episodes in order fill the videos in order, by frames or by time, and else none."""
        fps = self._fps
        headers = self._headers
        clips: dict[int, Clip] = {}
        # An episode without a listed clip may lack this camera, or only the entry.
        for sizes in (lengths, {number: lengths[number] for number in self._listed}):
            for file, numbers in _fill(sizes, {file: (each.frame_count, 0.5) for file, each in headers.items()}):
                clips |= self._clips_by_count(file, {number: sizes[number] for number in numbers})
            if clips:
                return clips
        listed_spans = {number: clip.end - clip.start for number, clip in self._listed.items()}
        row_spans = {number: length / fps for number, length in lengths.items()} if fps else {}
        durations = {file: (header.duration, header.period / 2) for file, header in headers.items()}
        for spans in (listed_spans, row_spans):
            for file, numbers in _fill(spans, durations):
                clips |= _clips_between(file, numbers, bounds=np.cumsum([0, *(spans[number] for number in numbers)]))
            if clips:
                return clips
        return clips

    def without_overlaps(self, clips: dict[int, Clip]) -> tuple[dict[int, Clip], list[int]]:
        """Ends each clip where the next begins. Returns the clips, and the episodes that lost frames by that.

        A clip that starts within the clip of an earlier episode, and does not follow on from it, is dropped. It is most
        likely meant for another file.
        """
        result = {}
        overlapping = []
        for file, numbers in _group_by_file(clips).items():
            slack = _SLACK_FRAMES * self._headers[file].period if file in self._headers else math.inf
            kept: list[int] = []
            for previous, number in itertools.pairwise([-1, *sorted(numbers)]):
                start = clips[number].start
                follows_on = bool(kept) and previous == kept[-1] and start > clips[kept[-1]].start
                if follows_on or not any(_covers(clips[other], start, slack) for other in kept):
                    kept.append(number)
                else:
                    overlapping.append(number)
            kept.sort(key=lambda number: clips[number].start)
            for number, limit in zip(kept, [*(clips[other].start for other in kept[1:]), math.inf], strict=True):
                clip = clips[number]
                if clip.end > limit + slack:
                    overlapping.append(number)
                # An end that differs from the next start only by the rounding of floats stays as it is listed.
                end = limit if clip.end > limit + slack / 100 else clip.end
                result[number] = replace(clip, end=end, limit=limit)
        return result, overlapping


def _covers(clip: Clip, time: float, slack: float) -> bool:
    return clip.start <= time < clip.end - slack


def _group_by_file(clips: Mapping[int, Clip]) -> dict[Location, list[int]]:
    numbers_by_file = defaultdict(list)
    for number, clip in clips.items():
        numbers_by_file[clip.file].append(number)
    return dict(numbers_by_file)


def _clips_between(file: Location, numbers: list[int], bounds: np.ndarray) -> dict[int, Clip]:
    spans = itertools.pairwise(bounds.tolist())
    return {number: Clip(file, start, end) for number, (start, end) in zip(numbers, spans, strict=True) if end > start}


def _fill(
    sizes: Mapping[int, float], capacities: Mapping[Location, tuple[float, float]]
) -> list[tuple[Location, list[int]]]:
    """Deals the episodes out to the files in order. Each file has a capacity and a tolerance.

    It returns each file with its episodes, or nothing unless every file is filled and every episode is placed.
    """
    remaining = iter(sizes.items())
    filled = []
    for file, (capacity, tolerance) in capacities.items():
        numbers = []
        total = 0.0
        while total < capacity - tolerance and (entry := next(remaining, None)):
            number, size = entry
            numbers.append(number)
            total += size
        if abs(total - capacity) > tolerance:
            return []
        filled.append((file, numbers))
    return [] if any(size for _, size in remaining) else filled
