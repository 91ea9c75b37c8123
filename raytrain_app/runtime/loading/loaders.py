"""Supplies one worker's batches. They are the same whether Ray Data or the worker's own process loads them."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from raytrain_app.core.batch import Batch
from raytrain_app.core.crashes import CrashFindings
from raytrain_app.core.metrics import BATCHES_FROM_RAY_DATA, BATCHES_LOADED
from raytrain_app.data.plan import DataShard
from raytrain_app.data.stream import BatchStream
from raytrain_app.runtime.loading.feed import Feed, LoaderFailed
from raytrain_app.runtime.loading.pace import Pace
from raytrain_app.runtime.loading.placement import Placement
from raytrain_app.runtime.loading.pool import LoaderPool
from raytrain_app.runtime.loading.task import BlockLoader, UserCode, share_mixture

logger = logging.getLogger(__name__)

_MAX_CACHED_VALIDATION_BYTES = 256 << 20


class _Block(NamedTuple):
    samples: Batch
    start: int
    stop: int
    is_from_ray_data: bool


class Loaders:
    """Creating one starts Ray Data in the background, so that it is ready when the model is.

    `whole_run` is the job's training batches, from the first step and for one rank. `cpus` are those that the worker
    has reserved, and `loaders` is `scaling.loaders`.
    """

    def __init__(self, whole_run: BatchStream, code: UserCode, *, cpus: int, loaders: int | None) -> None:
        self._code_id = code.id
        self._training_pace = Pace()
        self._counts: Counter[str] = Counter()
        self._pool: LoaderPool | None = None
        if loaders == 0 or (loaders is None and whole_run.is_trivial):
            return
        self._shared_mixture = share_mixture(whole_run.mixture, code)
        # Each further node would download and convert every shard of a source that is read in place.
        uses_spare_nodes = loaders is not None or not whole_run.mixture.shuffles
        self._pool = LoaderPool(self._block_loader(whole_run), Placement(cpus, loaders, uses_spare_nodes))
        self.ready_loaders()

    def ready_loaders(self) -> int:
        """Returns how many of the first loaders have started. A run never waits for that."""
        return 0 if self._pool is None else len(self._pool.request(DataShard(), needed=None).slots)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.executor.close()

    def training_batches(self, stream: BatchStream) -> Iterator[Batch]:
        return self._batches(stream, self._training_pace, self._counts)

    def validation_batches(self, stream: BatchStream) -> Callable[[], Iterable[Batch]]:
        """Returns a function that gives the same batches on every call. A small set is loaded once and kept."""
        if stream.batch_bytes * (stream.stop - stream.start) <= _MAX_CACHED_VALIDATION_BYTES:
            return functools.cache(lambda: list(stream))
        return functools.partial(self._batches, stream, Pace(), Counter())

    def take_counts(self) -> dict[str, int]:
        """Returns how many training batches there have been since the last call, and how many Ray Data loaded."""
        counts = dict(self._counts)
        self._counts.clear()
        return counts

    def _block_loader(self, stream: BatchStream) -> BlockLoader:
        findings = CrashFindings(convicted=stream.mixture.watch.findings.convicted)
        return BlockLoader(self._code_id, self._shared_mixture, stream.plan, stream.shard, findings)

    def _batches(self, stream: BatchStream, pace: Pace, counts: Counter[str]) -> Iterator[Batch]:
        for block in self._blocks(stream, pace):
            for batch in stream.split(block.samples, block.start, block.stop):
                counts[BATCHES_LOADED] += 1
                counts[BATCHES_FROM_RAY_DATA] += block.is_from_ray_data
                handed_out_at = time.perf_counter()
                yield batch
                pace.record_step(time.perf_counter() - handed_out_at)

    def _blocks(self, stream: BatchStream, pace: Pace) -> Iterator[_Block]:
        """The first block comes before any feed, so that starting one does not hold up a recovery."""
        start = stream.start
        while start < stream.stop:
            own_block = _load_here(stream, start, stop=stream.stop, pace=pace)
            yield own_block
            start = own_block.stop
            # A rank whose shards are empty has nothing to load.
            if self._pool is None or not stream.batch_bytes:
                continue
            later_batches = replace(stream, start=start + min(pace.lead_batches(), stream.max_batches_ahead // 2))
            # The trainer drops its batches when the run regroups.
            with closing(Feed(later_batches, self._block_loader(stream), self._pool, pace)) as feed:
                while feed.has_more and (block := _next_block(stream, start, feed, pace)):
                    yield block
                    start = block.stop


def _next_block(stream: BatchStream, start: int, feed: Feed, pace: Pace) -> _Block | None:
    """Returns None if the feed has failed."""
    if start < feed.next_batch:
        return _load_here(stream, start, stop=feed.next_batch, pace=pace)
    try:
        loaded = feed.take()
    except LoaderFailed as failure:
        # An error in the data or in the user's code is raised again when this process loads the same block.
        logger.warning("This worker loads its own batches for a while. %s", failure)
        return None
    pace.record_load(feed.next_batch - start, loaded.seconds)
    return _Block(loaded.samples, start, feed.next_batch, is_from_ray_data=True)


def _load_here(stream: BatchStream, start: int, *, stop: int, pace: Pace) -> _Block:
    """Loads a short block in this process. It ends at `stop` or before."""
    stop = min(stop, start + pace.own_block_batches(), start + stream.max_own_block_batches)
    began_at = time.perf_counter()
    samples = stream.load(start, stop)
    pace.record_load(stop - start, time.perf_counter() - began_at)
    return _Block(samples, start, stop, is_from_ray_data=False)
