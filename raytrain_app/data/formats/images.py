"""Reads folders of images. Each column has a subfolder, and the files of one row have the same name in each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.files import base_folder, with_suffix
from raytrain_app.data.formats.image_decoding import OpenedImage, is_colour, open_image
from raytrain_app.data.formats.ranges import ObjectRows, RangeReader
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, Rows
from raytrain_app.errors import format_list
from raytrain_app.utils.image_values import UnreadableImage
from raytrain_app.utils.storage import Location

COMMON_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
# Beside images of the common formats, these are read only if they fit in. A lone GIF is often just a preview.
_OTHER_IMAGE_SUFFIXES = (".gif", ".avif", ".jfif", ".jpe", ".jp2", ".apng", ".ppm", ".pgm", ".pbm", ".pnm", ".tga")
IMAGE_SUFFIXES = COMMON_IMAGE_SUFFIXES + _OTHER_IMAGE_SUFFIXES

_MAX_EXAMPLES = 3
# Only this many files of the other formats are decoded to see whether they fit, since that is done at every start.
_MAX_FILES_TO_FIT = 8

# The image files of one row, by column.
_RowFiles = dict[str, Location]


@dataclass(frozen=True)
class ImageFolder:
    """A folder's images, grouped into rows in order of name."""

    root: Location
    rows: list[_RowFiles]
    findings: list[Finding] = field(default_factory=list)
    # A job cannot use the folder while it has any of these.
    faults: list[str] = field(default_factory=list)

    def reader(self) -> RangeReader:
        return image_reader(self.root, self.rows)


def image_reader(root: Location, rows: list[_RowFiles]) -> RangeReader:
    """Returns a reader of rows that all have the same columns."""
    return _FolderReader(partial(_read_rows, root, rows, 0), range(len(rows)), root=root, files=rows)


@dataclass(frozen=True, kw_only=True)
class _FolderReader(RangeReader):
    root: Location
    files: list[_RowFiles]

    def split(self, row_bytes: int) -> Iterator[RangeReader]:
        """Each part gets only its own files, because it may be sent to another process."""
        for part in super().split(row_bytes):
            files = self.files[part.rows.start : part.rows.stop]
            yield RangeReader(partial(_read_rows, self.root, files, part.rows.start), part.rows)


def _read_rows(
    root: Location, files: list[_RowFiles], first_row: int, rows: range, column_filter: ColumnFilter
) -> Rows:
    """Returns the files of `rows` without opening them. `first_row` is the number of the first in `files`."""
    files = files[rows.start - first_row : rows.stop - first_row]
    images = {column: [row[column] for row in files] for column in files[0]}
    return ObjectRows(
        table=pa.table({column: pa.nulls(len(files)) for column in images}),
        origin=root,
        row_names=[f"{number} ({_first_file(row).name})" for number, row in zip(rows, files, strict=True)],
        all_column_names=list(images),
        images=images,
    )


def describe_files(files: Sequence[Location]) -> str:
    """Returns text such as "2 files (a.png, b.png)"."""
    count = "1 file" if len(files) == 1 else f"{len(files):,} files"
    return f"{count} ({format_list((file.name for file in files), max_items=_MAX_EXAMPLES)})"


def files_by_subfolder(root: Location, files: list[Location]) -> dict[str, list[Location]]:
    """Groups files by the subfolder of `root` that they are below. The empty name stands for `root` itself."""
    groups = defaultdict(list)
    for file in files:
        subfolder, _, inner_path = file.path.removeprefix(root.path + "/").partition("/")
        groups[subfolder if inner_path else ""].append(file)
    return dict(groups)


def group_images(
    location: Location, files: list[Location], required_columns: Sequence[str], column_filter: ColumnFilter
) -> ImageFolder:
    """Groups the images of a folder or a glob into rows."""
    group = partial(_group, location, required_columns=required_columns, column_filter=column_filter)
    folder = group(files)
    common_files = with_suffix(files, COMMON_IMAGE_SUFFIXES)
    if len(common_files) in (0, len(files)):
        return folder
    common_folder = group(common_files)
    if common_folder.faults or (len(folder.rows) == len(common_folder.rows) and not folder.faults):
        return folder

    other_files = with_suffix(files, _OTHER_IMAGE_SUFFIXES)
    if not folder.faults and _other_formats_fit(folder.rows, usual_row=common_folder.rows[0]):
        text = f"This run began without {describe_files(other_files)}, for their format."
        return replace(folder, findings=[*folder.findings, Finding(text, is_correction=True)])
    text = (
        f"The images in {describe_files(other_files)} are left out, because some are unreadable or do not match the "
        "other images in size, colour or name. Make them match, or remove them."
    )
    return replace(common_folder, findings=[*common_folder.findings, Finding(text)])


