"""Works out the shapes in which a table's images reach the task, and which arrays must move with them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.config.data import Data
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Column, DataSpec, Labels, Table
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import RAGGED, Store
from raytrain_app.data.stored_images import DTYPES, Kind, StoredImages, decode_record, stored_images
from raytrain_app.data.table_rows import is_coloured
from raytrain_app.errors import JobError
from raytrain_app.utils.image_values import UnreadableImage

# The images of a row have different proportions if these differ by more than one pixel on each side, and this share.
_PROPORTION_TOLERANCE = 0.01
_COLOUR_CHANNELS = 3


class ImageDescription(NamedTuple):
    # For each source's name, these are its columns as the task gets them.
    columns_by_source: dict[str, dict[str, Column]]
    # These are the fields of `DataSpec` that have the same names.
    pixel_columns: list[str]
    resize: str | None
    notes: list[Note]


def stored_columns(store: Store) -> dict[str, Column]:
    """Returns the inputs of a table's store. Images have the size of the first that is readable."""
    columns = {name: store.columns[name] for name in store.input_names if not name.endswith(RAGGED)}
    for name, images in stored_images(store).items():
        heights = images.facts("height")
        first_row = (heights > 0).argmax()
        size = (int(heights[first_row]), int(images.facts("width")[first_row]))
        dtypes = {DTYPES[code] for code in np.unique(images.facts("dtype")[heights > 0])}
        channels = () if images.kind == Kind.CLASS_IDS else (int(images.facts("channels").max()),)
        columns[name] = Column(shape=(*channels, *size), dtype=dtypes.pop() if len(dtypes) == 1 else "int64")
    return dict(sorted(columns.items()))


def describe_images(
    sources: Sequence[PreparedSource], layout: Table, settings: Data, earlier_spec: DataSpec
) -> ImageDescription:
    """Raises for images that cannot make up a batch."""
    columns_by_source = {}
    pixel_columns: set[str] = set()
    notes: list[Note] = []
    for source in sources:
        columns = stored_columns(source.store)
        columns_by_source[source.name] = columns
        images = stored_images(source.store)
        if not images:
            continue
        for each in images.values():
            _check_readable(source, each)
            if settings.image_sides is None:
                _check_one_size(source, each, columns[each.name])
        # An array that has the size of all the images in a column is a map of their pixels.
        sizes = {
            columns[name].shape[-2:] for name, each in images.items() if not _other_sizes(each, columns[name]).any()
        }
        names = [name for name, column in columns.items() if name in images or column.shape[-2:] in sizes]
        pixel_columns.update(names)
        is_resized = settings.image_sides is not None and (sizes != {settings.image_sides})
        if is_resized or settings.augment.moves_pixels:
            left_behind = {name: column for name, column in columns.items() if name not in names}
            notes += [note.about(source.name) for note in _left_behind_notes(left_behind, sizes, layout)]
        if settings.image_sides is not None:
            if settings.table_resize != "squeeze":
                notes += [note.about(source.name) for note in _proportion_notes(list(images.values()))]
            for name in names:
                columns[name] = Column(
                    shape=(*columns[name].shape[:-2], *settings.image_sides), dtype=columns[name].dtype
                )

    _share_channels(sources, columns_by_source, earlier_spec)
    if settings.augment.colour:
        notes += _colour_notes(sources, columns_by_source, layout)
    resize = settings.table_resize if pixel_columns and settings.image_sides is not None else None
    if resize is None:
        _check_sources_agree(sources, columns_by_source)
    return ImageDescription(columns_by_source, sorted(pixel_columns), resize, notes)


def _check_readable(source: PreparedSource, images: StoredImages) -> None:
    if images.facts("height").any():
        return
    problem = "is not readable"
    try:
        decode_record(images.record(0), images.kind)
    except UnreadableImage as error:
        problem = str(error)
    raise JobError(
        f"{source.name}: no image in {images.name} can be read. In row 0, {images.describe(0)} {problem}. "
        "`raytrain inspect` lists the others."
    )


def _other_sizes(images: StoredImages, column: Column) -> np.ndarray:
    """Returns which rows have a readable image that lacks the column's size."""
    height, width = column.shape[-2:]
    heights = images.facts("height")
    return (heights > 0) & ((heights != height) | (images.facts("width") != width))


