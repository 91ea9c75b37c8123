"""Opens a camera's videos, and decodes their frames. Times are in seconds from a video's first frame."""

import heapq
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raytrain_app.data.formats.camera_pictures import DEPTH_LOST, Picture, as_picture
from raytrain_app.data.formats.parquet import LFS_HEADER_BYTES, refuse_lfs_pointer
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# Only these containers are opened. Others, such as playlists, could make FFmpeg open further files and addresses.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "none"}
# LeRobot needs PyAV 15.
_MIN_AV_VERSION = 15
# From this version, PyAV's converter follows a frame's colour tags by itself, and uses threads unless told not to.
_AV_WITH_NEW_CONVERTER = 17
# These are FFmpeg's numbers for the limited and the full colour range.
_LIMITED_RANGE = 1
_FULL_RANGE = 2
_DEFAULT_FPS = 30
# When a seek lands too late, the next goes back this many seconds, and each further one this many times as far.
_FIRST_SEEK_MARGIN_S = 1.0
_SEEK_MARGIN_GROWTH = 4
# These are FFmpeg's numbers for the transfer functions PQ and HLG.
_HDR_TRANSFERS = (16, 18)
_HDR = "The video has a high dynamic range and is not tone-mapped, so it looks flat. Encode it as ordinary 8-bit video."
# A grey video with more bits than this holds measurements, such as millimetres, which seldom fill its range.
_MAX_GREY_BITS = 12
_DEEP_GREY = "The video is grey with {} bits, which are scaled to 8. Scale the frames for `predict` in the same way."
# What a display matrix does to a frame, by the signs of the matrix's upper left four entries.
_TURN_BY_SIGNS = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class VideoHeader(NamedTuple):
    """What a video says of itself."""

    codec: str
    # The nominal time from one frame to the next.
    period: float
    frame_count: int
    duration: float
    # The first frame comes this long after the start that the stream declares, as in an AVI file with B-frames.
    delay: float
    # The stream declares that it starts at this time.
    start: float


def require_av() -> Any:
    """Returns the PyAV module, which is optional, or raises an error that says how to install it."""
    with suppress(ImportError):
        import av

        if _major_version(av) >= _MIN_AV_VERSION:
            return av
    raise JobError(f"Reading video needs PyAV {_MIN_AV_VERSION} or newer. Run `pip install --upgrade av`.")


def _major_version(av: Any) -> int:
    return int(av.__version__.partition(".")[0])


@contextmanager
def open_video(file: Location) -> Iterator[Any]:
    """Yields the file's video stream. The codec is the file's own, which is not always what the dataset declares."""
    av = require_av()
    with file.open() as data:
        refuse_lfs_pointer(file, data.read(LFS_HEADER_BYTES))
        data.seek(0)
        try:
            with av.open(data, "r", container_options=_CONTAINER_OPTIONS, metadata_errors="ignore") as container:
                stream = container.streams.video[0]
                if stream.codec_context is None:
                    raise JobError(f"{file} has a codec that PyAV cannot decode. Encode it again as H.264 or AV1.")
                # Several videos are decoded side by side, so each gets one thread.
                stream.codec_context.thread_count = 1
                yield stream
        except (av.FFmpegError, IndexError) as error:
            reason = getattr(error, "strerror", "it has no video")
            raise JobError(
                f"{file} cannot be decoded ({reason}). Download it again, or delete it to train without its frames."
            ) from None


def read_header(file: Location) -> VideoHeader:
    with open_video(file) as stream:
        codec = stream.codec_context.codec.canonical_name
        period = nominal_period(stream)
        first_frame = next(stream.container.decode(stream), None)
        delay = float((_pts(first_frame) - (stream.start_time or 0)) * stream.time_base)
        start = declared_start(stream)
        if stream.frames and stream.duration:
            duration = float(stream.duration * stream.time_base)
            return VideoHeader(codec, period, frame_count=stream.frames, duration=duration, delay=delay, start=start)
    # Matroska files and fragmented MP4 files do not count their frames.
    times = frame_times(file)
    duration = float(times.max(initial=0)) + period
    return VideoHeader(codec, period, frame_count=len(times), duration=duration, delay=delay, start=start)


def canonical_codec(name: str) -> str:
    """Returns the codec that an encoder such as `libx264` writes, or any other name as it is."""
    with suppress(ValueError):
        return require_av().Codec(name, "w").canonical_name
    return name


def nominal_period(stream: Any) -> float:
    return 1 / float(stream.guessed_rate or stream.average_rate or _DEFAULT_FPS)


