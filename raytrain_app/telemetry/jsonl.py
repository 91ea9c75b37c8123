"""Append-only JSON Lines files that can be taken back to a step."""

import json
from collections.abc import Callable, Iterator, Sequence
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
    """Passes over a line that a crash cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue


def keep_only(path: Path, wanted: Callable[[Record], bool]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in read(path) if wanted(record))
    partial.replace(path)
