"""Reads folders of images. Each column has a subfolder, and the files of one row have the same name in each."""

import io
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from raytrain_app.data.formats.files import with_suffix
from raytrain_app.data.formats.parquet import refuse_lfs_pointer
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows, rows_from_records
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_GREY_MODES = ("1", "L", "LA")
_HALF_RANGE_8_BIT = 127.5
_HALF_RANGE_16_BIT = 32767.5

# The image files of one row, by column.
_RowFiles = dict[str, Location]


def select_images(files: list[Location]) -> list[Location]:
    return with_suffix(files, _IMAGE_SUFFIXES)


def image_row_readers(
    root: Location, files: list[Location], required_columns: Sequence[str], column_filter: ColumnFilter
) -> Iterator[RowReader]:
    """Groups the images into rows, and divides the rows into readers by the decoded size of the first."""
    rows = _group_into_rows(root, files, required_columns, column_filter)
    row_bytes = sum(_decode_image(file).nbytes for file in rows[0].values())
    rows_per_reader = max(1, READ_TASK_BYTES // row_bytes)
    for first_row in range(0, len(rows), rows_per_reader):
        yield partial(_read_images, root, rows[first_row : first_row + rows_per_reader], first_row)


def _group_into_rows(
    root: Location, files: list[Location], required_columns: Sequence[str], column_filter: ColumnFilter
) -> list[_RowFiles]:
    """Returns the rows in order of name. Files are matched by their path within the subfolder, less the suffix."""
    row_by_stem: dict[str, _RowFiles] = {}
    subfolders = set()
    for file in files:
        subfolder, _, inner_path = file.path.removeprefix(root.path + "/").partition("/")
        if not inner_path:
            # The file lies directly in the root, for which the empty name stands.
            subfolders.add("")
            continue
        subfolders.add(subfolder)
        if column_filter(subfolder):
            stem, _, _ = inner_path.rpartition(".")
            row = row_by_stem.setdefault(stem, {})
            if subfolder in row:
                raise JobError(f"{file} and {row[subfolder].name} have the same name. Rename or remove one.")
            row[subfolder] = file

    if row_by_stem:
        _check_complete(root, list(row_by_stem.values()), required_columns)
        return [row_by_stem[stem] for stem in sorted(row_by_stem)]
    if len(required_columns) == 1 and len(subfolders) == 1:
        # A task with one column, such as unconditional diffusion, takes a single folder of any name.
        return [{required_columns[0]: file} for file in files]
    present = format_list(sorted(subfolders - {""}))
    raise JobError(f"{root} needs its images in subfolders named {format_list(required_columns)}. It has: {present}.")


def _check_complete(root: Location, rows: list[_RowFiles], required_columns: Sequence[str]) -> None:
    """Raises if a row lacks a required column, or a column that another row has."""
    columns = set(required_columns).union(*rows)
    for row in rows:
        if missing := columns - row.keys():
            raise JobError(f"{_first_file(row)} has no partner in {root / min(missing)}. Add or remove it.")


def _first_file(row: _RowFiles) -> Location:
    return next(iter(row.values()))


def _read_images(
    root: Location, rows: list[_RowFiles], first_row: int, column_filter: ColumnFilter, max_rows: int | None
) -> Rows:
    records = []
    for row in rows[:max_rows]:
        records.append({column: _decode_image(file) for column, file in row.items()})
    row_names = [f"{number} ({_first_file(row).name})" for number, row in enumerate(rows, start=first_row)]
    return rows_from_records(records, column_filter, origin=root, row_names=row_names)


def _decode_image(file: Location) -> np.ndarray:
    """Returns `[channels, height, width]`, with values from -1 to 1. A floating-point image keeps its own values."""
    data = file.read_bytes()
    refuse_lfs_pointer(file, data)
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        # Pillow's modes I and F hold wide integers and floats, which a conversion would cut to 8 bits.
        if not image.mode.startswith(("I", "F")):
            image = image.convert("L" if image.mode in _GREY_MODES else "RGB")
        values = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise JobError(f"{file} is not a readable image ({type(error).__name__}). Replace or remove it.") from None
    if image.mode == "F":
        return values
    half_range = _HALF_RANGE_16_BIT if image.mode.startswith("I") else _HALF_RANGE_8_BIT
    return values / half_range - 1
