"""Moves a store's files between object storage and a node's disk, in bounded memory.

In object storage, a large column is kept as several objects, `n.bin.0`, `n.bin.1` and so on. That is no part of the
manifest, so the store's name is the same. On a local disk, each column is one file.
"""

import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raytrain_app.errors import JobError
from raytrain_app.utils.file_locks import locked
from raytrain_app.utils.outage import retry_reading, run_detached
from raytrain_app.utils.partial_files import PARTIAL_FILES, delete_abandoned, open_atomically
from raytrain_app.utils.storage import Location

# S3 copies an object of up to 5 GiB in one request, and Arrow can upload one of up to 98 GB.
_MAX_OBJECT_BYTES = 1 << 30
# A download has this many requests of this size under way.
_REQUESTS = 8
_REQUEST_BYTES = 8 << 20
TOO_LARGE_ADVICE = "Set `cache: false` on the largest source, so that it is read in place through a bounded cache"


class StoredFile(NamedTuple):
    """A column's file, as the manifest describes it."""

    name: str
    size: int
    sha256: str


def file_sizes(folder: Location) -> dict[str, int]:
    return {info.base_name: info.size for info in folder.infos(recursive=False) if info.is_file}


def objects_of(file: StoredFile, sizes: Mapping[str, int]) -> list[str]:
    """Names the objects that make up the file, given those of its folder, or none if any is missing."""
    if sizes.get(file.name) == file.size:
        return [file.name]
    names: list[str] = []
    total = 0
    while total < file.size and (name := f"{file.name}.{len(names)}") in sizes:
        names.append(name)
        total += sizes[name]
    return names if total == file.size else []


def upload(folder: Location, files: Sequence[StoredFile], target: Location) -> None:
    for file in files:
        if file.size <= _MAX_OBJECT_BYTES:
            (folder / file.name).copy_to(target / file.name)
            continue
        for number, start in enumerate(range(0, file.size, _MAX_OBJECT_BYTES)):
            span = range(start, min(start + _MAX_OBJECT_BYTES, file.size))
            (folder / file.name).copy_to(target / f"{file.name}.{number}", span)


def download(store: Location, files: Sequence[StoredFile], folder: Path, timeout_s: float) -> None:
    """Fetches the files that the folder lacks. Any other process of this node that needs them waits for this one."""
    with locked(folder.parent / ".locks" / folder.name):
        delete_abandoned(folder, [PARTIAL_FILES])
        local_sizes = file_sizes(Location.of(folder))
        missing = [file for file in files if local_sizes.get(file.name) != file.size]
        if not missing:
            return
        _check_free_space(store, sum(file.size for file in missing), folder.parent)
        sizes = retry_reading(partial(file_sizes, store), timeout_s=timeout_s, what=store)
        for file in missing:
            digest = hashlib.sha256()
            with open_atomically(folder / file.name) as target:
                for name in objects_of(file, sizes):
                    for chunk in read_chunks(store / name, range(sizes[name]), timeout_s):
                        digest.update(chunk)
                        target.write(chunk)
                if digest.hexdigest() != file.sha256:
                    raise JobError(
                        f"The prepared data in {store} is damaged. Delete that folder and run the job again."
                    )


def read_chunks(file: Location, span: range, timeout_s: float) -> Iterator[bytes]:
    """Yields these bytes of a file in order. Several requests run side by side, and each is repeated if it fails."""
    with retry_reading(partial(file.filesystem.open_input_file, file.path), timeout_s=timeout_s, what=file) as stream:
        pending: deque[Future[bytes]] = deque()
        for start in range(span.start, span.stop, _REQUEST_BYTES):
            read = partial(stream.read_at, min(_REQUEST_BYTES, span.stop - start), start)
            pending.append(run_detached(partial(retry_reading, read, timeout_s=timeout_s, what=file)))
            if len(pending) == _REQUESTS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def node_cache() -> Path:
    """Returns the folder in which this node keeps its copies of the stores that are in object storage."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "raytrain", "stores")


def _check_free_space(store: Location, needed_bytes: int, folder: Path) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise JobError(
            f"The prepared data in {store} needs {needed_bytes / 1e9:,.1f} GB on each node, and {folder} has "
            f"{free_bytes / 1e9:,.1f} GB free. {TOO_LARGE_ADVICE}, or set XDG_CACHE_HOME to a larger disk."
        )
