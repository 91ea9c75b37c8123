"""Decodes one camera of a source into a store of small JPEGs, with one row for each row of the source."""

import io
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats import video
from raytrain_app.data.formats.lerobot import DataFile, LeRobotReader
from raytrain_app.data.formats.lerobot_meta import Clip
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.store import RAGGED, Store, end_column, length_column
from raytrain_app.errors import JobError
from raytrain_app.utils import image_ops
from raytrain_app.utils.storage import Location

_JPEG_COLUMN = "jpeg" + RAGGED
# One task decodes whole episodes, with about this many frames in all.
_FRAMES_PER_TASK = 600


class _EncodedFrame(NamedTuple):
    """A frame as it is stored. `jpeg` is empty if the frame is missing."""

    jpeg: bytes
    is_black: bool


class _EpisodeClip(NamedTuple):
    """An episode's clip, and the range of rows that the episode has in the source's store."""

    clip: Clip
    start_row: int
    stop_row: int


_MISSING_FRAME = _EncodedFrame(jpeg=b"", is_black=False)

# Returns the frames of some consecutive rows. It can run in any process.
_DecodeFn = Callable[[], list[_EncodedFrame]]


class CameraDecoder:
    """Decodes one camera, whose frames are either in videos or embedded in the Parquet files."""

    def __init__(self, reader: LeRobotReader, key: str, image_size: int) -> None:
        self.key = key
        self._reader = reader
        self._image_size = image_size
        self._is_video = reader.metadata.cameras[key]["dtype"] == "video"
        self._clip_by_episode: dict[int, Clip] = {}
        # The frames come from these files, so the cache key is made from them.
        self.files = reader.files
        if self._is_video:
            for file in reader.data_files:
                for episode in file.episodes:
                    self._clip_by_episode[episode.number] = reader.metadata.clip(episode, key)
            self.files = list(dict.fromkeys(clip.file for clip in self._clip_by_episode.values()))

    def check(self) -> None:
        """Raises if the camera is in videos, and either PyAV or every one of the videos is missing."""
        if not self._is_video:
            return
        video.require_av()
        if not any(file.is_file() for file in self.files):
            raise JobError(
                f"The camera {self.key} is declared, but has no files such as {self.files[0]}. "
                "Download them, or take it out of `cameras`."
            )

    def decode(
        self, row_store: Store, scratch_folder: Location, executor: Executor, on_fraction: Callable[[float], None]
    ) -> Iterator[Arrays]:
        """Yields the blocks of the camera's store, and calls `on_fraction` with the fraction that has been decoded."""
        block_files = self._decode_to_files(row_store, scratch_folder, executor, on_fraction=on_fraction)
        has_any_frame = False
        for block_file in block_files:
            block = _read_block(block_file)
            if block and block["present"].any():
                has_any_frame = True
            yield block
        if not has_any_frame:
            scratch_folder.delete()
            raise JobError(f"The camera {self.key} has no frame at all. Download them, or take it out of `cameras`.")

    def _decode_to_files(
        self, row_store: Store, scratch_folder: Location, executor: Executor, on_fraction: Callable[[float], None]
    ) -> list[Location]:
        """Each task leaves its block in a file, so that work done before an interruption is not done again."""
        existing_names = {file.name for file in scratch_folder.children()}
        block_files = []
        tasks = []
        for number, decode_fn in enumerate(self._decode_fns(row_store)):
            block_file = scratch_folder / f"{number}.npz"
            block_files.append(block_file)
            if block_file.name not in existing_names:
                tasks.append(partial(_write_block, decode_fn, block_file))

        finished_count = len(block_files) - len(tasks)
        on_fraction(finished_count / len(block_files))
        if tasks:
            uses_local_disk = scratch_folder.is_local or self.files[0].is_local
            for result in executor(tasks, uses_local_disk):
                finished_count += len(result["finished"])
                on_fraction(finished_count / len(block_files))
        return block_files

    def _decode_fns(self, row_store: Store) -> Iterator[_DecodeFn]:
        """Divides the work, in the order of the rows."""
        if not self._is_video:
            root = self._reader.metadata.root
            for file in self._reader.data_files:
                yield partial(_decode_embedded, root, file, camera=self.key, image_size=self._image_size)
            return
        episodes = []
        for start_row, stop_row in itertools.pairwise(row_store.episode_starts):
            episode_number = row_store.arrays["#episode"][start_row]
            episodes.append(_EpisodeClip(self._clip_by_episode[episode_number], start_row, stop_row))
        for _, group in itertools.groupby(episodes, key=lambda episode: episode.start_row // _FRAMES_PER_TASK):
            yield partial(_decode_videos, list(group), row_store, image_size=self._image_size)


def _encode_frame(image: Image.Image | None, image_size: int) -> _EncodedFrame:
    if image is None:
        return _MISSING_FRAME
    small_image = image_ops.resize_to_square(image, image_size)
    return _EncodedFrame(jpeg=image_ops.encode_jpeg(small_image), is_black=image_ops.is_black(small_image))


def _decode_videos(episodes: list[_EpisodeClip], row_store: Store, image_size: int) -> list[_EncodedFrame]:
    frames = []
    for episode in episodes:
        frame_numbers = row_store.arrays["#frame"][episode.start_row : episode.stop_row]
        frames += _decode_episode(episode.clip, frame_numbers, image_size)
    return frames


def _decode_episode(clip: Clip, frame_numbers: np.ndarray, image_size: int) -> list[_EncodedFrame]:
    """Returns one frame for each of an episode's rows, which have these frame numbers."""
    frames = []
    if clip.file.is_file():
        max_frames = max(frame_numbers.max() + 1, len(frame_numbers))
        images = itertools.islice(video.decode_clip(clip), max_frames)
        frames = [_encode_frame(image, image_size) for image in images]
    # Equal counts match one to one, even if the rows and the video were both cut and the rows kept their old numbers.
    if len(frames) == len(frame_numbers):
        return frames
    # Otherwise rows were cut from a video that was left whole, or the video is too short.
    return [frames[number] if number < len(frames) else _MISSING_FRAME for number in frame_numbers]


def _decode_embedded(root: Location, file: DataFile, camera: str, image_size: int) -> list[_EncodedFrame]:
    frames = [_encode_frame(image, image_size) for image in video.embedded_images(root, file.location, camera)]
    return [frames[row] for row in file.used_rows()]


def _write_block(decode_fn: _DecodeFn, block_file: Location) -> Arrays:
    """Decodes frames into a file. Returns a single row, because the caller counts rows to count finished tasks."""
    frames = decode_fn()
    buffer = io.BytesIO()
    np.savez(
        buffer,
        flat=np.frombuffer(b"".join(frame.jpeg for frame in frames), np.uint8),
        lengths=[len(frame.jpeg) for frame in frames],
        black=[frame.is_black for frame in frames],
    )
    block_file.write_bytes(buffer.getvalue())
    return {"finished": np.ones(1)}


def _read_block(block_file: Location) -> Arrays:
    with np.load(io.BytesIO(block_file.read_bytes()), allow_pickle=False) as archive:
        flat = archive["flat"]
        lengths = archive["lengths"]
        is_black = archive["black"]
    if not len(lengths):
        return {}
    ends = np.cumsum(lengths)
    jpegs = np.array([jpeg.tobytes() for jpeg in np.split(flat, ends[:-1])], object)
    return {_JPEG_COLUMN: jpegs, "present": lengths > 0, "black": is_black}


def load_frames(store: Store, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Decodes the rows' frames into `out`, of shape `[rows, 3, size, size]`, and returns which rows have a frame."""
    lengths = store.arrays[length_column(_JPEG_COLUMN)][rows]
    ends = store.arrays[end_column(_JPEG_COLUMN)][rows]
    for position in np.flatnonzero(lengths):
        end = ends[position]
        jpeg = store.arrays[_JPEG_COLUMN][end - lengths[position] : end]
        out[position] = image_ops.decode_jpeg(jpeg.tobytes()).transpose(2, 0, 1)
    return lengths > 0


def describe_bad_frames(store: Store) -> list[str]:
    """Returns a phrase about a camera's missing frames and one about its black frames, if it has any."""
    missing_count = store.rows - store.count_true("present")
    black_count = store.count_true("black")
    problems = []
    if missing_count:
        problems.append(f"{missing_count:,} of {store.rows:,} frames are missing, and are masked")
    if black_count:
        problems.append(f"{black_count:,} of {store.rows:,} frames are black")
    return problems
