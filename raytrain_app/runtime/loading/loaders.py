"""Supplies one worker's batches. They are the same whether Ray Data or the worker's own process loads them."""

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import BATCHES_FROM_RAY_DATA, BATCHES_LOADED
from raytrain_app.data.stream import BatchStream
from raytrain_app.runtime.loading.feed import Feed, LoaderFailed, Order, run_orders
from raytrain_app.runtime.loading.pace import Pace
from raytrain_app.runtime.loading.placement import Placement
from raytrain_app.runtime.loading.task import BlockLoader, UserCode, share_mixture

logger = logging.getLogger(__name__)

_MAX_CACHED_VALIDATION_BYTES = 256 << 20
# After a failure on its own node, the worker loads its batches itself for this long. Each further one doubles that.
_FIRST_RETRY_S = 5.0
_MAX_RETRY_S = 600.0


class Loaders:
    """Creating one starts Ray Data in the background, so that it is ready when the model is.

    `whole_run` is the job's training batches, from the first step and for one rank. `cpus` are those that the worker
    has reserved, and `loaders` is `scaling.loaders`.
    """

    def __init__(self, whole_run: BatchStream, code: UserCode, *, cpus: int, loaders: int | None) -> None:
        self._code_id = code.id
        self._training_pace = Pace()
        self._counts: Counter[str] = Counter()
        self._is_warm = threading.Event()
        self._retry_at = 0.0
        self._retry_after_s = _FIRST_RETRY_S
        if loaders == 0 or (loaders is None and whole_run.is_trivial):
            return
        self._placement = Placement(cpus, loaders)
        self._shared_mixture = share_mixture(whole_run.mixture, code)
        threading.Thread(target=self._warm_up, args=(whole_run,), name="warm-up", daemon=True).start()

    def wait_until_ready(self, timeout_s: float) -> bool:
        """Returns whether Ray Data has started. A run never waits for that, and loads its own batches meanwhile."""
        return self._is_warm.wait(timeout_s)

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
        return BlockLoader(self._code_id, self._shared_mixture, stream.plan, stream.shard)

    def _warm_up(self, stream: BatchStream) -> None:
        """Loads a block of no batches, which starts a loader's process and opens the data in it."""
        order = Order(start=0, stop=0, node_id=self._placement.own_node_id)
        run_orders(self._block_loader(stream), [order], loaders=1, on_result=lambda: True)
        self._is_warm.set()

    def _batches(self, stream: BatchStream, pace: Pace, counts: Counter[str]) -> Iterator[Batch]:
        if stream.batch_bytes == 0:
            # The rank has no share of any batch.
            yield from stream
            return
        feed = None
        number = stream.start
        try:
            while number < stream.stop:
                # The first batch comes before any feed, so that starting one does not hold up a recovery.
                if feed is None and number > stream.start:
                    feed = self._start_feed(stream, number + pace.lead_batches(), pace)
                is_from_feed = feed is not None and number == feed.next_batch
                if feed is not None and is_from_feed:
                    try:
                        samples, seconds = feed.take()
                        stop = feed.next_batch
                    except LoaderFailed as failure:
                        feed.close()
                        feed = None
                        self._note_failure(failure)
                        continue
                else:
                    stop = min(number + pace.own_block_batches(), stream.stop if feed is None else feed.next_batch)
                    began_at = time.perf_counter()
                    samples = stream.load(number, stop)
                    seconds = time.perf_counter() - began_at
                pace.record_load(stop - number, seconds)

                for batch in stream.split(samples, number, stop):
                    counts[BATCHES_LOADED] += 1
                    counts[BATCHES_FROM_RAY_DATA] += is_from_feed
                    handed_out_at = time.perf_counter()
                    yield batch
                    pace.record_step(time.perf_counter() - handed_out_at)
                number = stop
        finally:
            # The trainer drops its batches when the run regroups.
            if feed is not None:
                feed.close()

    def _start_feed(self, stream: BatchStream, start: int, pace: Pace) -> Feed | None:
        if not self._is_warm.is_set() or time.monotonic() < self._retry_at or start >= stream.stop:
            return None
        return Feed(replace(stream, start=start), self._block_loader(stream), self._placement, pace)

    def _note_failure(self, failure: LoaderFailed) -> None:
        """An error in the data or in the user's code is raised again when this process loads the same block."""
        logger.warning("A loader on node %s failed, so this worker loads its block: %s", failure.node_id, failure)
        if failure.node_id != self._placement.own_node_id:
            self._placement.avoided.add(failure.node_id)
            return
        self._retry_at = time.monotonic() + self._retry_after_s
        self._retry_after_s = min(_MAX_RETRY_S, 2 * self._retry_after_s)
