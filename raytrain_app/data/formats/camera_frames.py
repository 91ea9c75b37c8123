"""Gives each row of an episode its frame from one camera. Preparation and `inspect` both read cameras through this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import video
from raytrain_app.data.formats.camera_pictures import DEPTH_LOST, EmbeddedCamera, ErrorFn, Picture
from raytrain_app.data.formats.joined_videos import Clip
from raytrain_app.data.formats.lerobot_meta import Metadata, declared_shape
from raytrain_app.data.formats.lerobot_rows import DataFile, EpisodeRows, read_episode_rows
from raytrain_app.data.formats.video_alignment import NO_FRAME, Alignment, align, positions_in_version_1
from raytrain_app.errors import JobError
from raytrain_app.utils import image_ops

# Two times of the same frame differ by less than this many seconds.
_SAME_TIME_S = 1e-6
_TURNED = "Its pictures are turned upright, as their files' orientation says. Give `predict` upright pictures too."
_DEPTH_IN_8_BITS = (
    "It is declared as a depth map, and is read as ordinary 8-bit pictures. Resizing and JPEG would spoil a depth that "
    "is packed into several channels. If this one is, take it out of `cameras`."
)
_CORRECTED_TURN = "Pictures are turned upright, as their files' orientation says."
_CORRECTED_PATH = "Pictures that are given only by name are found under images/, and are no longer masked."
_CORRECTED_TIME = "Rows get the frame that was taken at their time, or none, instead of the frame with their number."


class EncodedFrame(NamedTuple):
    """A frame as it is stored, and what was noticed about it. `jpeg` is empty if the frame is missing."""

    jpeg: bytes
    is_black: bool = False
    # The width and the height before it was resized.
    size: tuple[int, int] = (0, 0)
    findings: tuple[Finding, ...] = ()
    # This says why a frame that exists could not be read.
    error: str = ""


class DecodedFrames(NamedTuple):
    """One frame for each of some rows."""

    frames: list[EncodedFrame]
    findings: list[Finding]


class EpisodeVideo(NamedTuple):
    """An episode's rows, and the clip that shows them."""

    rows: EpisodeRows
    clip: Clip | None
    # These are as in `ClipPlan`, or None if the clip is the listed one.
    listed_times: np.ndarray | None


_MISSING_FRAME = EncodedFrame(jpeg=b"")


def _raise_job_error(message: str) -> None:
    raise JobError(message) from None


