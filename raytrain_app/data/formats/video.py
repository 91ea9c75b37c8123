"""Decodes a camera's frames, from a video or from images that are embedded in a Parquet file."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from PIL import Image

from raytrain_app.data.formats.lerobot_meta import Clip, path_in_dataset
from raytrain_app.data.formats.parquet import LFS_HEADER_BYTES, open_parquet, refuse_lfs_pointer
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# Only these containers are opened. Others, such as playlists, could make FFmpeg open further files and addresses.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "none"}
_IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "TIFF"]
_MIN_AV_VERSION = 18
_DEFAULT_FPS = 30
# When a seek lands too late, the next goes back this many seconds, and each further one this many times as far.
_FIRST_SEEK_MARGIN_S = 1.0
_SEEK_MARGIN_GROWTH = 4
_EMBEDDED_IMAGES_PER_READ = 32


def require_av() -> Any:
    """Returns the PyAV module, which is optional, or raises an error that says how to install it."""
    with suppress(ImportError):
        import av

        major_version, _, _ = av.__version__.partition(".")
        if int(major_version) >= _MIN_AV_VERSION:
            return av
    raise JobError(f"Reading video needs PyAV {_MIN_AV_VERSION} or newer. Run `pip install --upgrade av`.")


@contextmanager
def open_video(file: Location) -> Iterator[Any]:
    """Yields the file's video stream. The codec is the file's own, which is not always what the dataset declares."""
    av = require_av()
    with file.open() as data:
        refuse_lfs_pointer(file, data.read(LFS_HEADER_BYTES))
        data.seek(0)
        try:
            with av.open(data, "r", container_options=_CONTAINER_OPTIONS) as container:
                yield container.streams.video[0]
        except (av.FFmpegError, IndexError) as error:
            reason = getattr(error, "strerror", "it has no video")
            raise JobError(
                f"{file} cannot be decoded ({reason}). Download it again, or delete it to train without its frames."
            ) from None


def decode_clip(clip: Clip) -> Iterator[Image.Image]:
    """Yields every frame of a clip. Timestamps serve only to find its start and its end, and callers count the rest."""
    # PyAV's shared converter keeps threads, which deadlock the child of any later fork. This one uses none.
    converter = require_av().video.reformatter.VideoReformatter()
    with open_video(clip.file) as stream:
        # Several clips are decoded side by side, so each gets one thread.
        stream.codec_context.thread_count = 1
        fps = float(stream.guessed_rate or stream.average_rate or _DEFAULT_FPS)
        # Both ends move back by half a frame, so that rounding in the timestamps cannot gain or lose a frame.
        half_period = 0.5 / fps
        start = clip.start - half_period
        end = clip.end - half_period
        for time, frame in _seek_and_decode(stream, start, period=2 * half_period):
            if time >= end:
                return
            if time >= start:
                rgb_frame = converter.reformat(frame, format="rgb24", threads=1)
                yield Image.fromarray(rgb_frame.to_ndarray())


def _seek_and_decode(stream: Any, start: float, period: float) -> Iterator[tuple[float, Any]]:
    """Returns times and frames, beginning no later than the first frame that is shown after `start`.

    Frames are not stored in the order in which they are shown, so a seek can land too late. It is then tried again
    from further back.
    """
    first_pts = stream.start_time or 0
    margin = 0.0
    while True:
        if start > 0:
            seek_time = max(0, start - margin)
            stream.container.seek(first_pts + int(seek_time / stream.time_base), stream=stream)
        timed_frames = _decode_with_times(stream, first_pts)
        can_go_further_back = margin < start
        if not can_go_further_back:
            return timed_frames
        first = next(timed_frames, None)
        if first is not None:
            first_time, _ = first
            if first_time < start + period:
                return itertools.chain([first], timed_frames)
        margin = max(_FIRST_SEEK_MARGIN_S, _SEEK_MARGIN_GROWTH * margin)


def _decode_with_times(stream: Any, first_pts: int) -> Iterator[tuple[float, Any]]:
    """Yields the frames from the stream's current position on, each with its time in seconds."""
    for frame in stream.container.decode(stream):
        pts = frame.pts or 0
        yield float((pts - first_pts) * stream.time_base), frame


def embedded_images(root: Location, file: Location, camera: str) -> Iterator[Image.Image | None]:
    """Yields an image for each row of a Parquet file, or None where the row has none."""
    with open_parquet(file) as parquet:
        if camera not in parquet.schema_arrow.names:
            yield from itertools.repeat(None, parquet.metadata.num_rows)
            return
        batches = parquet.iter_batches(batch_size=_EMBEDDED_IMAGES_PER_READ, columns=[camera])
        cells = itertools.chain.from_iterable(batch[camera].to_pylist() for batch in batches)
        for row, cell in enumerate(cells):
            data = _image_bytes(root, cell)
            try:
                yield Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS).convert("RGB") if data else None
            except (OSError, TypeError, ValueError, Image.DecompressionBombError):
                raise JobError(f"{file}, row {row}: {camera} is not an image. Repair it, or set it to null.") from None


def _image_bytes(root: Location, cell: Any) -> Any:
    """Returns a cell's encoded image. A cell holds the bytes, a path within the dataset, or a dict with either."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not isinstance(cell, str):
        return cell
    image_file = path_in_dataset(root, cell)
    return image_file.read_bytes() if image_file.is_file() else None
