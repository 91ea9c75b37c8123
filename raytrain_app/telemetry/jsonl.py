"""Append-only JSON Lines files that can be taken back to a step."""

import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def append(path: Path, records: Sequence[Record]) -> None:
    """All of the records or none."""
    text = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records).encode()
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        try:
            while text:
                text = text[file.write(text) :]
        except OSError:
            file.truncate(end)
            raise


def read(path: Path) -> Iterator[Record]:
    if path.exists():
        with path.open("rb") as file:
            yield from parse(file)


def parse(lines: Iterable[bytes]) -> Iterator[Record]:
    """Passes over a line that a crash cut short."""
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue


class Follower:
    """Iterating gives the records written since the last time, or all of them if the file has been taken back."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._last = path, 0, b""

    def __iter__(self) -> Iterator[Record]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset, self._last = file.seek(0), b""
            for line in file:
                if line.endswith(b"\n"):
                    self._offset, self._last = self._offset + len(line), line
                    yield from parse([line])


def take_back(path: Path, undone: Callable[[Record], bool], lasting: Callable[[Record], bool]) -> None:
    """Removes the records at the end that are `undone`, but for `lasting` ones. The rest of the file is not read."""
    kept: list[Record] = []
    with path.open("a+b") as file:
        end = file.seek(0, os.SEEK_END)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if end else nullcontext(b"") as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                record = next(parse([text[start:end]]), None) if text[end - 1 : end] == b"\n" else None
                if record and lasting(record):
                    kept.insert(0, record)
                elif record and not undone(record):
                    break
                end = start
        file.truncate(end)
    append(path, kept)
