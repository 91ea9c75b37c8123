"""How the ranks save, resume and export together.

All saving and resuming must be entered through this module. The watchdog gives a rank more time while a function of
this module is on its stack.
"""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from raytrain_app.config.schema import Checkpoint
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, Snapshot, StoredCheckpoint, read_checkpoint
from raytrain_app.engine.checkpoint.spare import Export, SpareExport
from raytrain_app.engine.checkpoint.stateful import Stateful, load_snapshot, make_snapshot
from raytrain_app.engine.checkpoint.writer import BackgroundWriter, Write
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import JobError
from raytrain_app.export import holds_export, write_export
from raytrain_app.utils.outage import describe_failure, timeout_error, wait_for_storage
from raytrain_app.utils.storage import Location

T = TypeVar("T")

# With `checkpoint.every_minutes: auto`, the interval is at least these multiples of the last save's pause and of its
# writing time. Training then pauses for at most 1% of the time, and the writer is busy for at most 10% of it.
_INTERVAL_PER_PAUSE = 100
_INTERVAL_PER_WRITE = 10
_MIN_INTERVAL_S = 10.0
_MAX_INTERVAL_S = 1800.0
# A rank that has stopped being the writer gives the file of an export that it is writing this long to end.
_HANDOVER_TIMEOUT_S = 60.0
_CHECKPOINT = "checkpoint"


