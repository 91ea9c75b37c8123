"""Reads folders of images. Each column has a subfolder, and the files of one row have the same name in each."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.files import base_folder, with_suffix
from raytrain_app.data.formats.image_decoding import OpenedImage, is_colour, open_image
from raytrain_app.data.formats.ranges import ObjectRows, RangeReader
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, NamedClasses, Rows
from raytrain_app.data.formats.suffixes import COMMON_IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.image_values import UnreadableImage
from raytrain_app.utils.storage import Location

_MAX_EXAMPLES = 3
# Only this many files of the other formats are decoded to see whether they fit, since that is done at every start.
_MAX_FILES_TO_FIT = 8

# The files of one row, by column. The first is an image, and a `.txt` file is a caption. An int is a class id.
_RowFiles = dict[str, Any]


@dataclass(frozen=True)
class ImageFolder:
    """A folder's images, grouped into rows in order of name."""

    root: Location
    rows: list[_RowFiles]
    findings: list[Finding] = field(default_factory=list)
    # A job cannot use the folder while it has any of these.
    faults: list[str] = field(default_factory=list)
    # These are the folders whose images have the `label` 0, 1 and so on.
    class_names: Sequence[str] = ()

    def reader(self) -> RangeReader:
        return image_reader(self.root, self.rows, self.class_names)


def image_reader(root: Location, rows: list[_RowFiles], class_names: Sequence[str] = ()) -> RangeReader:
    """Returns a reader of rows that all have the same columns."""
    read = partial(_read_rows, root, class_names)
    return _FolderReader(partial(read, rows, 0), range(len(rows)), read_files=read, files=rows)


@dataclass(frozen=True, kw_only=True)
class _FolderReader(RangeReader):
    read_files: Callable[[list[_RowFiles], int, range, ColumnFilter], Rows]
    files: list[_RowFiles]

    def split(self, row_bytes: int) -> Iterator[RangeReader]:
        """Each part gets only its own files, because it may be sent to another process."""
        for part in super().split(row_bytes):
            files = self.files[part.rows.start : part.rows.stop]
            yield RangeReader(partial(self.read_files, files, part.rows.start), part.rows)


def _read_rows(
    root: Location,
    class_names: Sequence[str],
    files: list[_RowFiles],
    first_row: int,
    rows: range,
    column_filter: ColumnFilter,
) -> Rows:
    """Returns the images of `rows` without opening them. `first_row` is the number of the first in `files`."""
    files = files[rows.start - first_row : rows.stop - first_row]
    columns = {}
    images = {}
    named_classes = []
    for column, first_value in files[0].items():
        values = [row[column] for row in files]
        if isinstance(first_value, int):
            columns[column] = pa.array(values, pa.int64())
            named_classes.append(NamedClasses(column, class_names))
        elif first_value.path.lower().endswith(".txt"):
            columns[column] = pa.array(map(_read_caption, values), pa.string())
        else:
            columns[column] = pa.nulls(len(files))
            images[column] = values
    return ObjectRows(
        table=pa.table(columns),
        origin=root,
        row_names=[f"{number} ({_first_file(row).name})" for number, row in zip(rows, files, strict=True)],
        all_column_names=list(columns),
        class_names=named_classes,
        images=images,
    )


def _read_caption(file: Location) -> str:
    try:
        return file.read_bytes().decode("utf-8-sig").strip()
    except UnicodeError:
        raise JobError(f"{file} is not UTF-8. Save the caption as UTF-8.") from None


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

    other_files = with_suffix(files, OTHER_IMAGE_SUFFIXES)
    if not folder.faults and _other_formats_fit(folder.rows, usual_row=common_folder.rows[0]):
        text = f"This run began without {describe_files(other_files)}, for their format."
        return replace(folder, findings=[*folder.findings, Finding(text, is_correction=True)])
    text = (
        f"The images in {describe_files(other_files)} are left out, because some are unreadable or do not match the "
        "other images in size, colour or name. Make them match, or remove them."
    )
    return replace(common_folder, findings=[*common_folder.findings, Finding(text)])


def _other_formats_fit(rows: list[_RowFiles], usual_row: _RowFiles) -> bool:
    other_rows = [row for row in rows if with_suffix(list(row.values()), OTHER_IMAGE_SUFFIXES)]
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
    if len(present) > 1 and len(required_columns) > 1:
        pairs = zip(required_columns, present, strict=False)
        example = ", ".join(f"{column}: {folder}" for column, folder in pairs)
        fault += f" To pair the images of other subfolders, name them in this source's `columns`, as in {{{example}}}."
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
