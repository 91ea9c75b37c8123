"""A store that holds one block of rows in memory. Sources that are read in place pass their rows on in one."""

from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.store import RAGGED, Store, end_column, length_column


class MemoryStore(Store):
    """Has the columns that `write_store` would give the block. It has no location, so it cannot be pickled."""

    def __init__(self, block: Arrays) -> None:
        arrays: Arrays = {}
        labels: dict[str, list[str]] = {}
        for name, values in sorted(block.items()):
            if name.endswith(RAGGED):
                arrays |= _ragged_columns(name, values)
            elif values.dtype.kind in "OU":
                texts = values.tolist()
                code_by_text = {text: code for code, text in enumerate(dict.fromkeys(texts))}
                labels[name] = list(code_by_text)
                arrays[name] = np.array([code_by_text[text] for text in texts], np.int32)
            else:
                arrays[name] = values
        self.arrays = arrays
        self.manifest = {
            "rows": len(next(iter(block.values()))),
            "columns": [_describe_column(name, values) for name, values in arrays.items()],
            "labels": labels,
            "episode_starts": np.flatnonzero(np.diff(block.get("#episode", []), prepend=-1)).tolist(),
        }


def _ragged_columns(name: str, rows: np.ndarray) -> Arrays:
    lengths = np.array([len(row) for row in rows], np.int32)
    if isinstance(rows[0], bytes):
        flat = np.frombuffer(b"".join(rows), np.uint8)
    else:
        flat = np.concatenate([np.asarray(row, np.int32) for row in rows])
    return {length_column(name): lengths, end_column(name): np.cumsum(lengths, dtype=np.int64), name: flat}


def _describe_column(name: str, values: np.ndarray) -> dict[str, Any]:
    return {
        "name": name,
        "dtype": values.dtype.name,
        "shape": values.shape[1:],
        "highest": int(values.max(initial=0)) if values.dtype == np.int32 else 0,
        "total": int(values.sum()) if values.dtype == bool else 0,
    }
