"""Folders of images: a subfolder for each column, with the same file names in each."""

import io
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from raytrain_app.data.formats.parquet import refuse_lfs_pointer
from raytrain_app.data.formats.reader import PIECE_BYTES
from raytrain_app.data.formats.records import RowReader, Rows, Wanted, from_records
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
Pair = dict[str, Location]


def images_among(files: list[Location]) -> list[Location]:
    return [file for file in files if file.name.lower().endswith(_ENDINGS)]


def image_slabs(root: Location, files: list[Location], required: Sequence[str], wanted: Wanted) -> Iterator[RowReader]:
    pairs = _pairs(root, files, required, wanted)
    count = max(1, PIECE_BYTES // sum(_decode(file).nbytes for file in pairs[0].values()))
    for first in range(0, len(pairs), count):
        yield partial(_read, root, pairs[first : first + count], first)


def _pairs(root: Location, files: list[Location], required: Sequence[str], wanted: Wanted) -> list[Pair]:
    by_name: dict[str, Pair] = {}
    folders = set()
    for file in files:
        folder, _, rest = file.path.removeprefix(root.path + "/").partition("/")
        folders.add(folder if rest else "")
        if rest and wanted(folder):
            if other := by_name.setdefault(rest.rpartition(".")[0], {}).get(folder):
                raise JobError(f"{file} and {other.name} have the same name. Rename or remove one.")
            by_name[rest.rpartition(".")[0]][folder] = file
    if not by_name and len(required) == 1 and len(folders) == 1:
        return [{required[0]: file} for file in files]
    columns = {*required, *(column for pair in by_name.values() for column in pair)}
    if not by_name:
        found = format_list(sorted(filter(None, folders)))
        raise JobError(f"{root} needs its images in subfolders named {format_list(required)}. It has: {found}.")
    for pair in by_name.values():
        if missing := columns - pair.keys():
            raise JobError(f"{next(iter(pair.values()))} has no partner in {root / min(missing)}. Add or remove it.")
    return [pair for _, pair in sorted(by_name.items())]


def _read(root: Location, pairs: list[Pair], first: int, wanted: Wanted, most: int | None) -> Rows:
    records = [{column: _decode(file) for column, file in pair.items()} for pair in pairs[:most]]
    names = [f"{row} ({next(iter(pair.values())).name})" for row, pair in enumerate(pairs, first)]
    return from_records(records, wanted, root, names)


def _decode(file: Location) -> np.ndarray:
    """`[channels, height, width]`, from -1 to 1. Floating-point images keep their values."""
    data = file.read_bytes()
    refuse_lfs_pointer(file, data)
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if image.mode[0] not in "IF":
            image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
        values = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise JobError(f"{file} is not a readable image ({type(error).__name__}). Replace or remove it.") from None
    return values if image.mode == "F" else values / (32767.5 if image.mode[0] == "I" else 127.5) - 1
