"""Tables in files: Parquet, JSON Lines and `.npz`. Each file is divided into slabs that can be read apart."""

import glob
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_app.data.formats.parquet import open_parquet, refuse_lfs_pointer
from raytrain_app.data.formats.reader import MAX_ROW_BYTES, PIECE_BYTES
from raytrain_app.data.formats.records import RowReader, Rows, Wanted, from_array, from_records
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_JSON = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_FORMATS = ((".parquet", ".pq"), _JSON, (".npz",), (".json", ".json.gz"))


def is_pattern(location: Location) -> bool:
    return glob.has_magic(location.path) and not location.exists()


def files_at(location: Location) -> list[Location]:
    """A file, or the files below a folder or matching a glob, without hidden ones."""
    if location.is_file():
        return [location]
    base = location
    while is_pattern(base):
        base = base.parent
    if base == location:
        files = location.files()
    elif location.is_local:
        files = [file for file in map(Location.of, sorted(glob.glob(location.path, recursive=True))) if file.is_file()]
    else:
        patterns = {"/" + location.path, "/" + location.path.replace("**/", "")}
        files = [file for file in base.files() if any(map(PurePosixPath("/", file.path).match, patterns))]
    # Spark and Delta keep their own files in folders such as _temporary.
    return [file for file in files if not re.search(r"/\.|/_[^/]*/", file.path[len(base.path) :])]


def tables_among(files: list[Location], location: Location) -> list[Location]:
    """A `.json` beside other tables is taken for their description."""
    kinds = [found for ends in _FORMATS if (found := [file for file in files if file.name.lower().endswith(ends)])]
    if len(kinds) > 1 and kinds[-1][0].name.lower().endswith(_FORMATS[-1]):
        kinds.pop()
    if len(kinds) > 1 and not is_pattern(location):
        names = " and ".join(kind[0].name for kind in kinds)
        raise JobError(
            f"{location} has tables in several formats, such as {names}. Choose with a glob, as in /*.parquet."
        )
    return sorted((file for kind in kinds for file in kind), key=str)


def slabs_of(file: Location) -> Iterator[RowReader]:
    name = file.name.lower()
    if name.endswith(".npz"):
        yield partial(_npz, file)
    elif name.endswith((*_JSON, *_FORMATS[-1])):
        yield from _json_slabs(file)
    elif name.endswith((".csv", ".tsv", ".txt", ".pt", ".pkl", ".npy")):
        raise JobError(f"{file} is not a format that is read. Save it as Parquet, JSON Lines or .npz.")
    else:
        yield from _parquet_slabs(file)


def _parquet_slabs(file: Location) -> Iterator[RowReader]:
    with open_parquet(file) as parquet:
        groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    chosen, first_row, rows, size = [], 0, 0, 0
    for number, group in enumerate(groups):
        chosen.append(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if rows and (size >= PIECE_BYTES or number == len(groups) - 1):
            yield partial(_parquet, file, chosen, first_row)
            chosen, first_row, rows, size = [], first_row + rows, 0, 0


def _parquet(file: Location, groups: list[int], first_row: int, wanted: Wanted, most: int | None) -> Rows:
    with open_parquet(file) as parquet:
        available = parquet.schema_arrow.names
        names = list(filter(wanted, available))
        if most:
            table = pa.Table.from_batches([next(parquet.iter_batches(most, groups, names))])
        else:
            table = parquet.read_row_groups(groups, names)
    return Rows(table, file, range(first_row, first_row + len(table)), available)


def _npz(file: Location, wanted: Wanted, most: int | None) -> Rows:
    with file.open() as stream:
        refuse_lfs_pointer(file, stream.read(64))
        stream.seek(0)
        try:
            archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
            arrays = {name: np.atleast_1d(archive[name]) for name in archive.files if wanted(name)}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise JobError(f"{file} cannot be read ({error}). Write it with numpy.savez, from plain arrays.") from None
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{len(values)} in {name}" for name, values in arrays.items())
        raise JobError(f"{file} has arrays of different lengths: {lengths}. Give each a row per sample.")
    table = pa.table({name: from_array(values[:most]) for name, values in arrays.items()})
    return Rows(table, file, range(len(table)), archive.files)


def _json_slabs(file: Location) -> Iterator[RowReader]:
    """Plain UTF-8 with an object to a line is cut at line ends. Any other file is one slab."""
    with file.open() as stream:
        start = stream.read(4096)
        refuse_lfs_pointer(file, start)
        if not start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b'{"') or stream.size() <= PIECE_BYTES:
            yield partial(_json, file, None, 0, 1)
            return
        stream.seek(0)
        lines, offset, row, line = io.BufferedReader(stream), 0, 0, 1
        while chunk := lines.read(PIECE_BYTES):
            chunk += b"" if chunk.endswith(b"\n") else lines.readline(MAX_ROW_BYTES)
            if len(chunk) == PIECE_BYTES + MAX_ROW_BYTES:
                at = line + chunk.count(b"\n", 0, PIECE_BYTES)
                raise JobError(f"{file}, line {at}, is over {MAX_ROW_BYTES >> 20:,} MiB. Put one row on each line.")
            size, rows = len(chunk), sum(bool(each.strip()) for each in chunk.split(b"\n"))
            if rows:
                yield partial(_json, file, (size, offset), row, line)
            offset, row, line = offset + size, row + rows, line + chunk.count(b"\n")


def _json(file: Location, span: tuple[int, int] | None, row: int, line: int, wanted: Wanted, most: int | None) -> Rows:
    with file.open() as stream:
        data = stream.read_at(*span) if span else stream.read()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"{file} is a damaged gzip file ({error}). Download or write it again.") from None
    except UnicodeError as error:
        line += data[: getattr(error, "start", 0)].count(b"\n")
        raise JobError(f"{file}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    records: list[dict[str, Any]] = []
    numbers = []
    for record, at in _objects(text.replace("\r\n", "\n").replace("\r", "\n"), file, row, line):
        numbers.append(f"{row + len(records)} (line {at})")
        records.append(record)
        if len(records) == most:
            break
    return from_records(records, wanted, file, numbers)


def _objects(text: str, file: Location, row: int, line: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Each object and its line. They may span lines, be parted by commas, or stand in one array."""
    decoder, position = json.JSONDecoder(), 0
    if (bare := text.strip()).startswith("[") and bare[1:].lstrip().startswith("{") and bare.endswith("]"):
        text = text.replace("[", " ", 1)[: text.rindex("]")]
    while True:
        start = position
        while start < len(text) and text[start] in " \t\n,\ufeff\x1a\x1e":
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            record, position = decoder.raw_decode(text, start)
            problem = None if isinstance(record, dict) else "it is not a JSON object"
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', error)})"
        if problem:
            raise JobError(f"{file}, row {row} (line {line}): {problem}. Repair or remove that row.")
        yield record, line
        row, line = row + 1, line + text.count("\n", start, position)
