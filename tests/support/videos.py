"""Videos and images that show their own episode and frame number, written without the product's code."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from tests.support import datasets

ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "mpeg4": "mpeg4"}
# These are FFmpeg's numbers for a colour matrix and a colour range.
BT709 = 1
FULL_RANGE = 2
_BITS = 12


def numbered(number):
    """Its bits as black and white stripes, over a green band that keeps it from being black."""
    image = np.zeros((64, 8 * _BITS, 3), np.uint8)
    image[:48] = np.repeat([255 * (number >> bit & 1) for bit in range(_BITS)], 8)[:, None]
    image[48:] = (0, 200, 0)
    return image


def number_in(image):
    """Of `[3, size, size]`."""
    size = image.shape[-1]
    red, green, _ = image[:, -2, size // 2]
    assert red < 40 < 160 < green
    return sum(int(image[0, size // 3, (2 * bit + 1) * size // (2 * _BITS)] > 127) << bit for bit in range(_BITS))


def write_video(path, images, codec="h264", fps=10, ticks=None, pixel_format="yuv420p", set_up=lambda stream: None):
    """Encodes on a thread of its own. `ticks` are the frames' times in periods, and `set_up` may change the stream.

    Run as root, SVT-AV1 gives the thread that calls it real-time priority. Every process that this thread started
    later would inherit that, and two such ranks can starve the whole machine.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_encode, path, images, codec, fps, ticks, pixel_format, set_up).result()


def _encode(path, images, codec, fps, ticks, pixel_format, set_up):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            ENCODERS.get(codec, codec), fps, options={"g": "4", "bf": "2"} if codec != "av1" else {"g": "4"}
        )
        stream.height, stream.width = images[0].shape[:2]
        stream.pix_fmt = pixel_format
        set_up(stream)
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            if stream.codec_context.colorspace == BT709:
                frame = _as_bt709(image, pixel_format, is_full_range=stream.codec_context.color_range == FULL_RANGE)
            frame.pts = tick
            frame.time_base = 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _as_bt709(image, pixel_format, is_full_range):
    """Converts by the standard's own formulas, so that the test of a decoder does not rest on PyAV's converter."""
    red, green, blue = np.moveaxis(image / 255, -1, 0)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    chroma = [((blue - luma) / 1.8556)[::2, ::2], ((red - luma) / 1.5748)[::2, ::2]]
    planes = [255 * luma if is_full_range else 16 + 219 * luma]
    planes += [128 + (255 if is_full_range else 224) * values for values in chroma]
    dtype, scale = ("<u2", 4) if pixel_format.endswith("10le") else ("u1", 1)
    frame = av.VideoFrame(image.shape[1], image.shape[0], pixel_format)
    for plane, values in zip(frame.planes, planes, strict=True):
        padded = np.zeros((plane.height, plane.line_size // np.dtype(dtype).itemsize), dtype)
        padded[:, : plane.width] = (scale * values).round()
        plane.update(padded.tobytes())
    return frame


def set_rotation(path, quarter_turns):
    """Writes the display matrix into an MP4 file's track header. PyAV 15 has no call for that."""
    cosine, sine = [(1, 0), (0, 1), (-1, 0), (0, -1)][quarter_turns]
    one = 1 << 16
    matrix = np.array([cosine * one, -sine * one, 0, sine * one, cosine * one, 0, 0, 0, 1 << 30], ">i4").tobytes()
    data = path.read_bytes()
    start = data.rindex(b"tkhd") + 44
    path.write_bytes(data[:start] + matrix + data[start + len(matrix) :])


def png(image):
    data = io.BytesIO()
    Image.fromarray(image).save(data, "PNG")
    return data.getvalue()


def declare(root, key, dtype="video", **changes):
    path = root / "meta/info.json"
    info = json.loads(path.read_text())
    info.setdefault("features", {})[key] = {"dtype": dtype, "info": {"video.codec": "av1"}}
    path.write_text(json.dumps(info | changes))


def video_file(root, episode, key="observation.images.top"):
    return root / f"videos/chunk-{episode // 2:03d}/{key}/episode_{episode:06d}.mp4"


def filmed(root, lengths=(5, 7, 4), version="v2.1", codec="h264", key="observation.images.top", fps=10, **options):
    """Frame f of episode e shows 100 e + f, as its state does. In v3.0, all episodes share one video."""
    if not root.exists():
        datasets.lerobot(root, lengths, version, **options)
    clips = [[numbered(100 * episode + frame) for frame in range(length)] for episode, length in enumerate(lengths)]
    if version != "v3.0":
        declare(root, key, video_path="videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4")
        for episode, images in enumerate(clips):
            write_video(video_file(root, episode, key), images, codec, fps)
        return root
    declare(root, key, video_path="videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4")
    write_video(root / f"videos/{key}/chunk-000/file-000.mp4", [image for clip in clips for image in clip], codec, fps)
    path, ends = root / "meta/episodes/chunk-000/file-000.parquet", np.cumsum(lengths)
    places = {"chunk_index": 0 * ends, "file_index": 0 * ends, "to_timestamp": ends / float(fps)}
    places["from_timestamp"] = (ends - lengths) / float(fps)
    datasets.write_parquet(path, pq.read_table(path).to_pydict() | {f"videos/{key}/{k}": v for k, v in places.items()})
    return root
