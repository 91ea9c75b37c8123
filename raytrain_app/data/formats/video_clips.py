"""Finds the stretch of video that shows each episode.

In v3.0 the list of episodes gives a file and two times, and any of them may be stale. They are checked against the
videos' own lengths. If they cannot be right, and the episodes laid end to end fill the videos exactly, that is used.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import video
from raytrain_app.data.formats.lerobot_meta import Episode, Metadata, as_number, explain_bad_fields, v2_chunk_index
from raytrain_app.data.formats.lerobot_paths import files_fitting, path_in_dataset
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

_THREADS = 16
_CLIP_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
# The end of a clip may be off by this many frames through rounding, or by being the time of its last frame.
_SLACK_FRAMES = 1.5
_MOVED = (
    "The metadata does not give the right video file or times for episodes {}. Their clips were found from the names "
    "and the lengths of the videos. If that is wrong, correct the metadata, or leave them out with `episodes`."
)
_OVERLAPPING = (
    "The clips of episodes {} overlap another episode's, and their rows are masked where they do. Correct the times "
    "and the files in meta/episodes."
)


@dataclass(frozen=True)
class Clip:
    """The stretch of a video that shows one episode. The times are in seconds."""

    file: Location
    start: float = 0.0
    end: float = math.inf
    # The next episode in the file starts at this time.
    limit: float = math.inf


@dataclass(frozen=True)
class ClipPlan:
    """A camera's clips. An episode without one has its frames masked."""

    clips: dict[int, Clip]
    # For each episode whose clip is not the listed one, the times of the frames in the listed clip. Frames in another
    # file have an infinite time.
    listed_times: dict[int, np.ndarray]
    findings: list[Finding]


