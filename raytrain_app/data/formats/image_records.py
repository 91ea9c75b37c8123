"""One image as a store holds it: a short header in JSON, and then the bytes of its file.

An image that has no file, such as one that a Python dataset has made, is held as Pillow's raw pixels. They are not
compressed, because the store's checksum would then depend on the version of the compressor.
"""

import io
import json
from typing import Any

from PIL import Image

from raytrain_app.data.formats import image_decoding as decoding
from raytrain_app.utils.image_ops import upright
from raytrain_app.utils.image_values import UnreadableImage, pillow_errors

_LENGTH_BYTES = 2


def file_record(data: bytes, mode: str | None = None, name: str | None = None) -> bytes:
    """The image is converted to `mode` when it is read. `name` is that of its file, for messages."""
    return _pack(data, mode=mode, name=name)


def pixel_record(image: Image.Image) -> bytes:
    return _pack(image.tobytes(), mode=image.mode, size=image.size, palette=image.getpalette())


def missing_record(problem: str, name: str | None = None) -> bytes:
    """Stands for an image that has no bytes. `problem` is a message of `UnreadableImage`."""
    return _pack(b"", problem=problem, name=name)


def file_name(record: bytes) -> str | None:
    header, _ = _unpack(record)
    return header.get("name")


def open_record(record: bytes, min_side: int | None = None) -> Image.Image:
    """Returns the decoded, upright image, or raises `UnreadableImage`.

    With `min_side`, a large JPEG is decoded at a half, a quarter or an eighth of its size, if its sides stay that long.
    """
    header, data = _unpack(record)
    if "problem" in header:
        raise UnreadableImage(header["problem"])
    # Hiding warnings changes a global, which is not safe while the trainer's own thread runs.
    with pillow_errors(hides_warnings=False):
        if "size" in header:
            image = Image.frombytes(header["mode"], header["size"], data)
            if "palette" in header:
                image.putpalette(header["palette"])
            return image
        with decoding.refusing_truncation():
            file = Image.open(io.BytesIO(data))
            decoding.check_header(file)
            if min_side is not None:
                file.draft(None, (min_side, min_side))
            image = upright(file)
        return image.convert(header["mode"]) if "mode" in header else image


def _pack(data: bytes, **fields: Any) -> bytes:
    header = {key: value for key, value in fields.items() if value is not None}
    text = json.dumps(header, separators=(",", ":")).encode() if header else b""
    return b"".join([len(text).to_bytes(_LENGTH_BYTES), text, data])


def _unpack(record: bytes) -> tuple[dict[str, Any], bytes]:
    end = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES])
    return json.loads(record[_LENGTH_BYTES:end]) if end > _LENGTH_BYTES else {}, record[end:]
