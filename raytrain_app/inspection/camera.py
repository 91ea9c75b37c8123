"""Inspects one camera of a LeRobot dataset, whose frames are in video files or embedded in the data files."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

from raytrain_app.data.formats import video
from raytrain_app.data.formats.lerobot_meta import Episode, Metadata
from raytrain_app.data.robot.statistics import format_ranges
from raytrain_app.errors import JobError
from raytrain_app.telemetry.console import Console
from raytrain_app.utils import image_ops

# Frames are decoded from at most this many episodes, which are evenly spaced.
_MAX_EPISODES_CHECKED = 100
# A camera may give black frames while it starts up, so an episode counts as black only if this many are.
_START_FRAMES = 30
# Frames are shrunk to this size before they are tested for being black.
_THUMBNAIL_SIZE = 32


@dataclass
class _FrameCheck:
    """What decoding the start of some episodes has shown. Episodes are given by their numbers."""

    episodes_checked: int
    # Each codec and frame size that was seen, as in "h264 640x480".
    formats: set[str] = field(default_factory=set)
    black_episodes: list[int] = field(default_factory=list)
    # These episodes have fewer frames of video than rows of data.
    short_episodes: list[int] = field(default_factory=list)
    has_unreadable_episode: bool = False


class _ClipInfo(NamedTuple):
    """An episode's codec and its number of frames. `frames` is 0 if the file does not say."""

    codec: str
    frames: int


def inspect_camera(metadata: Metadata, camera: str, episode_lengths: Mapping[int, int], console: Console) -> bool:
    """Prints a camera's format and its faults, and returns whether it is worth training on.

    `episode_lengths` has the number of rows in each episode whose data could be read. Other episodes are not checked.
    """
    try:
        return _CameraInspector(metadata, camera, episode_lengths=episode_lengths, console=console).run()
    except JobError as error:
        console.warn(f"{camera}: {error}")
        return False


class _CameraInspector:
    """Holds what all the steps of `inspect_camera` need."""

    def __init__(self, metadata: Metadata, camera: str, episode_lengths: Mapping[int, int], console: Console) -> None:
        self._metadata = metadata
        self._camera = camera
        self._episode_lengths = episode_lengths
        self._console = console
        self._is_video = metadata.cameras[camera]["dtype"] == "video"

    def run(self) -> bool:
        episodes = [episode for episode in self._metadata.episodes if episode.number in self._episode_lengths]
        episodes = self._episodes_with_video(episodes) if self._is_video else _first_episode_of_each_file(episodes)
        if not episodes:
            return False
        stride = math.ceil(len(episodes) / _MAX_EPISODES_CHECKED)
        check = self._check_episodes(episodes[::stride])
        self._print_check(check)
        is_always_black = len(check.black_episodes) == check.episodes_checked
        return not check.has_unreadable_episode and not is_always_black

    def _episodes_with_video(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Returns the episodes whose video file exists, and warns of the others."""
        files = {episode.number: self._metadata.clip(episode, self._camera).file for episode in episodes}
        existing_files = {file for file in set(files.values()) if file.is_file()}
        if not existing_files:
            first_file = files[episodes[0].number]
            self._console.warn(f"{self._camera} is declared, but its video is missing, as at {first_file}.")
            return []
        video.require_av()
        missing_episodes = [number for number, file in files.items() if file not in existing_files]
        if missing_episodes:
            self._console.warn(
                f"{self._camera}: video is missing for {len(missing_episodes)} of {len(episodes)} episodes: "
                f"{format_ranges(missing_episodes)}. Their frames are masked."
            )
        return [episode for episode in episodes if files[episode.number] in existing_files]

    def _check_episodes(self, episodes: Sequence[Episode]) -> _FrameCheck:
        """Decodes the start of each episode. It warns only of the first one that cannot be read."""
        check = _FrameCheck(episodes_checked=len(episodes))
        for episode in episodes:
            try:
                self._check_episode(episode, check)
            except JobError as error:
                if not check.has_unreadable_episode:
                    self._console.warn(f"{self._camera}: {error}")
                check.has_unreadable_episode = True
        return check

    def _check_episode(self, episode: Episode, check: _FrameCheck) -> None:
        """Adds what one episode shows to `check`."""
        frames = itertools.islice(self._decode_frames(episode), _START_FRAMES)
        first_frame = next(frames, None)
        if first_frame is None or all(map(_is_black, itertools.chain([first_frame], frames))):
            check.black_episodes.append(episode.number)
        clip_info = self._clip_info(episode)
        if first_frame is not None:
            check.formats.add(f"{clip_info.codec} {first_frame.width}x{first_frame.height}")
        if 0 < clip_info.frames < self._episode_lengths[episode.number]:
            check.short_episodes.append(episode.number)

    def _decode_frames(self, episode: Episode) -> Iterator[Image.Image]:
        if self._is_video:
            return video.decode_clip(self._metadata.clip(episode, self._camera))
        images = video.embedded_images(self._metadata.root, episode.file, self._camera)
        return (image for image in images if image is not None)

    def _clip_info(self, episode: Episode) -> _ClipInfo:
        if not self._is_video:
            return _ClipInfo(codec="embedded images", frames=self._episode_lengths[episode.number])
        clip = self._metadata.clip(episode, self._camera)
        with video.open_video(clip.file) as stream:
            codec = stream.codec_context.codec.canonical_name
            fps = float(stream.guessed_rate or 0)
            if not fps:
                return _ClipInfo(codec, frames=0)
            # The file may end before the clip is said to.
            end_frame = min(stream.frames, clip.end * fps)
            return _ClipInfo(codec, frames=round(end_frame - clip.start * fps))

    def _print_check(self, check: _FrameCheck) -> None:
        formats = ", ".join(sorted(check.formats)) if check.formats else "nothing readable"
        self._console.info(f"  {self._camera}: {formats}")

        declared_codec = self._declared_codec()
        if declared_codec and check.formats:
            codec_matches = any(video_format.startswith(declared_codec) for video_format in check.formats)
            if not codec_matches:
                self._console.warn(f"{self._camera} is declared as {declared_codec}. Its real codec is used.")

        episodes_by_fault = {
            "is black at the start": check.black_episodes,
            "has fewer frames than there are rows": check.short_episodes,
        }
        for fault, episodes in episodes_by_fault.items():
            if episodes:
                self._console.warn(
                    f"{self._camera} {fault} in {len(episodes)} of {check.episodes_checked} episodes looked at: "
                    f"{format_ranges(episodes)}."
                )

    def _declared_codec(self) -> str | None:
        """Returns the codec that info.json gives. Datasets keep it under one of two keys."""
        feature = self._metadata.cameras[self._camera]
        video_info = feature.get("info") or feature.get("video_info")
        if isinstance(video_info, dict) and video_info.get("video.codec"):
            return str(video_info["video.codec"])
        return None


def _first_episode_of_each_file(episodes: Sequence[Episode]) -> list[Episode]:
    """Embedded images are read from the start of a data file, so only a file's first episode can be checked."""
    # The episodes are taken in reverse, so that an earlier one replaces a later one of the same file.
    episodes_by_file = {episode.file: episode for episode in reversed(episodes)}
    return list(reversed(episodes_by_file.values()))


def _is_black(frame: Image.Image) -> bool:
    return image_ops.is_black(image_ops.resize_to_square(frame, _THUMBNAIL_SIZE))
