"""What every format offers to preparation: a list of tasks, each of which reads one block of rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from raytrain_app.core.batch import Arrays
from raytrain_app.utils.storage import Location

# Reads a block of consecutive rows, and can run in any process. A block without rows is an empty dict.
#
# A name that starts with `#` is a tag and not an input. `#embodiment` and `#mode` hold text. A robot's data has
# `#episode`, `#frame`, `#index` and `#text`, and the rows of each episode are adjacent and in order. A name that ends
# in `store.RAGGED` has an array of any length for each row.
ReadTask = Callable[[], Arrays]

# Runs the tasks and yields their blocks in order. The second argument says whether they use this machine's own disk.
Executor = Callable[[Sequence[ReadTask], bool], Iterable[Arrays]]

# A block's first row may hold a list in JSON under these tags. They are taken out before the block is stored.
# This one names the columns of decoded pictures.
PICTURES_TAG = "#pictures"
# This one has the paths of further files that the rows were read from, on the source's own filesystem.
LINKED_FILES_TAG = "#linked files"
# Each entry of this one is a column of class ids with their names, itself in JSON.
CLASSES_TAG = "#classes"

# A reader gives each task about this much to read.
READ_TASK_BYTES = 32 << 20
MAX_ROW_BYTES = 1 << 30
# A robot's state or action column may have at most this many values.
MAX_WIDTH = 1 << 16


class Reader(Protocol):
    """Reads one source. The constructor reads only metadata, and is all that a cached source costs."""

    # The prepared rows depend on these files and these settings alone, so the cache key is made from them.
    files: list[Location]
    settings: Any

    @property
    def embodiment(self) -> str | None:
        """The embodiment that the dataset itself declares, if any."""

    def read_tasks(self) -> list[ReadTask]:
        """Checks every file's schema, and divides the reading into tasks."""
