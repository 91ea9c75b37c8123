"""Append-only JSON Lines files that can be taken back to a step."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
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


def keep_only(path: Path, wanted: Callable[[Record], bool]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in read(path) if wanted(record))
    partial.replace(path)
