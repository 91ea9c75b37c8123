"""Append-only JSON Lines files that can be rolled back to an earlier step."""

import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def append(path: Path, records: Sequence[Record]) -> None:
    """Appends all of the records. If a write fails, it leaves the file as it was and raises."""
    lines = [json.dumps(record, allow_nan=False) + "\n" for record in records]
    unwritten = "".join(lines).encode()
    with path.open("ab", buffering=0) as file:
        original_size = file.tell()
        try:
            # An unbuffered write may take only some of the bytes.
            while unwritten:
                bytes_written = file.write(unwritten)
                unwritten = unwritten[bytes_written:]
        except OSError:
            file.truncate(original_size)
            raise


def read(path: Path) -> Iterator[Record]:
    """Yields the file's records. A missing file has none."""
    if path.exists():
        with path.open("rb") as file:
            yield from parse(file)


def parse(lines: Iterable[bytes]) -> Iterator[Record]:
    """Yields a record for each line. It skips a line that is not JSON, since a crash can cut a line short."""
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue


class Follower:
    """Follows a file that another process writes, as `tail -f` does.

    Each iteration yields the records that were written since the one before. If the file has been rolled back
    meanwhile, it yields all of the records again.
    """

    def __init__(self, path: Path) -> None:
        # This counts the rollbacks that have been noticed.
        self.rollbacks = 0
        self._path = path
        self._offset = 0
        self._last_line = b""

    def __iter__(self) -> Iterator[Record]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            was_rolled_back = file.read(len(self._last_line)) != self._last_line
            if was_rolled_back:
                self.rollbacks += 1
                file.seek(0)
                self._offset = 0
                self._last_line = b""
            for line in file:
                # A line without a newline is still being written, so it is left for the next iteration.
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    self._last_line = line
                    yield from parse([line])


def roll_back(
    path: Path, is_undone: Callable[[Record], bool], is_permanent: Callable[[Record], bool] = lambda record: False
) -> None:
    """Removes the undone records from the end of the file, and any damaged lines among them.

    It reads backwards and stops at the first record that is neither undone nor permanent, so the rest of the file is
    not read. The permanent records that it passes on the way are kept.
    """
    permanent_records: list[Record] = []
    with path.open("a+b") as file:
        end = file.seek(0, os.SEEK_END)
        # An empty file cannot be mapped.
        mapping = mmap.mmap(file.fileno(), length=0, access=mmap.ACCESS_READ) if end else nullcontext(b"")
        with mapping as contents:
            while end:
                start = contents.rfind(b"\n", 0, end - 1) + 1
                record = _parse_complete_line(contents[start:end])
                if record and is_permanent(record):
                    permanent_records.insert(0, record)
                elif record and not is_undone(record):
                    break
                end = start
        file.truncate(end)
    append(path, permanent_records)


def _parse_complete_line(line: bytes) -> Record | None:
    """Returns None if the line lacks its newline or is not JSON."""
    if not line.endswith(b"\n"):
        return None
    return next(parse([line]), None)
