"""Decides which rank writes which rows of a state.

A rank writes its own rows of each sharded tensor. The tensors that all ranks hold are laid end to end and cut into
equal parts. Rank 0 writes the small ones, and any that the ranks do not hold alike, as with a module's cache.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from raytrain_app.model_state.part_files import Piece, rows_of, values_of
from raytrain_app.model_state.shards import RowShard

# Rank 0 writes an unsharded state of up to this size alone and to one file. Dividing it would only add to the pause.
SMALL_STATE_BYTES = 32 << 20
MIN_DIVIDED_BYTES = 64 << 10


class Holdings(NamedTuple):
    """What a rank tells the others about its tensors."""

    # These are the layouts of the whole tensors that are worth dividing.
    divisible: dict[str, tuple[torch.Size, torch.dtype]]
    # These are the sizes of its own rows of the sharded tensors, and of all of those tensors.
    own_shard_bytes: int
    all_shard_bytes: int


def has_shards(pieces: Mapping[str, Piece]) -> bool:
    return any(isinstance(piece, RowShard) for piece in pieces.values())


def size_of(pieces: Mapping[str, Piece]) -> int:
    return sum(values_of(piece).nbytes for piece in pieces.values())


def is_small(pieces: Mapping[str, Piece]) -> bool:
    return not has_shards(pieces) and size_of(pieces) <= SMALL_STATE_BYTES


def holdings_of(pieces: Mapping[str, Piece]) -> Holdings:
    shards = [piece for piece in pieces.values() if isinstance(piece, RowShard)]
    divisible = {
        name: (piece.shape, piece.dtype)
        for name, piece in pieces.items()
        if not isinstance(piece, RowShard) and piece.dim() and piece.nbytes >= MIN_DIVIDED_BYTES
    }
    return Holdings(
        divisible,
        own_shard_bytes=sum(shard.local.nbytes for shard in shards),
        all_shard_bytes=sum(shard.shape.numel() * shard.local.itemsize for shard in shards),
    )


def hold_every_row(holdings: Sequence[Holdings]) -> bool:
    """Returns whether these ranks together have all rows of the sharded tensors."""
    held_bytes = sum(each.own_shard_bytes for each in holdings)
    return all(each.all_shard_bytes == held_bytes for each in holdings)


def own_part(pieces: Mapping[str, Piece], holdings: Sequence[Holdings], rank: int) -> dict[str, Piece]:
    """Returns views of what this rank writes. `holdings` are those of all ranks."""
    divided_rows = _divide(holdings, rank)
    part: dict[str, Piece] = {}
    for name, piece in pieces.items():
        if name in divided_rows:
            piece = rows_of(piece, divided_rows[name].start, divided_rows[name].stop)
        if not piece.shape.numel():
            piece = values_of(piece).new_empty(piece.shape)
        if len(piece.local) if isinstance(piece, RowShard) else rank == 0:
            part[name] = piece
    return part


def _divide(holdings: Sequence[Holdings], rank: int) -> dict[str, range]:
    """Returns this rank's rows of each tensor that is divided. A row goes to the rank in whose part it begins."""
    layouts = {
        name: layout
        for name, layout in holdings[0].divisible.items()
        if all(each.divisible.get(name) == layout for each in holdings)
    }
    total_bytes = sum(shape.numel() * dtype.itemsize for shape, dtype in layouts.values())
    part_bytes = math.ceil(total_bytes / len(holdings))
    rows = {}
    offset = 0
    for name, (shape, dtype) in layouts.items():
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        start, stop = (-((offset - each * part_bytes) // row_bytes) for each in (rank, rank + 1))
        rows[name] = range(shape[0])[max(0, start) : max(0, stop)]
        offset += shape[0] * row_bytes
    return rows