def _check_one_size(source: PreparedSource, images: StoredImages, column: Column) -> None:
    differs = _other_sizes(images, column)
    if not differs.any():
        return
    rows = [int(differs.argmax()), int((images.facts("height") > 0).argmax())]
    other, first = (f"{images.facts('width')[row]} x {images.facts('height')[row]}" for row in rows)
    raise JobError(
        f"{source.name}, row {rows[0]}: {images.describe(rows[0])} is {other} pixels, and in row {rows[1]}, "
        f"{images.describe(rows[1])} is {first}. Set data.image_size to the size that the model is to get, such as 224."
    )


def _check_sources_agree(sources: Sequence[PreparedSource], columns_by_source: dict[str, dict[str, Column]]) -> None:
    first_by_name: dict[str, tuple[str, tuple[int, ...]]] = {}
    for source in sources:
        for name in stored_images(source.store):
            height, width = columns_by_source[source.name][name].shape[-2:]
            first_source, first_size = first_by_name.setdefault(name, (source.name, (width, height)))
            if first_size != (width, height):
                raise JobError(
                    f"The images in {name} are {first_size[0]} x {first_size[1]} pixels in {first_source}, and "
                    f"{width} x {height} in {source.name}. Set data.image_size to the size that the model is to get."
                )


def _share_channels(
    sources: Sequence[PreparedSource], columns_by_source: dict[str, dict[str, Column]], earlier_spec: DataSpec
) -> None:
    """Grey pictures are repeated to three channels if another source is in colour, or the weights learnt on colour."""
    shapes = [(name, earlier_spec.columns[name].shape) for name in earlier_spec.picture_columns]
    for source in sources:
        shapes += [(name, columns_by_source[source.name][name].shape) for name in source.picture_columns]
    colour_names = {name for name, shape in shapes if shape[0] == _COLOUR_CHANNELS}
    for source in sources:
        columns = columns_by_source[source.name]
        for name, images in stored_images(source.store).items():
            if name in colour_names and images.kind == Kind.PICTURE:
                columns[name] = Column(shape=(_COLOUR_CHANNELS, *columns[name].shape[1:]), dtype=columns[name].dtype)


def _left_behind_notes(columns: dict[str, Column], sizes: set[tuple[int, ...]], layout: Table) -> Iterator[Note]:
    """Names the arrays that stay as they are, although they may well refer to places in the images."""
    for name, column in columns.items():
        kinds = [tokens for tokens in layout.tokens.values() if name in (tokens.column, tokens.mask)]
        is_quantity = any(tokens.column == name and not isinstance(tokens, Labels) for tokens in kinds)
        may_be_map = bool(kinds) and len(column.shape) > 1 and np.prod(column.shape) > 1
        may_be_points = is_quantity and column.shape[-1:] > (1,)
        if may_be_map or may_be_points or column.shape[:2] in sizes:
            yield Note(
                f"{name} has shape {list(column.shape)}, and stays as it is while the images are resized, cropped or "
                "flipped. If it holds positions or a map of the pixels, it no longer matches them. Give a map as an "
                "image, or move both in data.transform."
            )


def _proportion_notes(columns: list[StoredImages]) -> Iterator[Note]:
    first = columns[0]
    height, width = (first.facts(field).astype(np.int64) for field in ("height", "width"))
    for other in columns[1:]:
        other_height, other_width = (other.facts(field).astype(np.int64) for field in ("height", "width"))
        rounding = np.maximum(height + width, other_height + other_width)
        differs = np.abs(width * other_height - height * other_width) > (
            rounding + _PROPORTION_TOLERANCE * width * other_height
        )
        if differs.any():
            yield Note(
                f"{first.name} and {other.name} have different proportions in {differs.sum():,} rows, starting with "
                f"row {differs.argmax()}, so they are cropped or padded differently. If they show the same scene, set "
                "data.resize to squeeze."
            )


def _colour_notes(
    sources: Sequence[PreparedSource], columns_by_source: dict[str, dict[str, Column]], layout: Table
) -> list[Note]:
    pictures = {name: columns_by_source[source.name][name] for source in sources for name in source.picture_columns}
    if not any(is_coloured(name, layout) for name in pictures):
        return []
    names = [tokens.column for tokens in layout.tokens.values() if tokens.column in pictures]
    return [
        Note(
            f"data.augment.colour changes the model's inputs and not the pictures in {name}, so the model learns to "
            f"undo the change. Remove it if the colours in {name} should follow those of the input."
        )
        for name in names
        if pictures[name].shape[0] == _COLOUR_CHANNELS
    ]
