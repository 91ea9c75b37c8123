"""The errors for rows that are too large."""

from collections.abc import Iterator
from contextlib import contextmanager

from raytrain_app.data.formats.reader import MAX_ROW_BYTES
from raytrain_app.errors import JobError


def check_row_bytes(row_bytes: int, origin: object) -> None:
    if row_bytes > MAX_ROW_BYTES:
        raise JobError(
            f"A row of {origin} takes {row_bytes >> 20:,} MiB, over the limit of {MAX_ROW_BYTES >> 20:,}. Split it."
        )


@contextmanager
def explain_memory_errors(origin: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise JobError(
            f"Reading {origin} ran out of memory. Write smaller files, row groups or rows, or allow more memory."
        ) from None
