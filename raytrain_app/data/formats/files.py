"""Finds a source's table files, and divides each into `RowReader`s that can run independently.

Parquet and `.npz` files are read here, and JSON in `json_lines`.
"""

import glob
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from raytrain_app.data.formats.json_lines import json_row_readers
from raytrain_app.data.formats.parquet import LFS_HEADER_BYTES, open_parquet, refuse_lfs_pointer
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows, numpy_to_arrow
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_NPZ_SUFFIXES = (".npz",)
_JSON_SUFFIXES = (".json", ".json.gz")
_UNSUPPORTED_SUFFIXES = (".csv", ".tsv", ".txt", ".pt", ".pkl", ".npy")
# This matches hidden files and folders, and the folders such as _temporary where Spark and Delta keep their own files.
_HIDDEN_PATH = re.compile(r"/\.|/_[^/]*/")


def is_glob(location: Location) -> bool:
    """Returns whether the path is a glob. A real file whose name has a wildcard character in it is not."""
    return glob.has_magic(location.path) and not location.exists()


def list_files(location: Location) -> list[Location]:
    """Returns the file itself, or else the files below a folder or matching a glob, without the hidden ones."""
    if location.is_file():
        return [location]
    folder = location
    while is_glob(folder):
        folder = folder.parent
    files = folder.files() if folder == location else _expand_glob(location, folder)
    # Only the path below the folder is tested, because the user may well name a folder that is itself hidden.
    return [file for file in files if not _HIDDEN_PATH.search(file.path[len(folder.path) :])]


def _expand_glob(pattern: Location, folder: Location) -> list[Location]:
    """Returns the files that match `pattern`. `folder` is the start of it, up to the first wildcard."""
    if pattern.is_local:
        matches = [Location.of(path) for path in sorted(glob.glob(pattern.path, recursive=True))]
        return [match for match in matches if match.is_file()]
    # `PurePosixPath.match` takes `**` for exactly one folder, so a second pattern lets it stand for none.
    patterns = {"/" + pattern.path, "/" + pattern.path.replace("**/", "")}
    files = []
    for file in folder.files():
        path = PurePosixPath("/", file.path)
        if any(path.match(candidate) for candidate in patterns):
            files.append(file)
    return files


def select_tables(files: list[Location], location: Location) -> list[Location]:
    """Returns the files that are tables, sorted by path. Only a glob may choose tables of several formats."""
    groups = []
    for suffixes in (_PARQUET_SUFFIXES, _JSON_LINES_SUFFIXES, _NPZ_SUFFIXES):
        if group := with_suffix(files, suffixes):
            groups.append(group)
    if not groups:
        # A `.json` file counts only on its own. Beside other tables, it is taken to be their description.
        groups.append(with_suffix(files, _JSON_SUFFIXES))
    if len(groups) > 1 and not is_glob(location):
        examples = " and ".join(group[0].name for group in groups)
        raise JobError(
            f"{location} has tables in several formats, such as {examples}. Choose with a glob, as in /*.parquet."
        )
    return sorted((file for group in groups for file in group), key=str)


def with_suffix(files: list[Location], suffixes: tuple[str, ...]) -> list[Location]:
    """Returns the files whose names end in one of the suffixes, in upper or lower case."""
    return [file for file in files if file.name.lower().endswith(suffixes)]


def file_row_readers(file: Location) -> Iterator[RowReader]:
    """Divides a table file into readers of consecutive rows. A file with an unknown suffix is tried as Parquet."""
    name = file.name.lower()
    if name.endswith(_NPZ_SUFFIXES):
        yield partial(_read_npz, file)
    elif name.endswith(_JSON_LINES_SUFFIXES + _JSON_SUFFIXES):
        yield from json_row_readers(file, bytes_per_reader=READ_TASK_BYTES)
    elif name.endswith(_UNSUPPORTED_SUFFIXES):
        raise JobError(f"{file} is not a format that is read. Save it as Parquet, JSON Lines or .npz.")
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
            yield partial(_read_row_groups, file, pending_groups, first_row)
            first_row += pending_rows
            pending_groups = []
            pending_rows = 0
            pending_bytes = 0


def _read_row_groups(
    file: Location, row_groups: list[int], first_row: int, column_filter: ColumnFilter, max_rows: int | None
) -> Rows:
    with open_parquet(file) as parquet:
        all_column_names = parquet.schema_arrow.names
        columns = [name for name in all_column_names if column_filter(name)]
        if max_rows:
            batches = parquet.iter_batches(batch_size=max_rows, row_groups=row_groups, columns=columns)
            table = pa.Table.from_batches([next(batches)])
        else:
            table = parquet.read_row_groups(row_groups, columns)
    row_numbers = range(first_row, first_row + len(table))
    return Rows(table=table, origin=file, row_names=row_numbers, all_column_names=all_column_names)


def _read_npz(file: Location, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
    with file.open() as stream:
        refuse_lfs_pointer(file, stream.read(LFS_HEADER_BYTES))
        stream.seek(0)
        try:
            archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
            arrays = {name: np.atleast_1d(archive[name]) for name in archive.files if column_filter(name)}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise JobError(f"{file} cannot be read ({error}). Write it with numpy.savez, from plain arrays.") from None
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{len(values)} in {name}" for name, values in arrays.items())
        raise JobError(f"{file} has arrays of different lengths: {lengths}. Give each a row per sample.")
    table = pa.table({name: numpy_to_arrow(values[:max_rows]) for name, values in arrays.items()})
    return Rows(table=table, origin=file, row_names=range(len(table)), all_column_names=archive.files)
