"""Finds the stretch of video that shows each episode."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.joined_videos import Clip, JoinedVideos
from raytrain_app.data.formats.lerobot_meta import Episode, Metadata, as_number, explain_bad_fields, v2_chunk_index
from raytrain_app.data.formats.lerobot_paths import files_fitting, path_in_dataset
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

_CLIP_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
_MOVED = (
    "The metadata does not give the right video file or times for episodes {}. Their clips were found from the names "
    "and the lengths of the videos. If that is wrong, correct the metadata, or leave them out with `episodes`."
)
_OVERLAPPING = (
    "The clips of episodes {} overlap another episode's, and their rows are masked where they do. Correct the times "
    "and the files in meta/episodes."
)
_ILL_FITTING = (
    "The clips of episodes {} do not add up to the length of their video. Their listed times are used, which is right "
    "only if the difference lies at the video's end. Correct them in meta/episodes, or set `episodes`."
)


@dataclass(frozen=True)
class ClipPlan:
    """A camera's clips. An episode without one has its frames masked."""

    clips: dict[int, Clip]
    # For each episode whose clip is not the one that format version 1 took, the times of the frames in that one.
    # Frames in another file have an infinite time.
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
        if self._metadata.version == "v3.0":
            return self._find_in_joined_videos(row_counts)
        return self._find_by_name(row_counts)

    def _find_by_name(self, row_counts: Mapping[int, int]) -> ClipPlan:
        """Before v3.0, a video has its episode's number. It is in another folder if `chunks_size` is stale."""
        file_by_number = {number: file for file, number in self._number_by_file.items()}
        clips = {}
        moved = []
        for number in row_counts:
            listed_clip = self._listed.get(number)
            if listed_clip and (listed_clip.file in self._number_by_file or number not in file_by_number):
                clips[number] = listed_clip
            elif number in file_by_number:
                clips[number] = Clip(file_by_number[number])
                if listed_clip:
                    moved.append(number)
        return ClipPlan(clips, listed_times=dict.fromkeys(moved, np.zeros(0)), findings=_findings(_MOVED, moved))

    def _find_in_joined_videos(self, row_counts: Mapping[int, int]) -> ClipPlan:
        videos = JoinedVideos(self._number_by_file, self._listed, self._metadata.fps)
        lengths = {episode.number: episode.declared_length for episode in self._metadata.episodes} | dict(row_counts)
        all_clips = videos.find_clips(dict(sorted(lengths.items())))
        if not all_clips:
            raise JobError(
                f"meta/episodes does not say where the clips of {self._camera} are, and the lengths of its videos do "
                f"not add up to the episodes'. Restore the columns videos/{self._camera}/*, or take the camera out of "
                "`cameras`."
            )
        all_clips, overlapping = videos.without_overlaps(all_clips)
        ill_fitting_files = set(videos.ill_fitting_files(all_clips))
        clips = {number: clip for number, clip in all_clips.items() if number in row_counts}

        moved = [number for number, clip in clips.items() if not videos.starts_as_listed(number, clip)]
        findings = _findings(_MOVED, moved)
        findings += _findings(_OVERLAPPING, [number for number in overlapping if number in row_counts])
        findings += _findings(
            _ILL_FITTING, [number for number, clip in clips.items() if clip.file in ill_fitting_files]
        )
        listed_times = {}
        for number in row_counts:
            clip = clips.get(number)
            listed_clip = self._listed.get(number)
            if (clip and replace(clip, limit=math.inf)) != listed_clip or videos.is_delayed(clip):
                listed_times[number] = videos.times_in(listed_clip, used_file=clip.file if clip else None)
        return ClipPlan(clips, listed_times, findings)


def _findings(text: str, episode_numbers: list[int]) -> list[Finding]:
    return [Finding(text.format(format_list(sorted(episode_numbers), 8)))] if episode_numbers else []
