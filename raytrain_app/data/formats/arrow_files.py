"""Reads Arrow streams, in which Hugging Face's `save_to_disk` stores rows. That library is not needed for it."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from raytrain_app.data.formats.parquet import LFS_HEADER_BYTES, refuse_lfs_pointer
from raytrain_app.data.formats.ranges import RangeReader
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_STATE_FILE = "state.json"


@dataclass(frozen=True)
class _Segment:
    """Some whole batches of a file. Behind the file's schema, they are a stream of their own."""

    file: Location
    schema_bytes: int
    offset: int
    size: int
    first_row: int


def saved_data_files(all_files: list[Location]) -> list[Location]:
    """Returns the data files of the saved datasets among these files.

    A dataset that was loaded and then mapped has further Arrow files beside them, which its state does not list.
    """
    arrow_folders = {file.parent for file in all_files if file.name.endswith(".arrow")}
    data_files = []
    for file in all_files:
        if file.name == _STATE_FILE and file.parent in arrow_folders:
            try:
                names = [entry["filename"] for entry in json.loads(file.read_bytes())["_data_files"]]
            except (ValueError, KeyError, TypeError):
                raise JobError(f"{file} does not list a saved dataset's files. Run save_to_disk again.") from None
            data_files += [file.parent / name for name in names]
    if missing := sorted(set(data_files).difference(all_files), key=str):
        raise JobError(f"{missing[0]} is missing, and {_STATE_FILE} lists it. Copy or save the dataset again.")
    return data_files


def arrow_row_readers(file: Location, bytes_per_reader: int) -> Iterator[RowReader]:
    """Gives each reader whole batches. Only reading through the file shows where they are."""
    with _explain_damage(file), file.open() as stream:
        refuse_lfs_pointer(file, stream.read_at(LFS_HEADER_BYTES, 0))
        stream.seek(0)
        batches = pa.ipc.open_stream(stream)
        schema_bytes = stream.tell()
        # A dictionary is stored once, in front of the first batch that uses it.
        can_be_cut = "dictionary<" not in str(batches.schema)
        offset = schema_bytes
        rows = range(0)
        for batch in itertools.chain(batches, [None]):
            rows = range(rows.start, rows.stop + len(batch or ()))
            size = stream.tell() - offset
            if rows and (batch is None or (can_be_cut and size >= bytes_per_reader)):
                yield RangeReader(partial(_read_segment, _Segment(file, schema_bytes, offset, size, rows.start)), rows)
                offset += size
                rows = range(rows.stop, rows.stop)


def _read_segment(segment: _Segment, rows: range, column_filter: ColumnFilter) -> Rows:
    with _explain_damage(segment.file), segment.file.open() as stream:
        data = stream.read_at(segment.schema_bytes, 0) + stream.read_at(segment.size, segment.offset)
        table = pa.ipc.open_stream(data).read_all()
        selected = table.select([name for name in table.column_names if column_filter(name)])
        # Arrow trusts the offsets in a file, and would crash on damaged ones.
        selected.validate(full=True)
    selected = selected.slice(rows.start - segment.first_row, len(rows))
    return Rows(table=selected, origin=segment.file, row_names=rows, all_column_names=table.column_names)


@contextmanager
def _explain_damage(file: Location) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ConnectionError):
        raise
    except (OSError, pa.ArrowException) as error:
        reason, _, _ = str(error).partition("\n")
        raise JobError(f"{file} cannot be read as an Arrow stream ({reason}). Download or save it again.") from None
