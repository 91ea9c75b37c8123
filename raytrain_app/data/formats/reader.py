"""What every source format offers to preparation."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from raytrain_app.core.batch import Arrays
from raytrain_app.utils.storage import Location

# Reads some consecutive rows, in any process. Names that start with # are tags, not inputs: `#embodiment` and
# `#mode` hold text, and robot data has `#episode`, `#frame`, `#index` and `#text`, each episode together and in order.
# A name that ends in `store.RAGGED` has an array of any length for each row.
ReadTask = Callable[[], Arrays]
# Runs the pieces and yields their rows in order. It is told whether they use this machine's own disk.
Executor = Callable[[Sequence[ReadTask], bool], Iterable[Arrays]]
PIECE_BYTES = 32 << 20
MAX_ROW_BYTES = 1 << 30
MAX_WIDTH = 1 << 16  # of a robot's state or action


class Reader(Protocol):
    """Building one reads metadata only, and is all that a cached source costs."""

    files: list[Location]  # with `settings`, all that the prepared rows depend on
    settings: Any

    @property
    def embodiment(self) -> str | None: ...

    def pieces(self) -> list[ReadTask]:
        """Checks every file's schema, and divides the work."""
