"""Decodes one camera of a source into a store of small JPEGs, with one row for each row of the source."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats import video
from raytrain_app.data.formats.camera_frames import DecodedFrames, EpisodeVideo, FrameReader, whole_episodes
from raytrain_app.data.formats.camera_pictures import IMAGE_SUFFIXES
from raytrain_app.data.formats.lerobot import LeRobotReader
from raytrain_app.data.formats.lerobot_paths import visible_files
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.formats.video_clips import ClipFinder, ClipPlan
from raytrain_app.data.store import RAGGED, Store, end_column, length_column
from raytrain_app.errors import JobError
from raytrain_app.utils import image_ops
from raytrain_app.utils.image_changes import Change, change_colours, write_channels
from raytrain_app.utils.image_geometry import place, resample
from raytrain_app.utils.storage import Location

_JPEG_COLUMN = "jpeg" + RAGGED
# One task decodes whole episodes, with about this many frames in all.
_FRAMES_PER_TASK = 600

# Returns the frames of some consecutive rows. It can run in any process.
_DecodeFn = Callable[[], DecodedFrames]


class CameraDecoder:
    """Decodes one camera, whose frames are either in videos or embedded in the Parquet files."""

    def __init__(self, reader: LeRobotReader, key: str, image_size: int, resize: str) -> None:
        metadata = reader.metadata
        self.key = key
        self._reader = reader
        self.frame_reader = FrameReader.of(metadata, key, image_size, resize)
        self.clip_finder = ClipFinder(metadata, key) if metadata.cameras[key]["dtype"] == "video" else None
        # The frames come from these files and from the source's rows, so the cache key is made from both.
        if self.clip_finder is None:
            images = [file for file in visible_files(metadata.root) if file.name.lower().endswith(IMAGE_SUFFIXES)]
            self.files = [*reader.files, *images]
        else:
            self.files = self.clip_finder.files(reader.episode_numbers)

    def check(self) -> None:
        """Raises if the camera is in videos, and either PyAV or every one of the videos is missing."""
        if self.clip_finder is None:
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
        findings = []
        if self.clip_finder is None:
            decode_fns: list[_DecodeFn] = [
                partial(self.frame_reader.read_embedded, file) for file in self._reader.data_files
            ]
        else:
            episode_numbers = row_store.arrays["#episode"][row_store.episode_starts[:-1]].tolist()
            row_counts = dict(zip(episode_numbers, np.diff(row_store.episode_starts).tolist(), strict=True))
            plan = self.clip_finder.find(row_counts)
            decode_fns = self._video_decode_fns(plan)
            findings = plan.findings
        yield with_findings({}, findings)

        has_any_frame = False
        for block_file in self._decode_to_files(decode_fns, scratch_folder, executor, on_fraction=on_fraction):
            block = _read_block(block_file)
            if block["present"].any():
                has_any_frame = True
            yield block
        if not has_any_frame:
            scratch_folder.delete()
            raise JobError(f"The camera {self.key} has no frame at all. Download them, or take it out of `cameras`.")

    def _decode_to_files(
        self,
        decode_fns: list[_DecodeFn],
        scratch_folder: Location,
        executor: Executor,
        on_fraction: Callable[[float], None],
    ) -> list[Location]:
        """Each task leaves its block in a file, so that work done before an interruption is not done again."""
        existing_names = {file.name for file in scratch_folder.children()}
        block_files = []
        tasks = []
        for number, decode_fn in enumerate(decode_fns):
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

    def _video_decode_fns(self, plan: ClipPlan) -> list[_DecodeFn]:
        """Divides the work, in the order of the rows."""
        episodes_by_task: dict[int, list[EpisodeVideo]] = {}
        start_row = 0
        for rows in whole_episodes(self._reader.data_files):
            number = rows.episode.number
            episode = EpisodeVideo(rows, clip=plan.clips.get(number), listed_times=plan.listed_times.get(number))
            episodes_by_task.setdefault(start_row // _FRAMES_PER_TASK, []).append(episode)
            start_row += len(rows.frames)
        return [partial(self.frame_reader.read_videos, episodes) for episodes in episodes_by_task.values()]


def frames_block(decoded: DecodedFrames) -> Arrays:
    """Returns the frames as a block of a camera's store."""
    jpegs = np.array([frame.jpeg for frame in decoded.frames], object)
    return _block(jpegs, is_black=np.array([frame.is_black for frame in decoded.frames]), findings=decoded.findings)


def _block(jpegs: np.ndarray, is_black: np.ndarray, findings: list[Finding]) -> Arrays:
    is_present = np.array([bool(jpeg) for jpeg in jpegs])
    return with_findings({_JPEG_COLUMN: jpegs, "present": is_present, "black": is_black}, findings)


def _write_block(decode_fn: _DecodeFn, block_file: Location) -> Arrays:
    """Decodes frames into a file. Returns a single row, because the caller counts rows to count finished tasks."""
    frames, findings = decode_fn()
    buffer = io.BytesIO()
    np.savez(
        buffer,
        flat=np.frombuffer(b"".join(frame.jpeg for frame in frames), np.uint8),
        lengths=[len(frame.jpeg) for frame in frames],
        black=[frame.is_black for frame in frames],
        findings=json.dumps([asdict(finding) for finding in findings]),
    )
    block_file.write_bytes(buffer.getvalue())
    return {"finished": np.ones(1)}


def _read_block(block_file: Location) -> Arrays:
    with np.load(io.BytesIO(block_file.read_bytes()), allow_pickle=False) as archive:
        flat = archive["flat"]
        lengths = archive["lengths"]
        is_black = archive["black"]
        findings = [Finding(**fields) for fields in json.loads(archive["findings"].item())]
    ends = np.cumsum(lengths)
    jpegs = np.array([jpeg.tobytes() for jpeg in np.split(flat, ends[:-1])], object)
    return _block(jpegs, is_black, findings)


def load_frames(store: Store, rows: np.ndarray, changes: Sequence[Change], out: np.ndarray) -> np.ndarray:
    """Decodes the rows' frames into `out`, of shape `[rows, 3, size, size]`, and returns which rows have a frame.

    A frame is never flipped, because the robot's state and actions would then contradict it.
    """
    side = out.shape[-1]
    lengths = store.arrays[length_column(_JPEG_COLUMN)][rows]
    ends = store.arrays[end_column(_JPEG_COLUMN)][rows]
    for position in np.flatnonzero(lengths).tolist():
        end = ends[position]
        jpeg = store.arrays[_JPEG_COLUMN][end - lengths[position] : end]
        frame = image_ops.decode_jpeg(jpeg.tobytes(), side)
        change = changes[position]
        if change.crop is not None:
            frame = resample(frame, place(frame.size, frame.size, "squeeze", change.crop))
        if change.colour is not None:
            frame = change_colours(frame, change.colour)
        write_channels(frame, out[position])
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
