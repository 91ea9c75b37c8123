"""Reads any rows of a source that is divided into shards, from the node's cache."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from raytrain_app.data.source import Part, PreparedSource, RowRequest
from raytrain_app.data.split import Split
from raytrain_app.data.store import Store
from raytrain_app.data.streaming.budget import Budget
from raytrain_app.data.streaming.converted import ConvertedShard
from raytrain_app.data.streaming.loader import ShardLoader
from raytrain_app.data.streaming.shuffle import UNCOUNTED
from raytrain_app.errors import JobError, format_list

logger = logging.getLogger(__name__)


class StreamedRows:
    """The `InPlaceRows` of a source of files, and the `Shards` of its shuffle.

    Each array has an element for each shard. `sizes` may be `UNCOUNTED` for a shard of which nothing is held out.
    `known_doubts` were shown before training.
    """

    def __init__(
        self,
        loader: ShardLoader,
        budget: Budget,
        *,
        content: str,
        sample: Split,
        start_rows: np.ndarray,
        sizes: np.ndarray,
        validation_sizes: np.ndarray,
        known_doubts: Iterable[str],
    ) -> None:
        self.content = content
        self.sample = sample
        self.training_sizes = sizes - validation_sizes
        self._loader = loader
        self._budget = budget
        self._start_rows = start_rows
        self._validation_sizes = validation_sizes
        self._known_doubts = set(known_doubts)
        self._fetched_ahead: Sequence[int] = ()
        self._checked_shards: set[int] = set()

    def count(self, shards: Sequence[int]) -> None:
        # Ray hands arrays over as read-only.
        sizes = self.training_sizes.copy()
        for shard, rows in self._loader.count(shards).items():
            if sizes[shard] == UNCOUNTED:
                sizes[shard] = rows
        self.training_sizes = sizes

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        if self._budget.fetches_ahead and shards != self._fetched_ahead:
            self._fetched_ahead = shards
            self._loader.fetch_ahead(shards)

    def parts(self, request: RowRequest) -> Iterator[Part]:
        shard_of_row = np.searchsorted(self._start_rows, request.rows, side="right") - 1
        distinct_shards, first_uses = np.unique(shard_of_row, return_index=True)
        # In this order, a request that spans several windows is done with one before it needs the next.
        shards = distinct_shards[np.argsort(first_uses)].tolist()
        for start in range(0, len(shards), self._budget.width):
            group = shards[start : start + self._budget.width]
            self._loader.fetch(group)
            for shard in group:
                with self._loader.open(shard) as converted:
                    self._check(shard, converted, request.source)
                    yield from self._shard_parts(request, np.flatnonzero(shard_of_row == shard), shard, converted)
                    # The disk gets an evicted shard's room back only once nobody has its files mapped.
                    for store in (converted.store, *converted.cameras.values()):
                        vars(store).pop("arrays", None)
        if request.is_validation:
            later_shards = shards[-1] + 1 + np.flatnonzero(self._validation_sizes[shards[-1] + 1 :])
            self.fetch_ahead(later_shards[: min(self._budget.width, self._loader.cache.slots)].tolist())

    def _shard_parts(
        self, request: RowRequest, selected: np.ndarray, shard: int, converted: ConvertedShard
    ) -> Iterator[Part]:
        rows, errors = converted.look_up(request.rows[selected] - self._start_rows[shard])
        if not errors or not converted.lacks_bad_rows:
            yield Part(selected, converted.store, rows, converted.cameras, errors)
            return
        bad_positions = list(errors)
        if len(bad_positions) < len(selected):
            sound_rows = np.delete(rows, bad_positions)
            yield Part(np.delete(selected, bad_positions), converted.store, sound_rows, cameras={}, errors={})
        # The first row of the source's sample stands in for the rows that could not be read.
        stand_ins = np.zeros(len(bad_positions), int)
        reasons = dict(enumerate(errors.values()))
        yield Part(selected[bad_positions], request.source.store, stand_ins, cameras={}, errors=reasons)

    def _check(self, shard: int, converted: ConvertedShard, source: PreparedSource) -> None:
        name = self._loader.converter.name(shard)
        expected_rows = self.training_sizes[shard] + self._validation_sizes[shard]
        if expected_rows not in (UNCOUNTED, converted.rows):
            raise JobError(
                f"{name} has {converted.rows:,} rows, and had {expected_rows:,} when it was counted. If it has "
                f"changed, delete {self._loader.counts_folder.parent} and start a new run."
            )
        if shard not in self._checked_shards:
            _check_columns(name, converted.store, sample=source.store)
            _check_class_names(name, converted, source)
            self._checked_shards.add(shard)
        for doubt in set(converted.doubts) - self._known_doubts:
            self._known_doubts.add(doubt)
            logger.warning("%s, in %s: %s", source.name, name, doubt)


def _check_class_names(name: str, converted: ConvertedShard, source: PreparedSource) -> None:
    for column, names in converted.class_names:
        sampled = [list(each.names) for each in source.class_names if each.column == column]
        if len(sampled) == 1 and list(names) != sampled[0][: len(names)]:
            raise JobError(
                f"{name} names the ids in {column} {format_list(names)}, and the sampled shards name them "
                f"{format_list(sampled[0])}. Give each set of files a source of its own."
            )


def _fits(values: np.ndarray, dtype: str) -> bool:
    """One missing number makes a column of integers one of floats. Only its own row is lost for that."""
    if dtype == "float32" or np.can_cast(values.dtype, dtype):
        return True
    finite = values[np.isfinite(values)]
    with np.errstate(invalid="ignore"):
        return bool((finite.astype(dtype) == finite).all())


def _check_columns(name: str, store: Store, sample: Store) -> None:
    """Raises unless the shard's values reach the task unchanged, in the columns and the types of the sample."""
    for column in store.input_names:
        if column not in sample.columns:
            raise JobError(
                f"{name} has {column.rstrip('[]')}, which the sampled shards lack. Give it to every file, or set "
                "`cache: true`."
            )
        kind, sampled_kind = (
            "text" if column in each.labels else each.columns[column].dtype for each in (store, sample)
        )
        is_number = "text" not in (kind, sampled_kind)
        if kind != sampled_kind and not (is_number and _fits(store.arrays[column], sampled_kind)):
            raise JobError(
                f"{column} holds {kind} in {name}, and {sampled_kind} in the sampled shards. Give it one type in "
                "every file, as by writing 1.0 for 1, or set `cache: true`."
            )
