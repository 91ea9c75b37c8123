"""Converts the shards of a robot's data. A shard is some consecutive episodes, with their frames from every camera."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.camera_frames import DecodedFrames, EncodedFrame, EpisodeVideo, FrameReader
from raytrain_app.data.formats.joined_videos import Clip
from raytrain_app.data.formats.lerobot_meta import Episode
from raytrain_app.data.formats.lerobot_rows import DataFile, EpisodeRows
from raytrain_app.data.robot.cameras import frames_block
from raytrain_app.data.store import Store
from raytrain_app.data.streaming.converted import BadRows, ConvertedShard, write_blocks
from raytrain_app.data.streaming.fetching import Stamp, fetching
from raytrain_app.data.streaming.shard_cache import Workspace
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# Is shown a camera's key and each block of its frames.
FramesFn = Callable[[str, Arrays], None]


class Camera(NamedTuple):
    frame_reader: FrameReader
    # This has the clip of each episode that has a video, by its number. It is None if the data files hold the frames.
    clips: Mapping[int, Clip] | None


class EpisodeShard(NamedTuple):
    # These are positions among the episodes of the source's store.
    episodes: range
    # No other shard needs these files, so they are downloaded whole. Of any other video, only the clips are.
    own_files: Sequence[Location]
    # This is empty unless the data files hold the frames of some camera.
    data_files: Sequence[DataFile]


@dataclass(frozen=True)
class CameraShards:
    """The `ShardConverter` of a LeRobot folder. Its states and actions are prepared in full, and are only copied."""

    key: str
    shards: Sequence[EpisodeShard]
    cameras: Mapping[str, Camera]
    row_store: Store
    # This has the `timestamp` of each row. It is None if no camera is in videos.
    time_store: Store | None
    stamps: Mapping[Location, Stamp]
    timeout_s: float

    def name(self, shard: int) -> str:
        rows = self._rows(self.shards[shard].episodes)
        numbers = self.row_store.arrays["#episode"]
        return f"episodes {numbers[rows.start]} to {numbers[rows.stop - 1]}"

    def size(self, shard: int) -> int:
        rows = self._rows(self.shards[shard].episodes)
        return rows.stop - rows.start

    def convert(
        self, shard: int, workspace: Workspace, on_frames: FramesFn = lambda key, block: None
    ) -> ConvertedShard:
        if self.time_store is not None:
            self.time_store.download(self.timeout_s)
        episodes = self.shards[shard]
        rows = self._rows(episodes.episodes)
        # This says why each row lacks a frame that it should have.
        reasons = np.full(rows.stop - rows.start, "", object)

        def blocks(key: str) -> Iterator[Arrays]:
            start = 0
            for row_count, read in self._reads(self.cameras[key], episodes):
                try:
                    frames = read()
                except JobError as error:
                    frames = DecodedFrames([EncodedFrame(jpeg=b"", error=str(error))] * row_count, findings=[])
                for row, frame in enumerate(frames.frames, start):
                    reasons[row] = reasons[row] or frame.error
                block = frames_block(frames)
                on_frames(key, block)
                yield block
                start += row_count

        with fetching(self.stamps, self.timeout_s) as fetcher:
            for file in episodes.own_files:
                fetcher.copy(file, workspace)
            cameras = {key: write_blocks(workspace, blocks(key), origin=key) for key in self.cameras}
        own_rows = {name: values[rows] for name, values in self.row_store.arrays.items()}
        findings = [(key, finding) for key, stored in cameras.items() for finding in stored.findings]
        return ConvertedShard(
            rows=len(reasons),
            store=write_blocks(workspace, [own_rows], origin=self.name(shard)).store,
            cameras={key: stored.store for key, stored in cameras.items()},
            bad_rows=_runs(reasons),
            doubts=[f"{key}: {finding.text}" for key, finding in findings if not finding.is_correction],
        )

    def _reads(self, camera: Camera, shard: EpisodeShard) -> Iterator[tuple[int, Callable[[], DecodedFrames]]]:
        """Divides the decoding of a shard. Each part comes with its number of rows."""
        if camera.clips is None:
            rows = self._rows(shard.episodes)
            yield rows.stop - rows.start, partial(_read_embedded, camera.frame_reader, shard.data_files)
            return
        assert self.time_store is not None, "a camera is in videos"
        for position in shard.episodes:
            rows = self._rows(range(position, position + 1))
            number = int(self.row_store.arrays["#episode"][rows.start])
            frames = self.row_store.arrays["#frame"][rows]
            positions = np.arange(len(frames))
            timestamps = self.time_store.arrays["timestamp"][rows]
            episode_rows = EpisodeRows(Episode(number), positions, positions, frames, timestamps, findings=[])
            video = EpisodeVideo(episode_rows, clip=camera.clips.get(number), listed_times=None)
            yield len(frames), partial(camera.frame_reader.read_videos, [video])

    def _rows(self, episodes: range) -> slice:
        starts = self.row_store.episode_starts
        return slice(int(starts[episodes.start]), int(starts[episodes.stop]))


def _read_embedded(frame_reader: FrameReader, files: Sequence[DataFile]) -> DecodedFrames:
    decoded = [frame_reader.read_embedded(file, on_error=lambda message: None) for file in files]
    frames = [frame for each in decoded for frame in each.frames]
    return DecodedFrames(frames, findings=[finding for each in decoded for finding in each.findings])


def _runs(reasons: np.ndarray) -> list[BadRows]:
    runs = []
    start = 0
    for reason, rows in itertools.groupby(reasons.tolist()):
        stop = start + len(list(rows))
        if reason:
            runs.append(BadRows(start, stop, reason))
        start = stop
    return runs
