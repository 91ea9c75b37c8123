"""Brings a source's shards into the node's cache, on demand and ahead of need, and remembers their numbers of rows."""

import atexit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from raytrain_app.data.streaming.converted import RECORD_NAME, ConvertedShard
from raytrain_app.data.streaming.shard_cache import Filler, ShardCache, Workspace, exiting
from raytrain_app.utils.outage import run_detached
from raytrain_app.utils.storage import Location

_EXIT_WAIT_S = 10.0
_under_way: set[Future[None]] = set()


class ShardConverter(Protocol):
    """Converts one source's shards, which are given by their numbers. It is pickled to every process that loads."""

    @property
    def key(self) -> str:
        """This changes whenever any converted shard would."""

    def name(self, shard: int) -> str:
        """Returns what messages call the shard."""

    def size(self, shard: int) -> int:
        """Returns a measure of the shard, to which the room that it takes is about proportional."""

    def convert(self, shard: int, workspace: Workspace) -> ConvertedShard: ...


@dataclass(frozen=True)
class ShardLoader:
    converter: ShardConverter
    cache: ShardCache
    # This folder in `data.cache` has an empty file for each shard that was counted, whose name is `SHARD-ROWS`. One
    # listing then gives them all, and any number of nodes can add to it.
    counts_folder: Location
    # While it is being converted, a shard takes this many bytes for each unit of its size.
    peak_bytes_per_size: float = 0.0

    def open(self, shard: int) -> AbstractContextManager[ConvertedShard]:
        return self.cache.open(self._filler(shard))

    def convert_afresh(self, shard: int, convert: Callable[[Workspace], ConvertedShard]) -> ConvertedShard:
        """Fills the shard's entry with `convert`, whether it exists or not. The result's stores may soon be evicted."""
        results = []

        def fill(workspace: Workspace) -> None:
            converted = convert(workspace)
            converted.save(workspace)
            results.append(converted)

        with self.cache.open(self._filler(shard)._replace(fill=fill, load=lambda folder: next(iter(results), None))):
            return results[0]

    def fetch(self, shards: Sequence[int]) -> None:
        """Converts the missing shards side by side. It passes over those on which another process is working."""
        folder = self.cache.folder
        missing = [shard for shard in shards if not (folder / self._filler(shard).key / RECORD_NAME).exists()]
        if len(missing) > 1:
            for future in self.fetch_ahead(missing):
                future.result()

    def fetch_ahead(self, shards: Sequence[int]) -> list[Future[None]]:
        """Returns at once. An error need not be looked at, because it comes again when the shard is opened."""
        remaining = iter(shards)

        def fill_remaining() -> None:
            for shard in remaining:
                self.cache.fill(self._filler(shard))

        futures = [run_detached(fill_remaining) for _ in range(min(len(shards), self.cache.slots))]
        for future in futures:
            _under_way.add(future)
            future.add_done_callback(_under_way.discard)
        return futures

    def count(self, shards: Sequence[int]) -> dict[int, int]:
        """Returns the rows of at least these shards. Those that nobody has counted yet are converted."""
        counts = self.remembered_counts()
        uncounted = [shard for shard in shards if shard not in counts]
        # The cache is sure to have room for this many.
        for start in range(0, len(uncounted), self.cache.slots):
            group = uncounted[start : start + self.cache.slots]
            self.fetch(group)
            for shard in group:
                with self.open(shard) as converted:
                    counts[shard] = converted.rows
                self.remember_counts({shard: counts[shard]})
        return counts

    def remembered_counts(self) -> dict[int, int]:
        """They only save work, so storage that is out of reach counts as empty."""
        counts = {}
        with suppress(OSError):
            for info in self.counts_folder.infos(recursive=False):
                shard, _, rows = info.base_name.partition("-")
                if shard.isdecimal() and rows.isdecimal():
                    counts[int(shard)] = int(rows)
        return counts

    def remember_counts(self, counts: Mapping[int, int]) -> None:
        with suppress(OSError):
            for shard, rows in counts.items():
                (self.counts_folder / f"{shard}-{rows}").write_bytes(b"")

    def _filler(self, shard: int) -> Filler[ConvertedShard]:
        return Filler(
            key=f"{self.converter.key}-{shard}",
            expected_bytes=round(self.converter.size(shard) * self.peak_bytes_per_size),
            fill=partial(self._fill, shard),
            load=ConvertedShard.load,
        )

    def _fill(self, shard: int, workspace: Workspace) -> None:
        self.converter.convert(shard, workspace).save(workspace)


@atexit.register
def _end_fetching() -> None:
    """A thread that is still inside Arrow or FFmpeg when the interpreter ends could abort the process."""
    exiting.set()
    wait(list(_under_way), timeout=_EXIT_WAIT_S)
