"""Turns a camera's pictures into upright 8-bit RGB, and says what that loses. It reads those in Parquet files too."""

import io
import itertools
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raytrain_app.data.formats.lerobot_paths import path_in_dataset
from raytrain_app.data.formats.parquet import open_parquet, refuse_lfs_pointer
from raytrain_app.errors import JobError
from raytrain_app.utils import image_ops
from raytrain_app.utils.storage import Location

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
_IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "TIFF"]
_IMAGES_PER_READ = 32
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_LEVEL = 255
# Pillow raises all of these for one damaged file or another.
_DECODING_ERRORS = (OSError, TypeError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_ALPHA = "Its pictures have an alpha channel that is not opaque. Only their colours are used."
_DEEP_COLOUR = "Its pictures have 16 bits for each colour, of which only the upper 8 are used."
# A camera with this loss is refused, unless the weights have already been trained on what is left of it.
DEPTH_LOST = "It holds depth or other measurements, which are destroyed when its frames are stored as 8-bit RGB."

# Takes the message about a picture that cannot be read. Preparation raises it, and `inspect` lists it and goes on.
ErrorFn = Callable[[str], None]


class Picture(NamedTuple):
    """A frame as upright 8-bit RGB."""

    image: Image.Image
    # A sentence about each thing that the conversion lost.
    losses: tuple[str, ...] = ()
    # Its file said to turn or to mirror it.
    is_turned: bool = False
    # Its path was only a file's name, and it was found in LeRobot's folder for the episode.
    was_searched_for: bool = False


def as_picture(image: Image.Image) -> Picture:
    """Converts an image that has not been loaded yet, as Pillow does. That clips and rounds values beyond 8 bits."""
    has_16_bit_samples = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    # Pillow turns a TIFF file by itself while it loads it, and then removes the tag.
    image.load()
    turn = image_ops.exif_turn(image)
    if turn is not None:
        image = image.transpose(turn)
    losses: tuple[str, ...] = ()
    if image.mode == "F" or image.mode.startswith("I"):
        losses = () if _fits_8_bits(np.asarray(image)) else (DEPTH_LOST,)
    elif has_16_bit_samples:
        losses = (_DEEP_COLOUR,)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < _MAX_LEVEL:
            losses += (_ALPHA,)
    return Picture(image.convert("RGB"), losses, is_turned=turn is not None)


def _fits_8_bits(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= _MAX_LEVEL) & (values == values.round())).all())


@dataclass(frozen=True)
class EmbeddedCamera:
    """A camera whose column holds encoded images, their paths, dicts with either, or arrays of pixels."""

    root: Location
    key: str
    # The shape that info.json declares. Only pixels that are stored flat need it.
    shape: tuple[int, ...]

    def read(
        self, file: Location, episode_by_row: Mapping[int, int], on_error: ErrorFn
    ) -> Iterator[tuple[int, Picture | None]]:
        """Yields each of the given rows of a file with its picture, or with None if it has none that can be read."""
        with open_parquet(file) as parquet:
            if self.key not in parquet.schema_arrow.names:
                yield from zip(episode_by_row, itertools.repeat(None))
                return
            batches = parquet.iter_batches(batch_size=_IMAGES_PER_READ, columns=[self.key])
            cells = itertools.chain.from_iterable(batch[self.key] for batch in batches)
            for row, cell in enumerate(itertools.islice(cells, max(episode_by_row, default=-1) + 1)):
                if row not in episode_by_row:
                    continue
                picture = None
                try:
                    picture = self._picture(cell.as_py(), episode=episode_by_row[row])
                except JobError as error:
                    on_error(str(error))
                except _DECODING_ERRORS:
                    on_error(f"{file}, row {row}: {self.key} is not an image. Repair it, or set it to null.")
                yield row, picture

    def _picture(self, cell: Any, episode: int) -> Picture | None:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if not cell:
            return None
        if isinstance(cell, str):
            return self._picture_at(cell, episode)
        if isinstance(cell, list):
            return self._picture_of_pixels(np.array(cell))
        try:
            image = Image.open(io.BytesIO(cell), formats=_IMAGE_FORMATS)
        except Image.UnidentifiedImageError:
            return self._picture_of_pixels(np.frombuffer(cell, np.uint8))
        return as_picture(image)

    def _picture_at(self, path: str, episode: int) -> Picture | None:
        """LeRobot writes images to images/, and records their absolute paths or only their names."""
        if posixpath.isabs(path) and "/images/" in path:
            path = path[path.rindex("/images/") + 1 :]
        paths = [path]
        if "/" not in path:
            paths += [f"images/{self.key}/episode{separator}{episode:06d}/{path}" for separator in "_-"]
        for candidate in paths:
            file = path_in_dataset(self.root, candidate)
            if file.is_file():
                data = file.read_bytes()
                refuse_lfs_pointer(file, data)
                picture = as_picture(Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)) if data else None
                return picture and picture._replace(was_searched_for=candidate != path)
        return None

    def _picture_of_pixels(self, pixels: np.ndarray) -> Picture:
        """The channels may come first or last, and colours may run from 0 to 255 or from 0 to 1."""
        if pixels.ndim == 1 and pixels.size == math.prod(self.shape):
            pixels = pixels.reshape(self.shape)
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        if pixels.ndim == 3 and pixels.shape[-1] not in _CHANNEL_COUNTS:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.ndim != 3 or pixels.shape[-1] not in _CHANNEL_COUNTS or not pixels.size:
            raise ValueError("The array is not shaped like a picture.")
        is_grey = pixels.shape[-1] == 1
        if pixels.dtype.kind == "f" and not is_grey and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = (pixels * _MAX_LEVEL).round()
        levels = np.nan_to_num(pixels).clip(0, _MAX_LEVEL).astype(np.uint8)
        picture = as_picture(Image.fromarray(levels[..., 0] if is_grey else levels))
        return picture if _fits_8_bits(pixels) else picture._replace(losses=(DEPTH_LOST,))
