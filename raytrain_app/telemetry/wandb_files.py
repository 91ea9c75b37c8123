"""Repairs the offline wandb files of starts that were killed.

wandb writes a block as soon as it is full, so such a file nearly always ends in the middle of a record. `wandb sync`
stops there, and uploads none of the later starts. If a file does not even name its run, it uploads nothing at all.

The files have LevelDB's log format. After a short header come blocks of chunks, and a record is one chunk or several.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from raytrain_app.utils.storage import Location

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
# A chunk's header holds a checksum, the chunk's length and its kind.
_CHUNK_HEADER = struct.Struct("<IHB")
# These kinds of chunk are a whole record, and the last part of one.
_KINDS_THAT_END_A_RECORD = (1, 4)


class _Record(NamedTuple):
    content: bytes
    end: int


def repair_offline_files(run_folder: Location) -> None:
    """Cuts each file back to its last whole record. It deletes one that was cut off before it named its run."""
    for folder in (run_folder / "wandb").children():
        if folder.name.startswith("offline-run-"):
            for file in folder.children():
                if file.name.endswith(".wandb") and not _ends_with_whole_record(file):
                    _repair(file)


def _ends_with_whole_record(file: Location) -> bool:
    """Reads only the last block, since the file may be large and in object storage."""
    with file.open() as stream:
        size = stream.size()
        if size <= _FILE_HEADER_BYTES:
            return False
        block_start = (size - 1) // _BLOCK_BYTES * _BLOCK_BYTES
        block = stream.read_at(size - block_start, block_start)
    records = _records(block, start=0 if block_start else _FILE_HEADER_BYTES)
    return any(record.end == len(block) for record in records)


def _repair(file: Location) -> None:
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data = file.read_bytes()
    names_its_run = False
    whole_length = 0
    for record in _records(data, start=_FILE_HEADER_BYTES):
        names_its_run = names_its_run or Record.FromString(record.content).HasField("run")
        whole_length = record.end
    if names_its_run:
        file.write_bytes(data[:whole_length])
    else:
        file.delete()


def _records(blocks: bytes, start: int) -> Iterator[_Record]:
    """Yields each record that ends within `blocks`."""
    position = start
    content = b""
    while position + _CHUNK_HEADER.size <= len(blocks):
        left_in_block = -position % _BLOCK_BYTES
        if 0 < left_in_block < _CHUNK_HEADER.size:
            position += left_in_block
            continue
        _, length, kind = _CHUNK_HEADER.unpack_from(blocks, position)
        chunk_start = position + _CHUNK_HEADER.size
        position = chunk_start + length
        content += blocks[chunk_start:position]
        if kind in _KINDS_THAT_END_A_RECORD and position <= len(blocks):
            yield _Record(content, end=position)
            content = b""
