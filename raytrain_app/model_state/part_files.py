"""Writes a rank's part of some tensors to safetensors files, which `part_reader.py` puts together again.

A file holds whole tensors, or ranges of their rows, under the tensors' own names. For each such range, the file's
metadata gives the first row and the whole tensor's number of rows. Every block of a file has a checksum of its own, so
a reader can verify any rows without reading the rest.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from raytrain_app.model_state.shards import RowShard
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_writing import write_tensors

# Only a single row that is larger than this makes a larger file.
FILE_BYTES = 256 << 20
BLOCK_BYTES = 1 << 20
# A block's checksum is this many hexadecimal digits of its SHA-256.
CHECKSUM_DIGITS = 16
ROWS_KEY = "rows"

Piece = Tensor | RowShard


class PartFile(NamedTuple):
    """What a reader must know in order to verify a file."""

    size: int
    # These are the checksums of the file's blocks, one after another.
    checksums: str


class BlockChecksums:
    """Takes a file's bytes in order, and gives its `PartFile`."""

    def __init__(self) -> None:
        self._size = 0
        self._finished: list[str] = []
        self._current = hashlib.sha256()

    def update(self, data: memoryview) -> None:
        while data:
            count = min(len(data), BLOCK_BYTES - self._size % BLOCK_BYTES)
            self._current.update(data[:count])
            self._size += count
            data = data[count:]
            if not self._size % BLOCK_BYTES:
                self._finished.append(self._current.hexdigest()[:CHECKSUM_DIGITS])
                self._current = hashlib.sha256()

    def result(self) -> PartFile:
        last = self._current.hexdigest()[:CHECKSUM_DIGITS] if self._size % BLOCK_BYTES else ""
        return PartFile(self._size, "".join(self._finished) + last)


def values_of(piece: Piece) -> Tensor:
    return piece.local if isinstance(piece, RowShard) else piece


def rows_of(piece: Piece, start: int, stop: int) -> RowShard:
    """Returns a view of some of a piece's rows, which are counted from its own first row."""
    first_row = piece.first_row if isinstance(piece, RowShard) else 0
    return RowShard(values_of(piece)[start:stop], piece.shape, first_row + start)


def write_part(
    folder: Location, rank: int, pieces: Mapping[str, Piece], before_each_file: Callable[[], None]
) -> dict[str, PartFile]:
    """Writes pieces that are on the host, and returns the files by name. `before_each_file` may raise to stop."""
    files = {}
    for number, contents in enumerate(_divide_into_files(pieces)):
        before_each_file()
        name = f"{part_prefix(rank)}-{number:05d}.safetensors"
        rows = {key: [each.first_row, each.shape[0]] for key, each in contents.items() if isinstance(each, RowShard)}
        tensors = {key: values_of(piece) for key, piece in contents.items()}
        checksums = BlockChecksums()
        write_tensors(folder / name, tensors, on_bytes=checksums.update, metadata={ROWS_KEY: json.dumps(rows)})
        files[name] = checksums.result()
    return files


def part_prefix(rank: int) -> str:
    """Returns how the names of a rank's files begin."""
    return f"part-{rank:05d}"


@torch.no_grad()
def copy_pieces_to_host(pieces: Mapping[str, Piece]) -> dict[str, Piece]:
    copies: dict[str, Piece] = {}
    for name, piece in pieces.items():
        values = values_of(piece).to("cpu", copy=True, memory_format=torch.contiguous_format)
        copies[name] = RowShard(values, piece.shape, piece.first_row) if isinstance(piece, RowShard) else values
    return copies


def _divide_into_files(pieces: Mapping[str, Piece]) -> Iterator[dict[str, Piece]]:
    contents: dict[str, Piece] = {}
    room = FILE_BYTES
    for name, whole in pieces.items():
        for piece in _cut_to_size(whole):
            size = values_of(piece).nbytes
            if contents and (size > room or name in contents):
                yield contents
                contents = {}
                room = FILE_BYTES
            contents[name] = piece
            room -= size
    if contents:
        yield contents


def _cut_to_size(piece: Piece) -> list[Piece]:
    values = values_of(piece)
    if values.nbytes <= FILE_BYTES or not values.dim():
        return [piece]
    rows_per_file = max(1, FILE_BYTES // values[0].nbytes)
    return [rows_of(piece, start, start + rows_per_file) for start in range(0, len(values), rows_per_file)]