def declared_start(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def frame_times(file: Location) -> np.ndarray:
    """Returns the time of every frame that is shown, in order. It reads the whole file, but decodes nothing."""
    with open_video(file) as stream:
        # An edit list marks the frames that it hides as discarded.
        packets = (packet for packet in stream.container.demux(stream) if packet.size and not packet.is_discard)
        ticks = np.sort([_packet_time(packet) for packet in packets])
        return (ticks - ticks[:1]) * float(stream.time_base)


def decode_frames(stream: Any, start: float, end: float, is_depth_map: bool) -> Iterator[tuple[float, Picture]]:
    """Yields the time and the picture of every frame from `start` up to `end`, turned as a player shows it."""
    # PyAV's shared converter keeps threads, which deadlock the child of any later fork. This one uses none.
    converter = require_av().video.reformatter.VideoReformatter()
    style = None
    for time, frame in _seek_and_decode(stream, start, period=nominal_period(stream)):
        if time >= end:
            return
        if time < start:
            continue
        style = style or _frame_style(frame, stream.codec_context.color_trc, is_depth_map)
        options = _conversion_options(frame)
        pixels = converter.reformat(frame, format="rgb24", **options).to_ndarray()
        image = Image.fromarray(pixels)
        losses = style.losses
        if style.has_alpha:
            with_alpha = converter.reformat(frame, format="rgba", **options).to_ndarray()
            losses += as_picture(Image.fromarray(with_alpha)).losses
        if style.turn is not None:
            image = image.transpose(style.turn)
        yield time, Picture(image, losses, is_turned=style.turn is not None)


def _conversion_options(frame: Any) -> dict[str, int]:
    """Returns the options with which the converter uses no threads, and follows the frame's colour range and matrix."""
    if _major_version(require_av()) >= _AV_WITH_NEW_CONVERTER:
        return {"threads": 1}
    if frame.format.is_rgb or len(frame.format.components) < 3:
        return {}
    # The earlier converter applies the range and the matrix only if the target's range differs from the source's.
    # FFmpeg then ignores the target's range, because RGB always has the full one.
    if frame.color_range == _FULL_RANGE:
        return {"src_color_range": _FULL_RANGE, "dst_color_range": _LIMITED_RANGE}
    return {"src_color_range": _LIMITED_RANGE, "dst_color_range": _FULL_RANGE}


class _FrameStyle(NamedTuple):
    """What all the frames of a clip have in common."""

    turn: Image.Transpose | None
    has_alpha: bool
    losses: tuple[str, ...]


def _frame_style(frame: Any, transfer: int, is_depth_map: bool) -> _FrameStyle:
    colours = [component for component in frame.format.components if not component.is_alpha]
    bits = max(component.bits for component in colours)
    losses: tuple[str, ...] = (_HDR,) if transfer in _HDR_TRANSFERS else ()
    # Colour loses little in 8 bits.
    if bits > 8 and (is_depth_map or len(colours) == 1):
        losses += (DEPTH_LOST if is_depth_map or bits > _MAX_GREY_BITS else _DEEP_GREY.format(bits),)
    turn = None
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
        turn = _TURN_BY_SIGNS.get(tuple(np.sign(entries).tolist()))
    has_alpha = len(colours) < len(frame.format.components)
    return _FrameStyle(turn, has_alpha, losses=losses)


def _seek_and_decode(stream: Any, start: float, period: float) -> Iterator[tuple[float, Any]]:
    """Returns times and frames, beginning no later than the first frame that is shown after `start`.

    Frames are not stored in the order in which they are shown, so a seek can land too late. It is then tried again
    from further back.
    """
    is_restamped = stream.container.format.name == "avi" and stream.codec_context.has_b_frames
    frames = _decode_and_restamp(stream) if is_restamped else stream.container.decode(stream)
    first_frame = next(frames, None)
    if first_frame is None:
        return iter(())
    first_pts = _pts(first_frame)
    if start <= 0 or is_restamped:
        return _with_times(stream, itertools.chain([first_frame], frames), first_pts)
    margin = 0.0
    while True:
        seek_time = max(0, start - margin)
        stream.container.seek((stream.start_time or 0) + int(seek_time / stream.time_base), stream=stream)
        timed_frames = _with_times(stream, stream.container.decode(stream), first_pts)
        can_go_further_back = margin < start
        if not can_go_further_back:
            return timed_frames
        first = next(timed_frames, None)
        if first is not None:
            first_time, _ = first
            if first_time < start + period:
                return itertools.chain([first], timed_frames)
        margin = max(_FIRST_SEEK_MARGIN_S, _SEEK_MARGIN_GROWTH * margin)


def _decode_and_restamp(stream: Any) -> Iterator[Any]:
    """An AVI file has times only in the order of decoding. Each frame that is shown gets the earliest unused one."""
    unused_times: list[int] = []
    for packet in stream.container.demux(stream):
        if packet.size:
            heapq.heappush(unused_times, _packet_time(packet))
        for frame in packet.decode():
            if unused_times:
                frame.pts = heapq.heappop(unused_times)
            yield frame


def _packet_time(packet: Any) -> int:
    return (packet.dts if packet.pts is None else packet.pts) or 0


def _with_times(stream: Any, frames: Iterator[Any], first_pts: int) -> Iterator[tuple[float, Any]]:
    """Yields each frame with its time in seconds."""
    for frame in frames:
        yield float((_pts(frame) - first_pts) * stream.time_base), frame


def _pts(frame: Any) -> int:
    return 0 if frame is None else frame.pts or 0
