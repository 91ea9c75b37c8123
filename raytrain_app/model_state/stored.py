"""A tensor that is still in a file, and the functions by which a `load_state_dict` takes its values.

A state dict that is being loaded may have a `StoredTensor` wherever `state_dict()` gave a tensor or a `RowShard`. It
stands for the whole tensor, however the run that saved it was divided. Each rank reads only the rows that it needs.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain_app.model_state.shards import RowShard, is_sharded, own_rows, rows_of_rank
from raytrain_app.model_state.slots import overwrite, without_repeats

# A load holds about this much of a tensor on the host at a time.
CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class StoredTensor:
    """A dense tensor whose values are read when they are asked for. A read may raise if the storage fails."""

    shape: torch.Size
    dtype: torch.dtype
    # This returns a new vector on the host, with the elements from a start to a stop in row-major order.
    read_elements: Callable[[int, int], Tensor]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def read(self, rows: slice | None = None) -> Tensor:
        """Returns a new tensor on the host, with these consecutive rows or with all values."""
        if rows is None:
            return self.read_elements(0, self.shape.numel()).view(self.shape)
        start, stop, _ = rows.indices(self.shape[0])
        row_count = max(0, stop - start)
        row_size = math.prod(self.shape[1:])
        return self.read_elements(start * row_size, (start + row_count) * row_size).view(row_count, *self.shape[1:])


# A state that never left memory has plain tensors. It has a RowShard only if it is this rank's own state.
Loadable = Tensor | StoredTensor | RowShard


def as_entry(tensor: Tensor) -> Tensor | RowShard:
    """Returns a live tensor as a state dict holds it, and as `load_into` takes it. A DTensor gives this rank's rows."""
    if not is_sharded(tensor):
        return tensor.detach()
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    rows = rows_of_rank(tensor.shape[0], mesh.get_coordinate()[-1], mesh.size(-1))
    return RowShard(own_rows(tensor), tensor.shape, rows.start)


def read_whole(source: Loadable) -> Tensor:
    """Returns all values. A plain tensor is returned as it is, so a caller that keeps the result must copy it."""
    if isinstance(source, RowShard):
        raise TypeError("One rank's rows cannot be read as a whole tensor.")
    return source.read() if isinstance(source, StoredTensor) else source


@torch.no_grad()
def load_into(target: Tensor | RowShard, source: Loadable) -> None:
    """Overwrites a tensor, or a rank's rows of one, in place. The values are cast to the target's type."""
    if target.shape != source.shape:
        raise ValueError(f"A tensor of shape {list(source.shape)} cannot be loaded into one of {list(target.shape)}.")
    local = target.local if isinstance(target, RowShard) else target
    first_row = target.first_row if isinstance(target, RowShard) else 0
    if isinstance(target, Tensor) and (isinstance(source, Tensor) or not target.dim()):
        overwrite(target, read_whole(source))
        return
    # An expanded tensor has fewer rows to write than it shows.
    local = without_repeats(local.data)
    for rows in row_chunks(len(local), math.prod(source.shape[1:]) * local.element_size()):
        overwrite(local[rows], _rows_of(source, slice(first_row + rows.start, first_row + rows.stop)))


def row_chunks(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Divides rows into ranges of about `CHUNK_BYTES`. A range has at least one row."""
    rows_per_chunk = max(1, CHUNK_BYTES // max(1, row_bytes))
    for start in range(0, row_count, rows_per_chunk):
        yield slice(start, min(row_count, start + rows_per_chunk))


def _rows_of(source: Loadable, rows: slice) -> Tensor:
    if isinstance(source, StoredTensor):
        return source.read(rows)
    if isinstance(source, Tensor):
        return source[rows]
    if rows.start < source.rows.start or rows.stop > source.rows.stop:
        raise ValueError(f"Rows {rows.start} to {rows.stop} are not among those of this rank.")
    return source.local[rows.start - source.first_row : rows.stop - source.first_row]
