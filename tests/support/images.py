"""Small images for the tests, and the values that they should be read as."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def photo(seed=0, size=(8, 6)):
    """Returns RGB noise. `size` is the width and the height."""
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def unit_range(image):
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / np.float32(127.5) - 1


def encode(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def write_files(folder, content_by_name):
    """Writes images, in the format of their suffix, or bytes. Returns the folder."""
    for name, content in content_by_name.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            file.write_bytes(content)
        else:
            content.save(file)
    return folder


def png(width, height, bits=8, pixel_data=b""):
    """Returns an RGB PNG with any header, which Pillow itself could not write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixel_data)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def with_damaged_chunk_length(data):
    start = data.index(b"IDAT") - 4
    return data[:start] + struct.pack(">I", 20) + data[start + 4 :]
