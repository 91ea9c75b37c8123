"""Records which rows a process is reading, so that a row whose reading ends the process can be found.

The data pipeline writes the record, and `data/screened_reads.py` acts on the findings. The trainer supplies both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from raytrain_app.core.crashes import READ, Breadcrumb, CrashFindings


class ReadWatch:
    """Each process has its own. One that is unpickled knows no findings and records nothing."""

    def __init__(self) -> None:
        self.findings = CrashFindings()
        self.breadcrumb: Breadcrumb | None = None
        self.steps_taken: Callable[[], int] = lambda: 0

    def __reduce__(self) -> tuple[type["ReadWatch"], tuple[()]]:
        return ReadWatch, ()

    @contextmanager
    def reading(self, source: int, rows: np.ndarray, *, last_step: int = 0, reads_survived: int = 0) -> Iterator[None]:
        """A death inside the block is put down to these rows. `last_step` is the last step that is being loaded."""
        if self.breadcrumb is None:
            yield
            return
        self.breadcrumb.write_rows(
            source,
            rows,
            step=self.steps_taken() + 1,
            stage=READ,
            phase=READ,
            passes_survived=reads_survived,
            last_step=last_step,
        )
        try:
            yield
        finally:
            self.breadcrumb.clear()
