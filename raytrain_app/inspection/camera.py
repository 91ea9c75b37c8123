"""Inspects one camera of a LeRobot dataset, by reading it with the code that preparation uses."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from raytrain_app.data.findings import Finding, FindingCollector, with_findings
from raytrain_app.data.formats import video
from raytrain_app.data.formats.camera_frames import EncodedFrame, EpisodeVideo, FrameReader, clip_window, whole_episodes
from raytrain_app.data.formats.camera_pictures import DEPTH_LOST
from raytrain_app.data.formats.joined_videos import Clip
from raytrain_app.data.formats.lerobot_meta import Metadata
from raytrain_app.data.formats.lerobot_rows import DataFile, EpisodeRows, read_episode_rows
from raytrain_app.data.formats.video_alignment import NO_FRAME
from raytrain_app.data.formats.video_clips import ClipFinder
from raytrain_app.data.robot.names import format_ranges
from raytrain_app.errors import JobError
from raytrain_app.telemetry.console import Console

# About this many frames are decoded, from evenly spaced episodes. The other videos are read but not decoded.
_MAX_FRAMES_DECODED = 20_000
_MAX_ERRORS_LISTED = 10
_THUMBNAIL_SIZE = 32


def describe_findings(findings: Iterable[Finding]) -> list[str]:
    """Returns the warnings that a new run would show for these findings."""
    collector = FindingCollector()
    list(collector.strip([with_findings({}, findings)]))
    return [finding.to_note().text for finding in collector.findings if not finding.is_correction]


def inspect_camera(metadata: Metadata, camera: str, files: Sequence[DataFile], console: Console) -> bool:
    """Prints a camera's format and its faults, and returns whether it is worth training on.

    `files` has the episodes whose rows could be read. Other episodes are not checked.
    """
    try:
        return _CameraInspector(metadata, camera, console).run(files)
    except JobError as error:
        console.warn(f"{camera}: {error}")
        return False


class _CameraInspector:
    """Gathers what a camera's frames show. Episodes are given by their numbers."""

    def __init__(self, metadata: Metadata, camera: str, console: Console) -> None:
        self._metadata = metadata
        self._camera = camera
        self._console = console
        self._reader = FrameReader.of(metadata, camera, _THUMBNAIL_SIZE)
        self._read_header = functools.cache(video.read_header)
        self._frame_times = functools.lru_cache(maxsize=1)(video.frame_times)
        # Each codec and frame size that was seen, as in "h264 640x480".
        self._formats: set[str] = set()
        self._findings: list[Finding] = []
        self._errors: list[str] = []
        self._checked_episodes: set[int] = set()
        self._decoded_episodes: set[int] = set()
        # These episodes have rows without a frame.
        self._short_episodes: set[int] = set()
        self._frame_count = 0
        self._black_count = 0

    def run(self, files: Sequence[DataFile]) -> bool:
        episodes = whole_episodes(files)
        if self._metadata.cameras[self._camera]["dtype"] == "video":
            episodes = self._check_videos(episodes)
            if not episodes:
                return False
        else:
            self._check_embedded(files[:: _stride(episodes)])
        self._print(episode_count=len(episodes))
        if any(finding.text == DEPTH_LOST for finding in self._findings):
            self._console.warn(f"{self._camera}: A job refuses this camera. To use it, scale it to 8 bits.")
            return False
        return not self._errors and self._black_count < self._frame_count

    def _check_videos(self, episodes: list[EpisodeRows]) -> list[EpisodeRows]:
        """Checks the episodes that have a video and returns them. It warns of the others."""
        finder = ClipFinder(self._metadata, self._camera)
        all_files = finder.files(None)
        existing_files = {file for file in all_files if file.is_file()}
        if not existing_files:
            self._console.warn(f"{self._camera} is declared, but its video is missing, as at {all_files[0]}.")
            return []
        video.require_av()
        plan = finder.find({rows.episode.number: len(rows.frames) for rows in episodes})
        for warning in describe_findings(plan.findings):
            self._console.warn(f"{self._camera}: {warning}")
        clips = {number: clip for number, clip in plan.clips.items() if clip.file in existing_files}
        missing_episodes = [rows.episode.number for rows in episodes if rows.episode.number not in clips]
        if missing_episodes:
            self._console.warn(
                f"{self._camera}: video is missing for {len(missing_episodes)} of {len(episodes)} episodes: "
                f"{format_ranges(missing_episodes)}. Their frames are masked."
            )

        episodes = [rows for rows in episodes if rows.episode.number in clips]
        stride = _stride(episodes)
        for position, rows in enumerate(episodes):
            check = self._align_only if position % stride else self._decode
            with self._collecting_errors():
                check(rows, clips[rows.episode.number])
        return episodes

    def _decode(self, rows: EpisodeRows, clip: Clip) -> None:
        frames, findings = self._reader.read_videos([EpisodeVideo(rows, clip, listed_times=None)])
        self._findings += findings
        self._add_frames(rows, frames, codec=self._read_header(clip.file).codec)

    def _align_only(self, rows: EpisodeRows, clip: Clip) -> None:
        header = self._read_header(clip.file)
        times = self._frame_times(clip.file)
        start, end = clip_window(clip, header.period)
        times = times[(times >= start) & (times < end)]
        alignment = self._reader.align(rows, clip, times, period=header.period, video_start=header.start)
        self._findings += alignment.findings
        self._checked_episodes.add(rows.episode.number)
        if (alignment.positions == NO_FRAME).any():
            self._short_episodes.add(rows.episode.number)

    def _check_embedded(self, files: Sequence[DataFile]) -> None:
        for file in files:
            frames, findings = self._reader.read_embedded(file, on_error=self._errors.append)
            self._findings += findings
            start = 0
            for rows in read_episode_rows(file):
                self._add_frames(rows, frames[start : start + len(rows.frames)], codec="embedded images")
                start += len(rows.frames)

    @contextmanager
    def _collecting_errors(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self._errors.append(str(error))

    def _add_frames(self, rows: EpisodeRows, frames: Sequence[EncodedFrame], codec: str) -> None:
        present_frames = [frame for frame in frames if frame.jpeg]
        self._checked_episodes.add(rows.episode.number)
        self._decoded_episodes.add(rows.episode.number)
        if len(present_frames) < len(frames):
            self._short_episodes.add(rows.episode.number)
        self._frame_count += len(present_frames)
        self._black_count += sum(frame.is_black for frame in present_frames)
        self._formats |= {f"{codec} {width}x{height}" for width, height in {frame.size for frame in present_frames}}

    def _print(self, episode_count: int) -> None:
        camera = self._camera
        formats = ", ".join(sorted(self._formats)) or "nothing readable"
        is_sampled = len(self._decoded_episodes) < episode_count and not self._errors
        extent = f" (decoded in {len(self._decoded_episodes)} of {episode_count} episodes)" if is_sampled else ""
        self._console.info(f"  {camera}: {formats}{extent}")

        errors = list(dict.fromkeys(self._errors))
        for error in errors[:_MAX_ERRORS_LISTED]:
            self._console.warn(f"{camera}: {error}")
        if len(errors) > _MAX_ERRORS_LISTED:
            self._console.warn(f"{camera} has {len(errors) - _MAX_ERRORS_LISTED:,} more such faults.")
        for warning in describe_findings(self._findings):
            self._console.warn(f"{camera}: {warning}")

        is_video = self._metadata.cameras[camera]["dtype"] == "video"
        declared_codec = self._metadata.camera_property(camera, "codec")
        if is_video and declared_codec and self._formats:
            codec = video.canonical_codec(str(declared_codec))
            if not any(video_format.startswith(codec) for video_format in self._formats):
                self._console.warn(f"{camera} is declared as {declared_codec}. Its real codec is used.")
        if self._black_count:
            self._console.warn(f"{camera} is black in {self._black_count:,} of {self._frame_count:,} frames looked at.")
        if self._short_episodes:
            self._console.warn(
                f"{camera} has fewer frames than there are rows in {len(self._short_episodes)} of "
                f"{len(self._checked_episodes)} episodes looked at: {format_ranges(sorted(self._short_episodes))}."
            )


def _stride(episodes: Sequence[EpisodeRows]) -> int:
    return max(1, math.ceil(sum(len(rows.frames) for rows in episodes) / _MAX_FRAMES_DECODED))
