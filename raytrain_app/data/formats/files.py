"""Finds a source's table files, and divides each into `RowReader`s that can run independently.

Parquet files are read here. Each other format has a module of its own.
"""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa

from raytrain_app.data.formats.arrow_files import arrow_row_readers
from raytrain_app.data.formats.json_lines import json_row_readers
from raytrain_app.data.formats.npz import read_npz
from raytrain_app.data.formats.parquet import open_parquet
from raytrain_app.data.formats.ranges import RangeReader
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows
from raytrain_app.data.formats.spreadsheets import csv_row_readers
from raytrain_app.data.formats.suffixes import (
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    JSON_LINES_SUFFIXES,
    JSON_SUFFIXES,
    NPZ_SUFFIXES,
    PARQUET_SUFFIXES,
    SHARD_SUFFIXES,
)
from raytrain_app.data.formats.webdataset import shard_row_readers
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_UNSUPPORTED_SUFFIXES = (".txt", ".pt", ".pkl", ".npy")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# This matches a range such as {000..123}, or a list such as {a,b}.
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{},]*(?:,[^{},]*)+))\}")
_MAX_BRACE_PATHS = 1_000_000
# This matches hidden files and folders, and the folders such as _temporary where Spark and Delta keep their own files.
_HIDDEN_PATH = re.compile(r"/\.|/_[^/]*/")
# Each part of a row group is read from the group's start, so its decoded images are divided into few, large parts.
_PARQUET_PART_BYTES = 256 << 20


def is_glob(location: Location) -> bool:
    """Returns whether the path is a glob. A real file whose name has a wildcard character in it is not."""
    return has_wildcards(location.path) and not location.exists()


def has_wildcards(text: str) -> bool:
    return glob.has_magic(text) or _BRACES.search(text) is not None


def base_folder(location: Location) -> Location:
    """Returns the start of a glob, up to its first wildcard. Any other path is returned as it is."""
    while is_glob(location):
        location = location.parent
    return location


def list_files(location: Location) -> list[Location]:
    """Returns the file itself, or else the files below a folder or matching a glob, without the hidden ones."""
    if location.is_file():
        return [location]
    folder = base_folder(location)
    files = folder.files() if folder == location else _expand_glob(location, folder)
    # Only the path below the folder is tested, because the user may well name a folder that is itself hidden.
    return [file for file in files if not _HIDDEN_PATH.search(file.path[len(folder.path) :])]


def broken_links(location: Location, files: list[Location]) -> list[Location]:
    """Returns the links to nowhere below a local folder, or matching a glob. `files` is what `list_files` found."""
    if not location.is_local or location.is_file():
        return []
    folder = base_folder(location)
    if folder == location:
        paths = [f"{parent}/{name}" for parent, _, names in os.walk(folder.path, followlinks=True) for name in names]
    else:
        paths = glob.glob(location.path, recursive=True)
    unlisted = set(paths).difference(file.path for file in files)
    visible = [path for path in unlisted if not _HIDDEN_PATH.search(path[len(folder.path) :])]
    return [Location(folder.root, path) for path in sorted(visible) if not os.path.exists(path)]


def _expand_glob(pattern: Location, folder: Location) -> list[Location]:
    """Returns the files that match `pattern`. `folder` is the start of it, up to the first wildcard."""
    below_folder = pattern.path.removeprefix(folder.path)
    paths = [folder.path + path for path in dict.fromkeys(_expand_braces(below_folder))]
    listed = {} if pattern.is_local else {file.path: file for file in folder.files()}
    files: dict[Location, None] = {}
    for path in paths:
        matches = _match_glob(Location(pattern.root, path), listed)
        if not matches and len(paths) > 1 and not glob.has_magic(path):
            missing = Location(pattern.root, path)
            raise JobError(f"{missing} does not exist, and the braces name it. Fetch it, or correct the braces.")
        files |= dict.fromkeys(matches)
    return sorted(files, key=str)


def _match_glob(pattern: Location, listed: dict[str, Location]) -> list[Location]:
    """`listed` has the files that may match, by their paths, if they are in object storage."""
    if not glob.has_magic(pattern.path):
        # This is one of the paths in braces, which may be a folder.
        return [pattern] if pattern.path in listed or pattern.is_file() else pattern.files()
    if pattern.is_local:
        matches = [Location.of(path) for path in glob.glob(pattern.path, recursive=True)]
        return [match for match in matches if match.is_file()]
    pattern_parts = pattern.path.split("/")
    return [file for path, file in listed.items() if _matches(path.split("/"), pattern_parts)]


def _expand_braces(text: str) -> list[str]:
    """Expands ranges and lists as a shell does. A range whose start has leading zeros keeps that width."""
    match = _BRACES.search(text)
    if match is None:
        return [text]
    first, last, items = match.groups()
    endings = _expand_braces(text[match.end() :])
    numbers = range(0) if items else range(int(first), int(last) + 1)
    if not items and not 0 < (numbers.stop - numbers.start) * len(endings) <= _MAX_BRACE_PATHS:
        raise JobError(f"The range {match[0]} must rise, and may name at most {_MAX_BRACE_PATHS:,} files. Correct it.")
    choices = items.split(",") if items else [str(number).zfill(len(first)) for number in numbers]
    return [text[: match.start()] + choice + ending for choice in choices for ending in endings]


def _matches(parts: list[str], pattern_parts: list[str]) -> bool:
    """Matches a path as `glob` does on a local disk, where `**` stands for any number of folders."""
    if not parts or not pattern_parts:
        return not parts and not pattern_parts
    if pattern_parts[0] == "**":
        is_last = len(pattern_parts) == 1
        return is_last or _matches(parts, pattern_parts[1:]) or _matches(parts[1:], pattern_parts)
    return fnmatchcase(parts[0], pattern_parts[0]) and _matches(parts[1:], pattern_parts[1:])


