"""Divides a node's cache: how many of a source's shards are shuffled together, and how many are fetched at once."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from raytrain_app.data.streaming.shard_cache import ShardCache
from raytrain_app.data.streaming.shuffle import FETCH_AHEAD_AT
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

DEFAULT_LIMIT_GB = 20.0
_MAX_SLOTS = 8


@dataclass(frozen=True)
class StreamSettings:
    """What a source that is read in place needs to know of its job."""

    # This is `data.cache`, which remembers what has been found out about the source.
    cache: Location
    limit_gb: float
    # This many sources share the node's cache.
    sharing_sources: int
    timeout_s: float
    # This is true if the length of the run or the sources' weights follow from their numbers of rows.
    needs_exact_size: bool

    @property
    def limit_bytes(self) -> int:
        return round(self.limit_gb * 1e9)


class ShardBytes(NamedTuple):
    """What a source's largest shard takes on a node's disk."""

    stored: int
    # It takes this much more while it is being converted.
    downloaded: int


class Budget(NamedTuple):
    cache: ShardCache
    # This many shards make a window.
    width: int
    # This is false if the cache has no room for a second window.
    fetches_ahead: bool
    holds_all: bool

    def max_rows_ahead(self, rows_per_shard: float) -> int | None:
        return None if self.holds_all else int(FETCH_AHEAD_AT * self.width * rows_per_shard)


def plan_budget(
    settings: StreamSettings, name: str, shard: ShardBytes, shard_count: int, width: int | None, max_width: int
) -> Budget:
    """`width` is the source's `shuffle_shards`. Without one, two windows of up to `max_width` share the room."""
    usable_bytes = ShardCache(settings.limit_bytes).usable_bytes
    share_bytes = usable_bytes // settings.sharing_sources
    fitting = (share_bytes - shard.downloaded) // shard.stored
    holds_all = fitting >= shard_count
    if width is None:
        width = max(1, min(max_width, shard_count if holds_all else fitting // 2))
    width = min(width, shard_count)
    if width > fitting:
        lacking_bytes = settings.sharing_sources * (width * shard.stored + shard.downloaded) - usable_bytes
        needed_gb = 1.01 * (settings.limit_bytes + lacking_bytes) / 1e9
        what = "its largest shard" if width == 1 else f"the {width} shards that are shuffled together"
        fix = "write smaller files" if width == 1 else "lower this source's `shuffle_shards`"
        raise JobError(
            f"data.local_cache_gb is {settings.limit_gb:g}, which leaves {name} no room for {what}. Raise it to at "
            f"least {_round_up(needed_gb):g}, and better {_round_up(2 * needed_gb):g}, or {fix}."
        )
    fetches_ahead = holds_all or fitting >= 2 * width
    held_shards = min(shard_count, 2 * width if fetches_ahead else width)
    slots = (share_bytes - held_shards * shard.stored) // max(1, shard.downloaded)
    return Budget(ShardCache(settings.limit_bytes, min(max(1, slots), _MAX_SLOTS)), width, fetches_ahead, holds_all)


def _round_up(number: float) -> float:
    """Keeps two significant digits."""
    unit = 10 ** (math.floor(math.log10(number)) - 1)
    return math.ceil(number / unit) * unit
