"""Reads WebDataset shards: tar files in which adjacent members with the same key make up one sample.

A member's key is its path up to the first dot of its name, and the rest is its extension. `_column_name` says which
column a member gives. It can also be asked for by its extension.
"""

import io
import itertools
import json
import sys
import tarfile
import tokenize
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.data.formats.parquet import LFS_HEADER_BYTES, refuse_lfs_pointer
from raytrain_app.data.formats.ranges import RangeReader
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, RowReader, Rows, rows_from_records
from raytrain_app.data.formats.suffixes import IMAGE_SUFFIXES
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# A shard up to this size gets one reader. A larger one is first read through, to find where it can be cut.
WHOLE_SHARD_BYTES = 256 << 20

_FIRST_ROWS = 64
_BUFFER_BYTES = 1 << 20
_TEXT_TYPES = ("txt", "text", "caption", "transcript")
_CLASS_TYPES = ("cls", "cls2", "class", "index", "inx", "id")
_PICKLE_TYPES = ("pkl", "pickle", "pyd", "pt", "pth")
_JSON_PREFIX = "json."
_ADJACENCY = "A sample's files must have one name up to the first dot, and be adjacent, as with `tar --sort=name`"
_DECODING_ERRORS = (ValueError, EOFError, RecursionError, SyntaxError, tokenize.TokenError)


@dataclass(frozen=True)
class _Segment:
    """The place in a shard at which a sample starts."""

    file: Location
    offset: int = 0
    first_row: int = 0


class _Fault(NamedTuple):
    problem: str


@dataclass
class _Sample:
    key: str
    # This is where its first member starts in the file.
    offset: int
    # The keys are the members' extensions. A member whose content was not asked for is None.
    members: dict[str, bytes | None] = field(default_factory=dict)


def shard_row_readers(file: Location) -> Iterator[RowReader]:
    """Divides a shard into readers. A compressed one cannot be cut."""
    if _is_compressed(file) or (file.info().size or 0) <= WHOLE_SHARD_BYTES:
        yield partial(_read_shard, file)
    else:
        yield from scanned_row_readers(file, WHOLE_SHARD_BYTES)


def scanned_row_readers(file: Location, bytes_per_reader: int) -> Iterator[RangeReader]:
    """Reads through a shard to divide it. A damaged one raises only after the readers of the samples before that."""
    segment = _Segment(file)
    rows = 0
    try:
        for sample in _samples(segment, _no_member, _BUFFER_BYTES):
            # The first reader is short, so that a source's first rows are had without reading far.
            is_full = sample.offset - segment.offset >= bytes_per_reader or (rows, segment.offset) == (_FIRST_ROWS, 0)
            if is_full and rows and not _is_compressed(file):
                yield _range_reader(segment, rows)
                segment = _Segment(file, sample.offset, first_row=segment.first_row + rows)
                rows = 0
            rows += 1
    except JobError:
        if rows:
            yield _range_reader(segment, rows)
        raise
    if rows:
        yield _range_reader(segment, rows)


def _range_reader(segment: _Segment, row_count: int) -> RangeReader:
    return RangeReader(partial(_read_range, segment), range(segment.first_row, segment.first_row + row_count))


def count_samples(file: Location) -> int:
    """Reads only the members' headers, unless the shard is compressed."""
    buffer_bytes = _BUFFER_BYTES if _is_compressed(file) else tarfile.BLOCKSIZE * 2
    return sum(1 for _ in _samples(_Segment(file), _no_member, buffer_bytes))


def _no_member(extension: str) -> bool:
    return False


def _is_compressed(file: Location) -> bool:
    return not file.name.lower().endswith(".tar")


def _read_shard(file: Location, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
    return _read_range(_Segment(file), range(sys.maxsize)[:max_rows], column_filter)


def _read_range(segment: _Segment, rows: range, column_filter: ColumnFilter) -> Rows:
    def reads_member(extension: str) -> bool:
        # The keys of a JSON member are columns too, and they are known only once it has been read.
        names = (extension, _column_name(extension, has_one_picture=True))
        return extension == "json" or any(map(column_filter, names))

    all_samples = _samples(segment, reads_member, _BUFFER_BYTES)
    samples = itertools.islice(all_samples, rows.start - segment.first_row, rows.stop - segment.first_row)
    records = []
    row_names = []
    all_names: dict[str, None] = {}
    for row, sample in enumerate(samples, start=rows.start):
        row_names.append(f"{row} ({sample.key})")
        records.append(_to_record(sample, column_filter, all_names))
    faults = {name: _take_faults(records, name) for name in _member_columns(records, column_filter)}
    plain = rows_from_records(records, column_filter, origin=segment.file, row_names=row_names)
    return replace(plain, all_column_names=list(all_names), faults=faults)


def _to_record(sample: _Sample, column_filter: ColumnFilter, all_names: dict[str, None]) -> dict[str, Any]:
    """Returns the decoded members that the filter asks for, and adds the names of all columns to `all_names`."""
    has_one_picture = sum(f".{extension}" in IMAGE_SUFFIXES for extension in sample.members) == 1
    record: dict[str, Any] = {}
    for extension, content in sample.members.items():
        name = _column_name(extension, has_one_picture)
        wanted_name = next(filter(column_filter, (name, extension)), None)
        value = None
        if content is not None and (wanted_name or extension == "json"):
            value = _decode(extension, content)
        if extension == "json" and isinstance(value, dict):
            keyed_values = {_JSON_PREFIX + key: item for key, item in value.items()}
            all_names |= dict.fromkeys(keyed_values)
            record |= keyed_values
            continue
        all_names[name] = None
        if wanted_name in record:
            value = _Fault(f"it has several members called {name}")
        if wanted_name or isinstance(value, _Fault):
            record[wanted_name or name] = value
    return record


def _member_columns(records: list[dict[str, Any]], column_filter: ColumnFilter) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if column_filter(name) and name not in LABEL_COLUMNS]