def _other_formats_fit(rows: list[_RowFiles], usual_row: _RowFiles) -> bool:
    other_rows = [row for row in rows if with_suffix(list(row.values()), _OTHER_IMAGE_SUFFIXES)]
    try:
        usual_images = {column: open_image(file) for column, file in usual_row.items()}
        for row in other_rows[:_MAX_FILES_TO_FIT]:
            if not all(_fits(open_image(file), usual_images.get(column)) for column, file in row.items()):
                return False
    except UnreadableImage:
        return False
    return True


def _fits(image: OpenedImage, usual: OpenedImage | None) -> bool:
    """An image in colour does not fit among grey ones, because it would give all of them three channels."""
    return usual is not None and image.image.size == usual.image.size and (is_colour(usual) or not is_colour(image))


def _group(
    location: Location, files: list[Location], required_columns: Sequence[str], column_filter: ColumnFilter
) -> ImageFolder:
    root = base_folder(location)
    is_glob = root != location
    subfolders = files_by_subfolder(root, files)
    columns = [name for name in subfolders if name and column_filter(name) and name not in LABEL_COLUMNS]
    has_one_column = len(required_columns) == 1
    if columns and not (is_glob and has_one_column):
        return _pair_by_name(root, subfolders, columns, required_columns)
    if has_one_column and (is_glob or len(subfolders) == 1):
        # A task with one column, such as unconditional diffusion, takes a glob or a single folder of any name.
        findings = _pooled_columns(root, columns) if is_glob else _pooled_folders(root, files)
        return ImageFolder(location, [{required_columns[0]: file} for file in files], findings=list(findings))

    present = sorted(subfolders.keys() - {""})
    fault = (
        f"{root} needs its images in subfolders named {format_list(required_columns)}. It has: {format_list(present)}."
    )
    if len(present) > 1:
        fault += " The names of folders are not read as classes: for those, write a table with a column of class ids."
    if has_one_column:
        fault += " To use all the images without labels, add /**/* to the path."
    return ImageFolder(location, rows=[], faults=[fault])


def _pooled_columns(root: Location, columns: list[str]) -> Iterator[Finding]:
    if len(columns) > 1:
        yield Finding(f"A glob puts the images of {format_list(columns)} in one column. To pair them, give {root}.")


def _pooled_folders(root: Location, files: list[Location]) -> Iterator[Finding]:
    # Folders with numbers for names are usually just the shards of a large dataset.
    all_names = {file.path.split("/")[-2] for file in files}
    names = sorted(name for name in all_names if not name.isdecimal())
    if len(names) > 1:
        yield Finding(
            f"The images of the folders {format_list(names)} are used alike, and the names are not read as classes, "
            f"columns or splits. If you mean that, give the path as {root / '**/*'}."
        )


def _pair_by_name(
    root: Location, subfolders: dict[str, list[Location]], columns: list[str], required_columns: Sequence[str]
) -> ImageFolder:
    """Files are matched by their path within the subfolder, less the suffix."""
    faults = []
    row_by_stem: dict[str, _RowFiles] = {}
    for column in columns:
        for file in subfolders[column]:
            stem, _, _ = file.path.removeprefix((root / column).path + "/").rpartition(".")
            row = row_by_stem.setdefault(stem, {})
            if column in row:
                faults.append(f"{file} and {row[column].name} have the same name. Rename or remove one.")
            row[column] = file

    all_columns = {*required_columns, *columns}
    rows = []
    for stem in sorted(row_by_stem):
        row = row_by_stem[stem]
        missing = sorted(all_columns - row.keys())
        faults += [f"{_first_file(row)} has no partner in {root / column}. Add or remove it." for column in missing]
        if not missing:
            rows.append(row)

    findings = []
    for name, files in subfolders.items():
        if name not in columns:
            where = f"the subfolder {name}" if name else "the top folder"
            text = (
                f"The task does not read {where}, with {describe_files(files)}. It reads {format_list(columns)}. "
                "Move the images away, or into a subfolder that is named after one of the task's columns."
            )
            findings.append(Finding(text))
    return ImageFolder(root, rows, findings=findings, faults=faults)


def _first_file(row: _RowFiles) -> Location:
    return next(iter(row.values()))