def missed_by_release(location: Location, files: list[Location]) -> list[Location]:
    """Returns the files that the release of format version 1 did not find, because its `**` was at most one folder."""
    if location.is_local or "**" not in location.path or _BRACES.search(location.path):
        return []
    patterns = ("/" + location.path, "/" + location.path.replace("**/", ""))
    return [file for file in files if not any(map(PurePosixPath("/", file.path).match, patterns))]


def tables_by_format(files: list[Location]) -> list[list[Location]]:
    """Returns the files that are tables, as a list for each format that has any."""
    # One pass spares the others a folder's many images.
    files = with_suffix(files, PARQUET_SUFFIXES + JSON_LINES_SUFFIXES + NPZ_SUFFIXES + JSON_SUFFIXES)
    groups = [with_suffix(files, suffixes) for suffixes in (PARQUET_SUFFIXES, JSON_LINES_SUFFIXES, NPZ_SUFFIXES)]
    if not any(groups):
        # A `.json` file counts only on its own. Beside other tables, it is taken to be their description.
        groups = [with_suffix(files, JSON_SUFFIXES)]
    return [group for group in groups if group]


def fallback_tables_by_format(files: list[Location]) -> list[list[Location]]:
    """Returns the tables in the formats that count only where `tables_by_format` finds no data.

    A CSV file or an archive often lies beside the Parquet files that were made from it.
    """
    groups = [with_suffix(files, suffixes) for suffixes in (SHARD_SUFFIXES, ARROW_SUFFIXES, CSV_SUFFIXES)]
    return [group for group in groups if group]


def is_parquet(file: Location) -> bool:
    return file.name.lower().endswith(PARQUET_SUFFIXES)


def is_json(file: Location) -> bool:
    return file.name.lower().endswith(JSON_LINES_SUFFIXES + JSON_SUFFIXES)


def with_suffix(files: list[Location], suffixes: tuple[str, ...]) -> list[Location]:
    """Returns the files whose names end in one of the suffixes, in upper or lower case."""
    return [file for file in files if file.path.lower().endswith(suffixes)]


def file_row_readers(file: Location) -> Iterator[RowReader]:
    """Divides a table file into readers of consecutive rows. A file with an unknown suffix is tried as Parquet."""
    name = file.name.lower()
    if name.endswith(NPZ_SUFFIXES):
        yield partial(read_npz, file)
    elif is_json(file):
        yield from json_row_readers(file, bytes_per_reader=READ_TASK_BYTES)
    elif name.endswith(CSV_SUFFIXES):
        yield from csv_row_readers(file, bytes_per_reader=READ_TASK_BYTES)
    elif name.endswith(SHARD_SUFFIXES):
        yield from shard_row_readers(file)
    elif name.endswith(ARROW_SUFFIXES):
        yield from arrow_row_readers(file, bytes_per_reader=READ_TASK_BYTES)
    elif name.endswith(_WORKBOOK_SUFFIXES):
        raise JobError(f"{file} is a workbook, which is not read. Save its sheet as CSV in UTF-8.")
    elif name.endswith(_UNSUPPORTED_SUFFIXES):
        raise JobError(f"{file} is not a format that is read. Save it as Parquet, JSON Lines, CSV or .npz.")
    else:
        yield from _parquet_row_readers(file)


def _parquet_row_readers(file: Location) -> Iterator[RowReader]:
    """Gives each reader whole row groups, until they add up to `READ_TASK_BYTES`."""
    with open_parquet(file) as parquet:
        row_groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    first_row = 0
    pending_groups = []
    pending_rows = 0
    pending_bytes = 0
    for number, row_group in enumerate(row_groups):
        pending_groups.append(number)
        pending_rows += row_group.num_rows
        pending_bytes += row_group.total_byte_size
        is_last = number == len(row_groups) - 1
        if pending_rows and (pending_bytes >= READ_TASK_BYTES or is_last):
            yield row_group_reader(file, pending_groups, first_row, pending_rows)
            first_row += pending_rows
            pending_groups = []
            pending_rows = 0
            pending_bytes = 0


def row_group_reader(file: Location, row_groups: list[int], first_row: int, row_count: int) -> RangeReader:
    """Returns a reader of consecutive row groups, whose first row has the number `first_row` in the file."""
    read = partial(_read_row_groups, file, row_groups, first_row)
    return RangeReader(read, range(first_row, first_row + row_count), part_bytes=_PARQUET_PART_BYTES)


def _read_row_groups(
    file: Location, row_groups: list[int], first_row: int, rows: range, column_filter: ColumnFilter
) -> Rows:
    """Reads `rows`, which are numbered through the file. `first_row` is the number of the row groups' first row."""
    with open_parquet(file) as parquet:
        all_column_names = parquet.schema_arrow.names
        columns = [name for name in all_column_names if column_filter(name)]
        for name, count in Counter(columns).items():
            if count > 1:
                raise JobError(f"{file} has {count} columns called {name}. Rename or remove all but one.")
        batches = []
        batch_start = first_row
        for batch in parquet.iter_batches(batch_size=len(rows), row_groups=row_groups, columns=columns):
            if batch_start + len(batch) > rows.start:
                batches.append(batch.slice(max(0, rows.start - batch_start)))
            batch_start += len(batch)
            if batch_start >= rows.stop:
                break
        if batch_start < rows.stop:
            raise JobError(f"{file} has fewer rows than it declares. Download or write it again.")
        table = pa.Table.from_batches(batches).slice(0, len(rows))
        table = table.replace_schema_metadata(parquet.schema_arrow.metadata)
    return Rows(table=table, origin=file, row_names=rows, all_column_names=all_column_names)