class ClipFinder:
    """Finds one camera's clips. The constructor only lists the files."""

    def __init__(self, metadata: Metadata, camera: str) -> None:
        self._metadata = metadata
        self._camera = camera
        with explain_bad_fields(metadata.root):
            self._template = metadata.info["video_path"]
            self._number_by_file = files_fitting(metadata.root, self._template, camera)
            listed = {episode.number: self._listed_clip(episode) for episode in metadata.episodes}
        self._listed = {number: clip for number, clip in listed.items() if clip is not None}
        self._headers: dict[Location, video.VideoHeader] = {}
        self._times: dict[Location, np.ndarray] = {}

    def files(self, episode_numbers: Sequence[int] | None) -> list[Location]:
        """Returns the files that decide the clips of these episodes, or of all for None. They need not exist."""
        numbered_files = [(number, clip.file) for number, clip in self._listed.items()]
        numbered_files += [(number, file) for file, number in self._number_by_file.items()]
        chosen = None if episode_numbers is None or self._metadata.version == "v3.0" else set(episode_numbers)
        files = [file for number, file in numbered_files if chosen is None or number in chosen]
        return list(dict.fromkeys(files)) or [self._video_file(chunk_index=0, file_index=0)]

    def _video_file(self, chunk_index: int, file_index: int) -> Location:
        return path_in_dataset(self._metadata.root, self._template, chunk_index, file_index, camera=self._camera)

    def _listed_clip(self, episode: Episode) -> Clip | None:
        if self._metadata.version != "v3.0":
            return Clip(self._video_file(v2_chunk_index(self._metadata.info, episode.number), episode.number))
        values = [as_number(episode.video_fields.get(f"videos/{self._camera}/{name}")) for name in _CLIP_FIELDS]
        numbers = [value for value in values if value is not None]
        if len(numbers) < len(values):
            return None
        chunk_index, file_index, start, end = numbers
        return Clip(self._video_file(int(chunk_index), int(file_index)), start=start, end=end)

    def find(self, row_counts: Mapping[int, int]) -> ClipPlan:
        """Returns the clips of the episodes that have these numbers of rows, by the episodes' numbers."""
        overlapping: list[int] = []
        if self._metadata.version == "v3.0":
            lengths = {episode.number: episode.declared_length for episode in self._metadata.episodes}
            clips = self._find_in_joined_videos(dict(sorted((lengths | dict(row_counts)).items())))
            if not clips:
                raise JobError(
                    f"meta/episodes does not say where the clips of {self._camera} are, and the lengths of its videos "
                    f"do not add up to the episodes'. Restore the columns videos/{self._camera}/*, or take the camera "
                    "out of `cameras`."
                )
            clips, overlapping = self._without_overlaps(clips)
        else:
            clips = self._find_by_name(row_counts)
        clips = {number: clip for number, clip in clips.items() if number in row_counts}
        overlapping = [number for number in overlapping if number in row_counts]
        moved = [number for number, clip in clips.items() if not self._starts_as_listed(number, clip)]

        findings = []
        for text, numbers in ((_MOVED, moved), (_OVERLAPPING, overlapping)):
            if numbers:
                findings.append(Finding(text.format(format_list(sorted(numbers), 8))))
        listed_times = {}
        for number in row_counts:
            clip = clips.get(number)
            listed_clip = self._listed.get(number)
            if (clip and replace(clip, limit=math.inf)) != listed_clip:
                listed_times[number] = self._times_in(listed_clip, used_file=clip.file if clip else None)
        return ClipPlan(clips, listed_times, findings)

    def _starts_as_listed(self, number: int, clip: Clip) -> bool:
        listed_clip = self._listed.get(number)
        if listed_clip is None:
            return self._metadata.version != "v3.0"
        period = self._headers[clip.file].period if clip.file in self._headers else math.inf
        return clip.file == listed_clip.file and abs(clip.start - listed_clip.start) < period / 2

    def _times_in(self, clip: Clip | None, used_file: Location | None) -> np.ndarray:
        if clip is None or clip.file not in self._headers:
            return np.zeros(0)
        times = self._frame_times(clip.file)
        half_period = self._headers[clip.file].period / 2
        times = times[(times >= clip.start - half_period) & (times < clip.end - half_period)]
        return times if clip.file == used_file else np.full(len(times), np.inf)

    def _frame_times(self, file: Location) -> np.ndarray:
        if file not in self._times:
            self._times[file] = video.frame_times(file)
        return self._times[file]

    def _find_by_name(self, row_counts: Mapping[int, int]) -> dict[int, Clip]:
        """Before v3.0, a video has its episode's number. It is in another folder if `chunks_size` is stale."""
        file_by_number = {number: file for file, number in self._number_by_file.items()}
        clips = {}
        for number in row_counts:
            listed_clip = self._listed.get(number)
            if listed_clip and (listed_clip.file in self._number_by_file or number not in file_by_number):
                clips[number] = listed_clip
            elif number in file_by_number:
                clips[number] = Clip(file_by_number[number])
        return clips

    def _find_in_joined_videos(self, lengths: dict[int, int]) -> dict[int, Clip]:
        with ThreadPoolExecutor(_THREADS) as pool:
            futures = {file: pool.submit(video.read_header, file) for file in self._number_by_file}
        for file, future in futures.items():
            # A damaged video is reported when it is decoded, if the source uses it at all.
            with suppress(JobError):
                self._headers[file] = future.result()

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
        fps = self._metadata.fps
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

    def _without_overlaps(self, clips: dict[int, Clip]) -> tuple[dict[int, Clip], list[int]]:
        """Ends each clip where the next begins. Returns the clips, and the episodes that lost frames by that.

        A clip that starts within the clip of an earlier episode, and does not follow on from it, is dropped. It is most
        likely meant for another file.
        """
        result = {}
        overlapping = []
        for file, numbers in _group_by_file(clips).items():
            slack = _SLACK_FRAMES * self._headers[file].period if file in self._headers else math.inf
            kept: list[int] = []
            for previous, number in itertools.pairwise([None, *sorted(numbers)]):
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
