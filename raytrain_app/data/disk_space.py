"""Stops the preparation of a source that will not fit on the disk, before it has filled that disk."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.store_copies import node_cache
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# A ragged row has a length and an end beside its values, and each of its token ids takes 4 bytes.
_RAGGED_ROW_BYTES = 12
_ID_BYTES = 4
# The size of the whole is judged once this many blocks have been read, and is trusted to within this factor.
_MIN_BLOCKS = 4
_MARGIN = 1.25


def stored_bytes(values: np.ndarray) -> int:
    """Returns at least what a block's column takes in a store. Text is stored as a code for each row."""
    if values.dtype.kind == "U":
        return _ID_BYTES * len(values)
    if values.dtype != object:
        return values.nbytes
    return sum(_RAGGED_ROW_BYTES + len(row) * (1 if isinstance(row, bytes | str) else _ID_BYTES) for row in values)


def while_it_fits(blocks: Iterable[Arrays], block_count: int, cache: Location, origin: object) -> Iterator[Arrays]:
    """Yields a source's blocks. The size of its files says little, since columns are left out and decompressed."""
    folder = Path(cache.path) if cache.is_local else node_cache()
    free_bytes = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    read_bytes = 0
    for count, block in enumerate(blocks, start=1):
        read_bytes += sum(map(stored_bytes, block.values()))
        expected_bytes = read_bytes * block_count / count
        if read_bytes > free_bytes or (count >= _MIN_BLOCKS and expected_bytes > _MARGIN * free_bytes):
            raise JobError(
                f"{origin} needs about {expected_bytes / 1e9:,.3g} GB once it is prepared, and {folder} has "
                f"{free_bytes / 1e9:,.3g} GB free. Set `cache: false` on this source, so that it is read in place."
            )
        yield block
