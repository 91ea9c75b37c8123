"""A node's cache of converted shards. All its processes share it, and the least recently used shard goes first.

Each entry is a folder with a file called `claim`, which says how many bytes the entry may take. A process locks that
file exclusively while it fills the entry, and shared while it reads it. Only an entry that nobody has locked is
evicted. Bytes are claimed before they are written, so the limit also holds in the middle of a download, and after a
process has been killed.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from raytrain_app.data.store_copies import node_cache
from raytrain_app.errors import JobError
from raytrain_app.utils.file_locks import locked

T = TypeVar("T")
# A file or a folder takes a whole number of the disk's blocks.
BLOCK_BYTES = 4096
_CLAIM_FILE = "claim"
# This holds the sum of all claims. It is raised before a claim is and lowered after, so a kill can only leave it high.
_TOTAL_FILE = "total"
# The cache leaves this much of a disk free, whatever its limit.
_SPARE_DISK_BYTES = 256 << 20
_RETRY_S = 0.1

# This is set when the process exits, so that a shard which was only being fetched ahead is given up.
exiting = threading.Event()


class _NoRoom(Exception):
    """The room is taken by entries that are in use."""


class Filler(NamedTuple, Generic[T]):
    """How one entry is made and read."""

    key: str
    # The entry is expected to take this much while it is being filled.
    expected_bytes: int
    fill: Callable[["Workspace"], None]
    # This returns None unless the folder holds a whole entry.
    load: Callable[[Path], T | None]


class Workspace:
    """The folder of an entry that is being filled. Whoever writes there calls `reserve` first."""

    def __init__(self, folder: Path, claim: Callable[[int], None], claimed_bytes: int) -> None:
        self.folder = folder
        # The folder and its claim take a block each.
        self.used_bytes = 2 * BLOCK_BYTES
        self._claim = claim
        self._claimed_bytes = claimed_bytes

    def reserve(self, size: int) -> None:
        if exiting.is_set():
            raise SystemExit
        self.used_bytes += size
        if self.used_bytes > self._claimed_bytes:
            self._claim(self.used_bytes)
            self._claimed_bytes = self.used_bytes


@dataclass(frozen=True)
class ShardCache:
    limit_bytes: int
    # The node fills at most this many entries at once, since each needs room for its download too.
    slots: int = 1

    @property
    def folder(self) -> Path:
        return node_cache().with_name("shards")

    @property
    def usable_bytes(self) -> int:
        """The rest of the limit is for the cache's own folders and files."""
        return self.limit_bytes - max(4 * BLOCK_BYTES, self.limit_bytes // 1000)

    @contextmanager
    def open(self, filler: Filler[T]) -> Iterator[T]:
        """Yields an entry, after filling it if need be. It cannot be evicted meanwhile, so hold only one at a time."""
        folder = self.folder / filler.key
        while True:
            with locked(folder / _CLAIM_FILE, shared=True) as claim:
                if (entry := filler.load(folder)) is not None:
                    _mark_used(claim)
                    yield entry
                    return
            if not self.fill(filler):
                time.sleep(_RETRY_S / 10)

    def fill(self, filler: Filler[T]) -> bool:
        """Makes sure of an entry. It returns False at once if another process is using or filling it."""
        folder = self.folder / filler.key
        with ExitStack() as stack:
            try:
                claim = stack.enter_context(locked(folder / _CLAIM_FILE, wait=False))
            except BlockingIOError:
                return False
            if filler.load(folder) is None:
                stack.enter_context(self._slot())
                self._fill_locked(filler, folder, claim)
            _mark_used(claim)
        return True

    def _fill_locked(self, filler: Filler[T], folder: Path, claim: int) -> None:
        """A process that finds no room gives back all that it holds before it waits, so that two cannot deadlock."""
        self._give_back(folder, claim)
        wanted_bytes = max(0, min(filler.expected_bytes, self.usable_bytes))
        while True:
            workspace = Workspace(folder, partial(self._claim, claim), claimed_bytes=wanted_bytes)
            try:
                self._claim(claim, wanted_bytes)
                filler.fill(workspace)
                self._claim(claim, bytes_on_disk(folder))
                return
            except BaseException as error:
                self._give_back(folder, claim)
                if not isinstance(error, _NoRoom):
                    raise
            wanted_bytes = max(wanted_bytes, workspace.used_bytes)
            time.sleep(_RETRY_S)

    def _give_back(self, folder: Path, claim: int) -> None:
        _empty(folder)
        self._claim(claim, 0)

    def _slot(self) -> ExitStack:
        stack = ExitStack()
        while True:
            for number in range(self.slots):
                with suppress(BlockingIOError):
                    stack.enter_context(locked(self.folder / ".slots" / str(number), wait=False))
                    return stack
            time.sleep(_RETRY_S / 10)

    def _claim(self, claim: int, size: int) -> None:
        """Sets what an entry may take, after evicting as many others as that needs."""
        with locked(self.folder / _TOTAL_FILE) as total_file:
            own_bytes = _read_number(claim)
            total_bytes = _read_number(total_file)
            if size <= own_bytes:
                _write_number(claim, size)
                _write_number(total_file, max(0, total_bytes - own_bytes + size))
                return
            # This is what the entries may take together. What is claimed and not yet written counts as on the disk.
            disk_bytes = total_bytes + shutil.disk_usage(self.folder).free - _SPARE_DISK_BYTES
            self._check_fits(size, disk_bytes)
            room_for_others = min(self.usable_bytes, disk_bytes) - size
            if total_bytes - own_bytes > room_for_others:
                total_bytes = self._evict(target_bytes=room_for_others + own_bytes)
                _write_number(total_file, total_bytes)
            if total_bytes - own_bytes > room_for_others:
                raise _NoRoom
            _write_number(total_file, total_bytes - own_bytes + size)
            _write_number(claim, size)

    def _check_fits(self, size: int, disk_bytes: int) -> None:
        problem = f"A shard needs at least {size / 1e9:.3g} GB while it is converted"
        if size > self.usable_bytes:
            raise JobError(
                f"{problem}, and data.local_cache_gb is {self.limit_bytes / 1e9:g}. Raise it, or write smaller files."
            )
        if size > disk_bytes:
            raise JobError(f"{problem}, and the disk of {self.folder} is full. Free it, or move XDG_CACHE_HOME.")

    def _evict(self, target_bytes: int) -> int:
        """Deletes unused entries, the oldest first, until the claims add up to the target. Returns their sum."""
        claims = []
        for path in self.folder.glob(f"*/{_CLAIM_FILE}"):
            with suppress(FileNotFoundError):
                claims.append((path.stat().st_mtime_ns, int(path.read_bytes() or 0), path))
        total_bytes = sum(size for _, size, _ in claims)
        for _, size, path in sorted(claims):
            if total_bytes <= target_bytes:
                break
            with suppress(BlockingIOError), locked(path, wait=False):
                _empty(path.parent)
                path.unlink()
                total_bytes -= size
                # Another process may have begun the entry again.
                with suppress(OSError):
                    path.parent.rmdir()
        return total_bytes


def _mark_used(claim: int) -> None:
    # The time is given, because the file system's own clock is too coarse to order the entries.
    now = time.time_ns()
    os.utime(claim, ns=(now, now))


def _read_number(descriptor: int) -> int:
    return int(os.pread(descriptor, 20, 0) or 0)


def _write_number(descriptor: int, number: int) -> None:
    if number:
        os.pwrite(descriptor, b"%20d" % number, 0)
    else:
        # An empty file takes no room, so neither does an entry that is waiting for some.
        os.ftruncate(descriptor, 0)


def _empty(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _CLAIM_FILE:
            path.unlink()


def bytes_on_disk(folder: Path) -> int:
    sizes = [path.stat().st_size for path in [folder, *folder.rglob("*")]]
    return sum(-(-size // BLOCK_BYTES) * BLOCK_BYTES for size in sizes)