def _take_faults(records: list[dict[str, Any]], name: str) -> list[str]:
    """Returns each record's fault in a column, or "". A sound value stands in, so that the column keeps its type."""
    sound_values = (record[name] for record in records if name in record and not isinstance(record[name], _Fault))
    stand_in = next(sound_values, None)
    faults = []
    for record in records:
        if name.startswith(_JSON_PREFIX):
            # A key may be absent, as in JSON Lines. If the whole member is broken, that is the cause.
            value = record.get("json")
        else:
            value = record.get(name, _Fault(f"it has no member for {name}. {_ADJACENCY}"))
        faults.append(value.problem if isinstance(value, _Fault) else "")
        if faults[-1]:
            record[name] = stand_in
    return faults


def _column_name(extension: str, has_one_picture: bool) -> str:
    """`depth.png` gives the column `depth`, and `cls` gives `cls`. A sample's one picture is `image` in any format."""
    if has_one_picture and f".{extension}" in IMAGE_SUFFIXES:
        return "image"
    return extension.rpartition(".")[0] or extension


def _decode(extension: str, content: bytes) -> Any:
    """Pictures, and members of any unknown type, stay bytes. A member that cannot be used gives a `_Fault`."""
    kind = extension.rpartition(".")[2]
    if kind in _PICKLE_TYPES:
        return _Fault(f"its member {extension} is a pickle, which is never opened. Store it as npy or json")
    try:
        if kind in _TEXT_TYPES:
            return content.decode("utf-8-sig")
        if kind in _CLASS_TYPES:
            text = content.decode("utf-8-sig").strip()
            return int(text) if text.removeprefix("-").isdecimal() else text
        if kind == "json":
            return json.loads(content)
        if kind == "npy":
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except _DECODING_ERRORS as error:
        return _Fault(f"its member {extension} cannot be decoded ({error})")
    return content


def _samples(segment: _Segment, reads_member: ColumnFilter, buffer_bytes: int) -> Iterator[_Sample]:
    """Yields the samples from the segment's start to the shard's end."""
    sample = None
    with _open_archive(segment, buffer_bytes) as archive:
        while member := archive.next():
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, extension = name.partition(".")
            # This passes over folders, hidden files, and files without a type such as a README.
            if member.isdir() or not stem or not extension or stem.startswith("__"):
                continue
            key = folder + slash + stem
            if sample is None or key != sample.key:
                if sample is not None:
                    yield sample
                sample = _Sample(key, member.offset)
            extension = extension.lower()
            if extension in sample.members:
                raise JobError(f"{segment.file} has {member.name} twice. Give each sample a name of its own.")
            sample.members[extension] = _content(archive, member, segment.file) if reads_member(extension) else None
    if sample is not None:
        yield sample


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, file: Location) -> bytes:
    stream = archive.extractfile(member) if member.isfile() else None
    if stream is None:
        raise JobError(f"{member.name} in {file} is a link. Write the shard with `tar -h --hard-dereference`.")
    return stream.read()


@contextmanager
def _open_archive(segment: _Segment, buffer_bytes: int) -> Iterator[tarfile.TarFile]:
    """Yields the archive from the segment's start. Damage, also inside the `with` block, becomes a `JobError`."""
    file = segment.file
    mode: Any = "r|*" if _is_compressed(file) else "r:"
    with file.open() as raw, io.BufferedReader(raw, buffer_bytes) as stream:
        stream.seek(segment.offset)
        refuse_lfs_pointer(file, stream.peek(LFS_HEADER_BYTES))
        try:
            # With `ignore_zeros`, shards that were joined by `cat` are all read.
            with tarfile.open(fileobj=stream, mode=mode, tarinfo=_CheckedHeader, ignore_zeros=True) as archive:
                yield archive
        except (tarfile.TarError, zlib.error) as error:
            raise JobError(f"{file} is cut short or not a tar file ({error}). Download or write it again.") from None


class _CheckedHeader(tarfile.TarInfo):
    """By itself, `tarfile` takes a damaged or missing header for the end of the archive, and loses the rest."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        is_after_end_mark = getattr(archive, "is_after_end_mark", False)
        archive.is_after_end_mark = False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.is_after_end_mark = type(error).__name__ == "EOFHeaderError"
            is_at_end = type(error).__name__ == "EmptyHeaderError"
            if archive.is_after_end_mark or (is_after_end_mark and is_at_end):
                raise
            raise tarfile.ReadError("it has no end mark" if is_at_end else str(error)) from None
