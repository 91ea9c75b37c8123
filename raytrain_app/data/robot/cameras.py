"""Decoding one camera of one source into a store of small JPEGs, with a row for each of the source's."""

import io
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats import video
from raytrain_app.data.formats.lerobot import LeRobotReader, SourceFile
from raytrain_app.data.formats.lerobot_meta import Clip
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.store import RAGGED, Store
from raytrain_app.errors import JobError
from raytrain_app.utils import image_ops
from raytrain_app.utils.storage import Location

JPEG = "jpeg" + RAGGED
_PART_FRAMES = 600
Shot = tuple[bytes, bool]  # a JPEG, or nothing where the frame is missing, and whether it is black
_NO_SHOT = (b"", False)


class Camera:
    def __init__(self, reader: LeRobotReader, key: str, size: int) -> None:
        self.key, self._reader, self._size = key, reader, size
        metadata = reader.metadata
        episodes = [episode for file in reader.parts for episode in file.episodes]
        is_video = metadata.cameras[key]["dtype"] == "video"
        self._clips = {episode.number: metadata.clip(episode, key) for episode in episodes} if is_video else {}
        self.files = list(dict.fromkeys(clip.file for clip in self._clips.values())) or reader.files

    def check(self) -> None:
        if self._clips:
            video.require_av()
            if not any(file.is_file() for file in self.files):
                raise JobError(
                    f"The camera {self.key} is declared, but has no files such as {self.files[0]}. "
                    "Download them, or take it out of `cameras`."
                )

    def decode(self, rows: Store, folder: Location, run: Executor, tell: Callable[[float], None]) -> Iterator[Arrays]:
        """Each task leaves its part in `folder`, so work that was done before an interruption is not done again."""
        work = list(self._work(rows))
        parts = [folder / f"{number}.npz" for number in range(len(work))]
        done = {file.name for file in folder.children()}
        left = [partial(_keep, shots, part) for shots, part in zip(work, parts, strict=True) if part.name not in done]
        count = len(parts) - len(left)
        tell(count / len(parts))
        for finished in run(left, folder.is_local or self.files[0].is_local) if left else ():
            count += len(finished["parts"])
            tell(count / len(parts))
        present = False
        for piece in map(_read_part, parts):
            present = present or bool(piece and piece["present"].any())
            yield piece
        if not present:
            folder.delete()
            raise JobError(f"The camera {self.key} has no frame at all. Download them, or take it out of `cameras`.")

    def _work(self, rows: Store) -> Iterator[Callable[[], list[Shot]]]:
        if not self._clips:
            root = self._reader.metadata.root
            yield from (partial(_from_table, root, file, self.key, self._size) for file in self._reader.parts)
            return
        starts = rows.episode_starts
        numbers = rows.arrays["#episode"][starts[:-1]]
        spans = [(self._clips[n], first, last) for n, first, last in zip(numbers, starts, starts[1:], strict=False)]
        for _, group in itertools.groupby(spans, lambda span: span[1] // _PART_FRAMES):
            yield partial(_from_videos, list(group), rows, self._size)


def _shot(image: Image.Image | None, size: int) -> Shot:
    if image is None:
        return _NO_SHOT
    small = image_ops.shrink(image, size)
    return image_ops.pack(small), image_ops.is_black(small)


def _from_videos(spans: list[tuple[Clip, int, int]], rows: Store, size: int) -> list[Shot]:
    shots = []
    for clip, first, last in spans:
        numbers = rows.arrays["#frame"][first:last]
        frames = (
            itertools.islice(video.frames(clip), max(numbers.max() + 1, len(numbers))) if clip.file.is_file() else ()
        )
        found = [_shot(frame, size) for frame in frames]
        # Rows may have been cut and the video left whole, or both cut and the rows not numbered afresh.
        places = range(len(numbers)) if len(found) == len(numbers) else numbers
        shots += [found[place] if place < len(found) else _NO_SHOT for place in places]
    return shots


def _from_table(root: Location, file: SourceFile, camera: str, size: int) -> list[Shot]:
    shots = [_shot(image, size) for image in video.embedded(root, file.location, camera)]
    return [shots[row] for row in file.rows()]


def _keep(shots: Callable[[], list[Shot]], part: Location) -> Arrays:
    made, data = shots(), io.BytesIO()
    flat = np.frombuffer(b"".join(jpeg for jpeg, _ in made), np.uint8)
    np.savez(data, flat=flat, lengths=[len(jpeg) for jpeg, _ in made], black=[black for _, black in made])
    part.write_bytes(data.getvalue())
    return {"parts": np.ones(1)}


def _read_part(part: Location) -> Arrays:
    with np.load(io.BytesIO(part.read_bytes()), allow_pickle=False) as saved:
        flat, lengths, black = saved["flat"], saved["lengths"], saved["black"]
    if not len(lengths):
        return {}
    jpegs = np.array([each.tobytes() for each in np.split(flat, np.cumsum(lengths)[:-1])], object)
    return {JPEG: jpegs, "present": lengths > 0, "black": black}


def load_frames(store: Store, rows: np.ndarray, into: np.ndarray) -> np.ndarray:
    """Fills `into` `[rows, 3, size, size]`, and says which rows have a frame."""
    lengths, ends = (store.arrays[f"#{name} {JPEG}"][rows] for name in ("length", "end"))
    for place in np.flatnonzero(lengths):
        data = store.arrays[JPEG][ends[place] - lengths[place] : ends[place]]
        into[place] = image_ops.unpack(data.tobytes()).transpose(2, 0, 1)
    return lengths > 0


def faults(store: Store) -> list[str]:
    counts = {"are missing, and are masked": store.rows - store.total("present"), "are black": store.total("black")}
    return [f"{count:,} of {store.rows:,} frames {text}" for text, count in counts.items() if count]