@dataclass(frozen=True)
class FrameReader:
    """Reads one camera's frames as small JPEGs. It can run in any process."""

    embedded: EmbeddedCamera
    image_size: int
    resize: str
    fps: float | None
    is_depth_map: bool

    @classmethod
    def of(cls, metadata: Metadata, key: str, image_size: int, resize: str = "squeeze") -> "FrameReader":
        embedded = EmbeddedCamera(metadata.root, key, shape=declared_shape(metadata.cameras[key]))
        is_depth_map = str(metadata.camera_property(key, "is_depth_map")).lower() in ("true", "1")
        return cls(embedded, image_size=image_size, resize=resize, fps=metadata.fps, is_depth_map=is_depth_map)

    def read_videos(self, episodes: Sequence[EpisodeVideo]) -> DecodedFrames:
        frames = []
        findings = []
        for episode in episodes:
            decoded = self._read_video(episode)
            frames += decoded.frames
            findings += decoded.findings + _findings_of(decoded.frames, episode.rows)
        return DecodedFrames(frames, findings)

    def read_embedded(self, file: DataFile, on_error: ErrorFn = _raise_job_error) -> DecodedFrames:
        episodes = read_episode_rows(file)
        episode_by_row = {row: each.episode.number for each in episodes for row in each.rows.tolist()}
        errors: list[str] = []
        frame_by_row = {}
        for row, picture in self.embedded.read(file.location, episode_by_row, errors.append):
            frame_by_row[row] = self._encode(picture)._replace(error=errors.pop() if errors else "")
            if frame_by_row[row].error:
                on_error(frame_by_row[row].error)
        frames = []
        findings = []
        for each in episodes:
            episode_frames = [frame_by_row[row] for row in each.rows.tolist()]
            frames += episode_frames
            findings += _findings_of(episode_frames, each)
        return DecodedFrames(frames, findings)

    def align(self, rows: EpisodeRows, clip: Clip, times: np.ndarray, period: float, video_start: float) -> Alignment:
        """Matches the rows to the frames within `clip_window`, which have these times from the video's first frame."""
        if clip.end == math.inf and self.fps and len(times):
            # An episode's own video starts late if it lost its first frames. It then still ends with the rows.
            end_offset = video_start + times.max() + period - (rows.frames[-1] + 1) / self.fps
            if abs(end_offset) < period / 2 < video_start:
                times = times + video_start
        return align(rows, times - clip.start, span=clip.end - clip.start, nominal_period=period, fps=self.fps)

    def _read_video(self, episode: EpisodeVideo) -> DecodedFrames:
        rows, clip, listed_times = episode
        frames = []
        times = np.zeros(0)
        alignment = Alignment(np.full(len(rows.frames), NO_FRAME), findings=[])
        if clip is not None and clip.file.is_file():
            with video.open_video(clip.file) as stream:
                period = video.nominal_period(stream)
                video_start = video.declared_start(stream)
                time_list = []
                for time, picture in video.decode_frames(stream, *clip_window(clip, period), self.is_depth_map):
                    time_list.append(time)
                    frames.append(self._encode(picture))
            times = np.array(time_list)
            alignment = self.align(rows, clip, times, period=period, video_start=video_start)
            if listed_times is None:
                listed_times = times[times < clip.end - period / 2]
        findings = list(alignment.findings)
        if listed_times is not None:
            findings += _correction(rows, _pick(times, alignment.positions), listed_times)
        return DecodedFrames([_MISSING_FRAME if at == NO_FRAME else frames[at] for at in alignment.positions], findings)

    def _encode(self, picture: Picture | None) -> EncodedFrame:
        if picture is None:
            return _MISSING_FRAME
        findings = [Finding(text) for text in picture.losses]
        if self.is_depth_map and DEPTH_LOST not in picture.losses:
            findings.append(Finding(_DEPTH_IN_8_BITS))
        if picture.is_turned:
            findings += [Finding(_TURNED), Finding(_CORRECTED_TURN, is_correction=True)]
        if picture.was_searched_for:
            findings.append(Finding(_CORRECTED_PATH, is_correction=True))
        small_image = image_ops.resize_to_square(picture.image, self.image_size, self.resize)
        jpeg = image_ops.encode_jpeg(small_image)
        return EncodedFrame(jpeg, image_ops.is_black(small_image), size=picture.image.size, findings=tuple(findings))


def clip_window(clip: Clip, period: float) -> tuple[float, float]:
    """Returns the times between which a clip's frames lie. That includes a frame at its end, unless it is the next's.

    The bounds lie halfway between frames, so that rounding in the times cannot gain or lose one.
    """
    return clip.start - period / 2, min(clip.end + period / 2, clip.limit - period / 2)


def whole_episodes(files: Sequence[DataFile]) -> list[EpisodeRows]:
    """Returns the frame numbers and timestamps of each episode in the files, joined if it is spread over several."""
    episodes: list[EpisodeRows] = []
    for file in files:
        for rows in read_episode_rows(file):
            if episodes and episodes[-1].episode.number == rows.episode.number:
                earlier = episodes.pop()
                frames = np.concatenate([earlier.frames, rows.frames])
                rows = rows._replace(frames=frames, timestamps=np.concatenate([earlier.timestamps, rows.timestamps]))
            episodes.append(rows)
    return episodes


def _pick(times: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns the times at the positions. `NO_FRAME` picks the appended time, which no frame has."""
    return np.append(times, -np.inf)[positions]


def _correction(rows: EpisodeRows, chosen_times: np.ndarray, listed_times: np.ndarray) -> list[Finding]:
    """Returns a finding if format version 1, which counted through the listed clip, gave any row another frame."""
    earlier_times = _pick(listed_times, positions_in_version_1(rows.frames, frame_count=len(listed_times)))
    changed_frames = rows.frames[~np.isclose(chosen_times, earlier_times, rtol=0, atol=_SAME_TIME_S)]
    if not len(changed_frames):
        return []
    example = f"episode {rows.episode.number} frame {changed_frames[0]}"
    return [Finding(_CORRECTED_TIME, len(changed_frames), example, is_correction=True)]


def _findings_of(frames: Sequence[EncodedFrame], rows: EpisodeRows) -> list[Finding]:
    """Counts the findings of an episode's frames."""
    numbers_by_finding: dict[Finding, list[int]] = {}
    for frame, number in zip(frames, rows.frames.tolist(), strict=True):
        for finding in frame.findings:
            numbers_by_finding.setdefault(finding, []).append(number)
    return [
        replace(finding, rows=len(numbers), example=f"episode {rows.episode.number} frame {numbers[0]}")
        for finding, numbers in numbers_by_finding.items()
    ]
