"""How the ranks save, resume and export together.

All saving and resuming must be entered through this module. The watchdog gives a rank more time while a function of
this module is on its stack.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from raytrain_app.config.schema import Checkpoint
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, StoredCheckpoint, read_checkpoint
from raytrain_app.engine.checkpoint.stateful import Stateful, load_snapshot, make_snapshot
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.export import write_export
from raytrain_app.utils.storage import Location

# With `checkpoint.every_minutes: auto`, the interval is at least these multiples of the last save's pause and of its
# writing time. Training then pauses for at most 1% of the time, and the writer is busy for at most 10% of it.
_INTERVAL_PER_PAUSE = 100
_INTERVAL_PER_WRITE = 10
_MIN_INTERVAL_S = 10.0
_MAX_INTERVAL_S = 1800.0


class Export(NamedTuple):
    """The contents of `final/` or `best/`."""

    weights: dict[str, dict[str, Tensor]]
    meta: dict[str, Any]


class Saver:
    """Saves and restores the named `parts` of the trainer, of which it knows only their two `Stateful` methods.

    Every rank must call each method. Only rank 0 writes, which is enough because the replicas are identical. It calls
    `check_before_saving` before each checkpoint and export, and an exception from that ends the run on all ranks.
    """

    def __init__(
        self,
        parts: Mapping[str, Stateful],
        *,
        settings: Checkpoint,
        io: TrainerIO,
        group: Group,
        check_before_saving: Callable[[], None],
    ) -> None:
        self._parts = parts
        self._settings = settings
        self._io = io
        self._group = group
        self._check_before_saving = check_before_saving
        self._manager = None if io.folder is None else CheckpointManager(io.folder / "checkpoints", settings.keep)
        self._last_save_time = time.monotonic()
        self._last_pause_s = 0.0

    @property
    def _folder(self) -> Location | None:
        """The run's folder on the rank that writes, and None on any other. A regrouping may move that role."""
        return self._io.folder if self._group.rank == 0 else None

    @property
    def _checkpoints(self) -> CheckpointManager | None:
        return self._manager if self._group.rank == 0 else None

    def is_checkpoint_due(self) -> bool:
        """Returns whether the clock calls for a checkpoint. Only rank 0 knows, so it must signal the other ranks.

        A failed background write makes a checkpoint due at once, because the next save raises its error on all ranks.
        """
        if self._checkpoints is None:
            return False
        if self._checkpoints.has_write_failed:
            return True
        return time.monotonic() - self._last_save_time > self._interval_s(self._checkpoints.last_write_s)

    def save_checkpoint(self, step: int, metrics_step: int | None = None) -> None:
        """Copies the parts' state to the host, and starts to write it in the background.

        It is published once the metrics up to `metrics_step` are stored. The default is `step`.
        """
        with self._group.sync_errors(f"while saving step {step}"):
            if self._checkpoints is None:
                return
            self._checkpoints.wait()
            start = time.monotonic()
            self._check_before_saving()
            state_dicts = {name: part.state_dict() for name, part in self._parts.items()}
            self._checkpoints.save(
                make_snapshot({"run_id": self._io.run_id, **state_dicts}),
                before_publishing=partial(self._io.flush_metrics, step if metrics_step is None else metrics_step),
                after_publishing=self._io.on_checkpoint,
            )
            self._last_save_time = time.monotonic()
            self._last_pause_s = self._last_save_time - start

    def wait(self) -> None:
        """Waits until the last checkpoint is written, and raises on all ranks if writing it failed."""
        with self._group.sync_errors("while saving a checkpoint"):
            if self._checkpoints is not None:
                self._checkpoints.wait()

    def resume(self, warn: Callable[[str], None]) -> bool:
        """Loads the newest undamaged checkpoint into the parts, and returns whether there was one."""
        with self._group.sync_errors("while looking for a checkpoint"), _storage_errors_as_transient():
            checkpoint = self._find_checkpoint(warn)
        # Rank 0 chooses for all ranks, so that they cannot resume from different checkpoints.
        folders = self._group.all_gather_object(None if checkpoint is None else checkpoint.folder)
        folder = folders[0]
        if folder is None:
            return False

        with self._group.sync_errors(f"while reading {folder}"), _storage_errors_as_transient():
            # Rank 0 has already read the files, to check them.
            snapshot = read_checkpoint(folder) if checkpoint is None else checkpoint.snapshot
            if snapshot.values["run_id"] != self._io.run_id:
                raise JobError(
                    "The checkpoints in this folder belong to another run. Use a new run.name and run.init_from."
                )
            load_snapshot(snapshot, self._parts)
        return True

    def export(self, name: str, make_export: Callable[[], Export]) -> None:
        """Writes a model to the folder `name` in the run's folder. Only the rank that writes calls `make_export`."""
        with self._group.sync_errors(f"while writing {name}/"):
            if self._folder is None:
                return
            self._check_before_saving()
            export = make_export()
            try:
                write_export(self._folder / name, export.weights, export.meta)
            except OSError as error:
                raise RunFailed(
                    f"Cannot write {self._folder / name}: {error}. "
                    "Free some space or restore access, then run the job again to continue."
                ) from None

    def _find_checkpoint(self, warn: Callable[[str], None]) -> StoredCheckpoint | None:
        """Returns the newest undamaged checkpoint on the rank that writes, and None on any other."""
        if self._folder is None or self._checkpoints is None:
            return None
        checkpoint = self._checkpoints.read_newest(warn)
        # Starting afresh would overwrite the finished model.
        if checkpoint is None and (self._folder / "final").exists():
            raise JobError(
                f"{self._folder} has a finished model and no whole checkpoint to continue from. "
                "Use a new run.name, and set run.init_from to this folder."
            )
        return checkpoint

    def _interval_s(self, last_write_s: float) -> float:
        """Returns the seconds between checkpoints by the clock, which are infinite if those are switched off."""
        every_minutes = self._settings.every_minutes
        if every_minutes != "auto":
            return 60 * every_minutes if every_minutes else math.inf
        if self._settings.every:
            return math.inf
        # A worker's failure undoes half an interval on average, so the interval is as short as its cost allows.
        interval_s = max(_MIN_INTERVAL_S, _INTERVAL_PER_PAUSE * self._last_pause_s, _INTERVAL_PER_WRITE * last_write_s)
        return min(interval_s, _MAX_INTERVAL_S)


@contextmanager
def _storage_errors_as_transient() -> Iterator[None]:
    """Turns an OSError into a ConnectionError, which restarts the workers, because the storage may come back."""
    try:
        yield
    except OSError as error:
        raise ConnectionError(f"The run's storage cannot be read: {error}") from error
