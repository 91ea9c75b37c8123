"""A camera's frames, from a video or from images embedded in Parquet."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from PIL import Image

from raytrain_app.data.formats.lerobot_meta import Clip, inside
from raytrain_app.data.formats.parquet import open_parquet, refuse_lfs_pointer
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# Other containers, such as playlists, can name further files and addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "none"}
_IMAGES = ["PNG", "JPEG", "WEBP", "BMP", "TIFF"]


def require_av() -> Any:
    with suppress(ImportError):
        import av

        if int(av.__version__.partition(".")[0]) >= 18:
            return av
    raise JobError("Reading video needs PyAV 18 or newer. Run `pip install --upgrade av`.")


@contextmanager
def opened(file: Location) -> Iterator[Any]:
    """Its video stream. The codec is whatever the file says, which is not always what the dataset declares."""
    av = require_av()
    with file.open() as data:
        refuse_lfs_pointer(file, data.read(64))
        data.seek(0)
        try:
            with av.open(data, "r", container_options=_CONTAINERS) as container:
                yield container.streams.video[0]
        except (av.FFmpegError, IndexError) as error:
            raise JobError(
                f"{file} cannot be decoded ({getattr(error, 'strerror', 'it has no video')}). "
                "Download it again, or delete it to train without its frames."
            ) from None


def frames(clip: Clip) -> Iterator[Image.Image]:
    """Times only find where a clip starts and ends. Within it, frames are counted."""
    # PyAV's shared converter keeps threads, which deadlock the child of any later fork.
    converter = require_av().video.reformatter.VideoReformatter()
    with opened(clip.file) as stream:
        stream.codec_context.thread_count = 1  # clips are decoded side by side
        half = 0.5 / float(stream.guessed_rate or stream.average_rate or 30)
        for time, frame in _from_before(stream, clip.start - half, 2 * half):
            if time >= clip.end - half:
                return
            if time >= clip.start - half:
                yield Image.fromarray(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())


def _from_before(stream: Any, start: float, period: float) -> Iterator[tuple[float, Any]]:
    """Frames and their times. A seek can land past `start`, since frames are not stored in the order that they show."""
    origin, margin = stream.start_time or 0, 0.0
    while True:
        if start > 0:
            stream.container.seek(origin + int(max(0, start - margin) / stream.time_base), stream=stream)
        decoded = stream.container.decode(stream)
        timed = ((float(((frame.pts or 0) - origin) * stream.time_base), frame) for frame in decoded)
        first = list(itertools.islice(timed, 1))
        if margin >= start or (first and first[0][0] < start + period):
            return itertools.chain(first, timed)
        margin = max(1.0, 4 * margin)


def embedded(root: Location, file: Location, camera: str) -> Iterator[Image.Image | None]:
    """One for each row of the file. A cell holds an image's bytes, or its path within the dataset."""
    with open_parquet(file) as parquet:
        if camera not in parquet.schema_arrow.names:
            yield from [None] * parquet.metadata.num_rows
            return
        batches: Iterator[pa.RecordBatch] = parquet.iter_batches(32, columns=[camera])
        for row, cell in enumerate(cell for batch in batches for cell in batch[camera].to_pylist()):
            data = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            if isinstance(data, str):
                data = path.read_bytes() if (path := inside(root, data)).is_file() else None
            try:
                yield Image.open(io.BytesIO(data), formats=_IMAGES).convert("RGB") if data else None
            except (OSError, TypeError, ValueError, Image.DecompressionBombError):
                raise JobError(f"{file}, row {row}: {camera} is not an image. Repair it, or set it to null.") from None
