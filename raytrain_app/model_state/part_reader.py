"""Reads any rows of the tensors in the files of `part_files.py`. No byte is used unless its block is verified.

Storage that cannot be reached raises OSError. A file that is missing, cut short or altered raises DamagedTensors.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from raytrain_app.model_state.part_files import BLOCK_BYTES, CHECKSUM_DIGITS, ROWS_KEY, BlockChecksums, PartFile
from raytrain_app.model_state.stored import StoredTensor
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors, dtype_of
from raytrain_app.utils.tensor_writing import LENGTH_BYTES

_BLOCKS_PER_REQUEST = 8
# The next read of a file mostly begins in the block where the last one ended. That block is kept for this many files.
_MAX_KEPT_BLOCKS = 64


class Entry(NamedTuple):
    """Where a file holds a tensor, or some of its rows."""

    name: str
    dtype_code: str
    # This is the shape of the whole tensor.
    shape: tuple[int, ...]
    # These two count the whole tensor's elements in row-major order.
    start: int
    stop: int
    file_name: str
    byte_offset: int


class PartReader:
    """Reads the named files of one folder."""

    def __init__(self, folder: Location, files: Mapping[str, PartFile]) -> None:
        self._folder = folder
        self._files = files
        self._kept_blocks: dict[str, tuple[int, bytes]] = {}

    def read_entries(self, file_name: str) -> list[Entry]:
        """Reads a file's header."""
        length = int.from_bytes(b"".join(self._read(file_name, 0, LENGTH_BYTES)), "little")
        data_start = LENGTH_BYTES + length
        header = json.loads(b"".join(self._read(file_name, LENGTH_BYTES, data_start)))
        rows = json.loads(header.pop("__metadata__", {}).get(ROWS_KEY, "{}"))
        entries = []
        for name, stored in header.items():
            shape = tuple(stored["shape"])
            size = math.prod(shape)
            start = 0
            if name in rows:
                first_row, row_count = rows[name]
                shape = (row_count, *shape[1:])
                start = first_row * math.prod(shape[1:])
            byte_offset = data_start + stored["data_offsets"][0]
            entries.append(Entry(name, stored["dtype"], shape, start, start + size, file_name, byte_offset))
        return entries

    def verify(self, file_name: str) -> None:
        """Reads all of a file."""
        for _ in self._read(file_name, 0, self._files[file_name].size):
            pass

    def open_tensors(self, entries: list[Entry] | None = None) -> dict[str, StoredTensor]:
        """Returns the tensors that the entries of all files make up. Without `entries`, it reads those first."""
        if entries is None:
            entries = [entry for file_name in self._files for entry in self.read_entries(file_name)]
        entries_by_name: dict[str, list[Entry]] = {}
        for entry in entries:
            entries_by_name.setdefault(entry.name, []).append(entry)
        tensors = {}
        for name, pieces in entries_by_name.items():
            pieces.sort(key=lambda piece: (piece.start, piece.stop))
            if not _make_up_one_tensor(pieces):
                raise DamagedTensors(f"the files in {self._folder} do not hold each row of {name} once")
            dtype = dtype_of(pieces[0].dtype_code)
            tensors[name] = StoredTensor(torch.Size(pieces[0].shape), dtype, partial(self._read_elements, pieces))
        return tensors

    def _read_elements(self, pieces: list[Entry], start: int, stop: int) -> Tensor:
        elements = torch.empty(stop - start, dtype=dtype_of(pieces[0].dtype_code))
        if start == stop:
            return elements
        unfilled = elements.view(torch.uint8).numpy().data
        for piece in pieces:
            first_byte = piece.byte_offset + (max(start, piece.start) - piece.start) * elements.itemsize
            end_byte = piece.byte_offset + (min(stop, piece.stop) - piece.start) * elements.itemsize
            for data in self._read(piece.file_name, first_byte, end_byte):
                unfilled[: len(data)] = data
                unfilled = unfilled[len(data) :]
        if unfilled:
            raise IndexError(f"{pieces[0].name} has no elements from {start} to {stop}.")
        return elements

    def _read(self, file_name: str, start: int, stop: int) -> Iterator[memoryview]:
        """Yields these bytes of a file."""
        if start >= stop:
            return
        blocks = range(start // BLOCK_BYTES, math.ceil(stop / BLOCK_BYTES))
        for number, block in zip(blocks, self._read_blocks(file_name, blocks), strict=True):
            block_start = number * BLOCK_BYTES
            yield block[max(0, start - block_start) : stop - block_start]

    def _read_blocks(self, file_name: str, blocks: range) -> Iterator[memoryview]:
        kept_number, kept_block = self._kept_blocks.get(file_name, (None, b""))
        if kept_number == blocks.start:
            yield memoryview(kept_block)
            blocks = blocks[1:]
        if not blocks:
            return
        file = self._folder / file_name
        size, checksums = self._files[file_name]
        with _opened(file) as raw:
            if raw.size() != size:
                raise DamagedTensors(f"{file} has {raw.size():,} bytes, and should have {size:,}")
            for first in blocks[::_BLOCKS_PER_REQUEST]:
                numbers = range(first, min(blocks.stop, first + _BLOCKS_PER_REQUEST))
                data = memoryview(raw.read_at(len(numbers) * BLOCK_BYTES, first * BLOCK_BYTES))
                for number in numbers:
                    block = data[(number - first) * BLOCK_BYTES :][:BLOCK_BYTES]
                    expected = checksums[number * CHECKSUM_DIGITS : (number + 1) * CHECKSUM_DIGITS]
                    if hashlib.sha256(block).hexdigest()[:CHECKSUM_DIGITS] != expected:
                        raise DamagedTensors(f"{file} does not match its checksum")
                    yield block
        self._keep_block(file_name, blocks[-1], bytes(block))

    def _keep_block(self, file_name: str, number: int, block: bytes) -> None:
        self._kept_blocks.pop(file_name, None)
        if len(self._kept_blocks) == _MAX_KEPT_BLOCKS:
            del self._kept_blocks[next(iter(self._kept_blocks))]
        self._kept_blocks[file_name] = (number, block)


def checksum_blocks(file: Location, sha256: str) -> PartFile:
    """Verifies a file that has one checksum for all its bytes, and returns what a `PartReader` needs to read it."""
    digest = hashlib.sha256()
    checksums = BlockChecksums()
    with _opened(file) as raw:
        while data := raw.read(_BLOCKS_PER_REQUEST * BLOCK_BYTES):
            digest.update(data)
            checksums.update(memoryview(data))
    if digest.hexdigest() != sha256:
        raise DamagedTensors(f"{file} does not match its checksum")
    return checksums.result()


@contextmanager
def _opened(file: Location) -> Iterator[pa.NativeFile]:
    try:
        with file.open() as raw:
            yield raw
    except FileNotFoundError:
        raise DamagedTensors(f"{file} is missing") from None


def _make_up_one_tensor(pieces: list[Entry]) -> bool:
    """The pieces must be in order."""
    first = pieces[0]
    starts = [piece.start for piece in pieces]
    stops = [piece.stop for piece in pieces]
    are_alike = all(piece.shape == first.shape and piece.dtype_code == first.dtype_code for piece in pieces)
    return are_alike and [0, *stops] == [*starts, math.prod(first.shape)]