class Saver:
    """Saves and restores the named `parts` of the trainer, of which it knows only their two `Stateful` methods.

    Every rank must call each method. Only rank 0 writes, which is enough because the replicas are identical. It calls
    `check_before_saving` before each checkpoint and export, and an exception from that ends the run on all ranks.

    While the storage fails, the writes wait on the host, and only `wait` waits for them. The run fails when that has
    lasted `storage_timeout_s`. `check_storage` is called before each file is written, and may raise OSError.
    `describe_run` returns what makes a checkpoint usable without its run, which includes its `format_version`.
    """

    def __init__(
        self,
        parts: Mapping[str, Stateful],
        *,
        settings: Checkpoint,
        io: TrainerIO,
        group: Group,
        check_before_saving: Callable[[], None],
        storage_timeout_s: float = 0.0,
        check_storage: Callable[[], None] = lambda: None,
        describe_run: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        self._parts = parts
        self._settings = settings
        self._io = io
        self._group = group
        self._check_before_saving = check_before_saving
        self._manager = None if io.folder is None else CheckpointManager(io.folder / "checkpoints", settings.keep)
        self._storage_timeout_s = storage_timeout_s
        self._check_storage = check_storage
        self._describe_run = describe_run
        self._writer = BackgroundWriter(storage_timeout_s, report=lambda cause: io.report_storage(cause))
        self._spare = SpareExport()
        # A write would make the run's folder anew if it had been renamed. This file shows that it is there.
        run_file = io.folder / "run.json" if io.folder and io.folder.is_local else None
        self._run_file = run_file if run_file and run_file.is_file() else None
        self._last_save_time = time.monotonic()
        self._last_pause_s = 0.0
        self._last_write_s = 0.0
        self._has_saved = False
        self._is_writer_of_last_checkpoint = False

    @property
    def _folder(self) -> Location | None:
        """The run's folder on the rank that writes, and None on any other. A regrouping may move that role."""
        return self._io.folder if self._group.rank == 0 else None

    @property
    def _checkpoints(self) -> CheckpointManager | None:
        return self._manager if self._group.rank == 0 else None

    def is_checkpoint_due(self) -> bool:
        """Returns whether the clock calls for a checkpoint. Only rank 0 knows, so it must signal the other ranks.

        A writer that has given up makes a checkpoint due at once, because the next save raises its error on all ranks.
        """
        if self._checkpoints is None:
            return False
        if self._writer.has_failed:
            return True
        return time.monotonic() - self._last_save_time > self._interval_s(self._last_write_s)

    def save_checkpoint(self, step: int, metrics_step: int | None = None) -> None:
        """Copies the parts' state to the host, and starts to write it in the background.

        It is published once the metrics up to `metrics_step` are stored. The default is `step`.
        """
        self._has_saved = True
        self._is_writer_of_last_checkpoint = self._checkpoints is not None
        with self._group.sync_errors(f"while saving step {step}"):
            if self._checkpoints is None:
                return
            # While the storage works, every checkpoint is written, and there are never two snapshots in memory.
            self._writer.wait_while_healthy()
            self._writer.discard(_CHECKPOINT)
            self._write_spare()
            start = time.monotonic()
            self._check_before_saving()
            state_dicts = {name: part.state_dict() for name, part in self._parts.items()}
            snapshot = make_snapshot({"run_id": self._io.run_id, **state_dicts})
            if self._describe_run is not None:
                snapshot.values["description"] = description = self._describe_run()
                snapshot.format_version = description.pop("format_version")
            metrics_step = step if metrics_step is None else metrics_step
            write = Write(
                name=_CHECKPOINT,
                description=f"the checkpoint of step {step:,} to {self._folder}",
                run=partial(self._write_checkpoint, self._checkpoints, snapshot, metrics_step),
                size=sum(tensor.nbytes for tensor in snapshot.tensors.values()),
                goes_last=True,
            )
            self._writer.submit(write)
            self._last_save_time = time.monotonic()
            self._last_pause_s = self._last_save_time - start

    def wait(self) -> None:
        """Waits until the last checkpoint and all exports are stored, and raises on all ranks if that has failed."""
        with self._group.sync_errors("while saving"):
            if self._folder is not None:
                self._write_spare()
                self._writer.wait()

    def wait_briefly(self, timeout_s: float) -> bool:
        """Waits at most `timeout_s` for this rank's writes, and returns whether all are stored.

        It runs no collective and raises nothing. A write that is not stored yet goes on in the background.
        """
        return self._writer.wait_briefly(timeout_s)

    def regroup(self) -> bool:
        """Moves the writer's role, and any export that is not stored yet, to rank 0 of a new group.

        Returns whether the last checkpoint may have been lost, because no rank has stored it or is still writing it.
        """
        if self._folder is None:
            self._is_writer_of_last_checkpoint &= not self._writer.is_pending(_CHECKPOINT)
            # The collective below keeps the new writer from starting before this one has stopped.
            self._writer.abandon(_HANDOVER_TIMEOUT_S)
            self._spare.is_submitted = False
        self._spare.share(self._group)
        self._write_spare()
        savers, writers = self._group.all_reduce([self._has_saved, self._is_writer_of_last_checkpoint])
        self._has_saved = bool(savers)
        return self._has_saved and not writers

    def resume(self, warn: Callable[[str], None], before_loading: Callable[[Snapshot], None] | None = None) -> bool:
        """Loads the newest undamaged checkpoint into the parts, and returns whether there was one."""
        snapshot = self.read_newest(warn)
        if snapshot is None:
            return False
        if before_loading is not None:
            before_loading(snapshot)
        with self._group.sync_errors("while loading the checkpoint"):
            load_snapshot(snapshot, self._parts)
        return True

    def use_storage(self, action: str, use: Callable[[Callable[[], None]], T]) -> T:
        """Calls `use` until the storage works, and returns its result. It runs no collective.

        `action` completes "Cannot ...". `use` gets a function to call before each file that it writes.
        """
        return self._read(partial(use, partial(self._check_writable, lambda: None)), action)

    def read_newest(self, warn: Callable[[str], None]) -> Snapshot | None:
        """Returns the newest undamaged checkpoint on every rank, or None if there is none."""
        with self._group.sync_errors("while looking for a checkpoint"):
            checkpoint = self._read(partial(self._find_checkpoint, warn))
        # Rank 0 chooses for all ranks, so that they cannot resume from different checkpoints.
        folders = self._group.all_gather_object(None if checkpoint is None else checkpoint.folder)
        folder = folders[0]
        if folder is None:
            return None

        with self._group.sync_errors(f"while reading {folder}"):
            # Rank 0 has already read the files, to check them.
            snapshot = self._read(partial(read_checkpoint, folder)) if checkpoint is None else checkpoint.snapshot
            if snapshot.values["run_id"] != self._io.run_id:
                raise JobError(
                    "The checkpoints in this folder belong to another run. Use a new run.name and run.init_from."
                )
        return snapshot

    def ask_writer(self, doing: str, use: Callable[[CheckpointManager], T]) -> T | None:
        """Calls `use` on the rank that writes, and returns its result on all ranks. It is None without a folder.

        `use` must be safe to repeat, because it is tried again while the storage fails.
        """
        with self._group.sync_errors(doing):
            result = None if self._checkpoints is None else self._read(partial(use, self._checkpoints))
        return self._group.all_gather_object(result)[0]

    def export(self, name: str, make_export: Callable[[], Export]) -> None:
        """Writes a model to the folder `name` in the run's folder, or leaves that to the background in an outage.

        Only the rank that writes calls `make_export`, unless the export has to wait. Every rank then keeps a copy.
        """
        if self._io.folder is None:
            return
        if self._spare.name == name:
            self._spare.clear()
        export = None
        with self._group.sync_errors(f"while writing {name}/"):
            if self._folder is not None:
                self._check_before_saving()
                self._writer.discard(name)
                export = make_export()
                self._submit_export(name, export)
                self._writer.wait_while_healthy()
        is_stored = False
        try:
            is_stored = self._group.all_gather_object(not self._writer.is_pending(name))[0]
        finally:
            # The last export needs no copy, because it is made again by any group that has not seen it stored.
            if not is_stored and name != "final":
                self._spare.keep(name, export or make_export(), is_submitted=export is not None)
                if export is not None and not self._writer.is_pending(name):
                    self._spare.mark_stored(export)

    def _write_spare(self) -> None:
        """Takes over an export that an earlier rank 0 may not have stored."""
        spare = self._spare
        if self._folder is not None and spare.export is not None and not spare.is_submitted:
            spare.is_submitted = True
            self._submit_export(spare.name, spare.export, may_be_stored=True)

    def _submit_export(self, name: str, export: Export, may_be_stored: bool = False) -> None:
        assert self._folder is not None
        folder = self._folder / name

        def run(check_wanted: Callable[[], None]) -> None:
            check = partial(self._check_writable, check_wanted)
            check()
            if not (may_be_stored and holds_export(folder, export.meta)):
                write_export(folder, export.weights, export.meta, before_each_file=check)
            self._spare.mark_stored(export)

        size = sum(tensor.nbytes for tensors in export.weights.values() for tensor in tensors.values())
        self._writer.submit(Write(name=name, description=str(folder), run=run, size=size))

    def _write_checkpoint(
        self, checkpoints: CheckpointManager, snapshot: Snapshot, metrics_step: int, check_wanted: Callable[[], None]
    ) -> None:
        """This runs on the writer's thread."""

        def before_publishing() -> None:
            self._io.flush_metrics(metrics_step)
            self._check_writable(check_wanted)

        self._check_writable(check_wanted)
        start = time.monotonic()
        folder = checkpoints.write(snapshot, before_publishing)
        self._last_write_s = time.monotonic() - start
        self._io.on_checkpoint(folder)

    def _check_writable(self, check_wanted: Callable[[], None]) -> None:
        check_wanted()
        self._check_storage()
        self._check_folder()

    def _check_folder(self) -> None:
        if self._run_file is not None and not self._run_file.is_file():
            raise FileNotFoundError(f"{self._run_file} is gone, so the folder has been renamed, deleted or unmounted")

    def _read(self, read: Callable[[], T], action: str = "read the checkpoints") -> T:
        """Returns the result of `read`, and waits for storage that is failing."""
        causes: list[str] = []
        action = f"{action} in {self._io.folder}"

        def read_if_there() -> T:
            self._check_folder()
            return read()

        def report(error: OSError) -> None:
            if not causes:
                causes.append(describe_failure(action, error))
                self._io.report_storage(causes[0])

        try:
            result = wait_for_storage(read_if_there, timeout_s=self._storage_timeout_s, on_error=report)
        except OSError as error:
            raise timeout_error(describe_failure(action, error), self._storage_timeout_s) from None
        if causes:
            self._io.report_storage(None)
        return result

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
