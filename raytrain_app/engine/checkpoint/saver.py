"""How the ranks save, resume and export together.

All saving and resuming must be entered through this module. The watchdog gives a rank more time while a function of
this module is on its stack.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from raytrain_app.config.schema import Checkpoint
from raytrain_app.engine.checkpoint.agreement import gather_results
from raytrain_app.engine.checkpoint.checkpoint_writes import CheckpointWrites
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, Snapshot
from raytrain_app.engine.checkpoint.export_writes import ExportWrites
from raytrain_app.engine.checkpoint.joint import JointWrites
from raytrain_app.engine.checkpoint.reading import open_newest
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.checkpoint.stateful import Stateful, load_snapshot, split_state
from raytrain_app.engine.checkpoint.storage_access import StorageAccess
from raytrain_app.engine.checkpoint.writer import BackgroundWriter
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.model_state.checkpoint_files import FOLDER
from raytrain_app.utils.tensor_stream import DamagedTensors

T = TypeVar("T")

# A rank that has stopped being the writer gives the file of an export that it is writing this long to end.
_HANDOVER_TIMEOUT_S = 60.0
# A rank that has left its group waits this long for the others' parts of a checkpoint, since some may never come.
_LOST_PEERS_WAIT_S = 5.0


class StateLost(ConnectionError):
    """A load was cut short, so this rank's state is of no use. Its worker has to be replaced."""


class Saver:
    """Saves and restores the named `parts` of the trainer, of which it knows only their two `Stateful` methods.

    Every rank must call each method. `check_before_saving` is called before each checkpoint and export, on rank 0 and
    on every rank that has shards. It must run no collective, and an exception from it ends the run on all ranks.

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
        self._io = io
        self._group = group
        self._describe_run = describe_run
        self._storage = StorageAccess(io, storage_timeout_s, check_storage)
        self._writer = BackgroundWriter(storage_timeout_s, report=self._storage.report)
        self._joint = JointWrites(self._writer, self._storage, group, check_before_saving)
        self._manager = None
        if io.folder is not None:
            self._manager = CheckpointManager(io.folder / FOLDER, settings.keep, self._joint.is_in_use)
        shared: dict[str, Any] = {
            "group": group,
            "writer": self._writer,
            "joint": self._joint,
            "storage": self._storage,
        }
        self._checkpoints = CheckpointWrites(settings, io, check_before_saving, **shared)
        self._exports = ExportWrites(check_before_saving, **shared)
        self._has_saved = False
        # This is true while the parts may hold a mixture of two states.
        self._is_half_loaded = False

    def is_checkpoint_due(self) -> bool:
        """Returns whether the clock calls for a checkpoint. Only rank 0 knows, so it must signal the other ranks.

        A writer that has given up makes a checkpoint due at once, because the next save raises its error on all ranks.
        """
        if self._manager is None:
            return False
        has_failed = self._writer.has_failed or self._joint.has_failed
        return has_failed or (self._group.rank == 0 and self._checkpoints.is_due_by_clock())

    def save_checkpoint(self, step: int, metrics_step: int | None = None) -> None:
        """Copies this rank's part of the state to the host, and starts to write it in the background.

        It is published once the metrics up to `metrics_step` are stored. The default is `step`. A rank that is alone
        writes the whole state, or nothing if it has only shards of it.
        """
        if self._manager is None:
            return
        self._has_saved = True
        self._exports.write_spare(self._io.folder)
        self._checkpoints.save(self._manager, self._live_snapshot, step, step if metrics_step is None else metrics_step)

    def export(
        self, name: str, make_export: Callable[[], Export], *, is_sharded: bool = False, keeps_spare: bool = True
    ) -> None:
        """Writes a model to the folder `name` in the run's folder, or leaves that to the background in an outage.

        `make_export` may return live tensors. Every rank calls it if the run is sharded, or if the export has to wait.
        """
        if self._io.folder is None:
            return
        if is_sharded:
            self._exports.write_jointly(self._io.folder / name, make_export)
        else:
            self._exports.write_from_rank_zero(self._io.folder / name, make_export, keeps_spare)

    def wait(self) -> None:
        """Waits until the last checkpoint and all exports are stored, and raises on all ranks if that has failed."""

        def wait_for_own_writes() -> bool:
            self._exports.write_spare(self._io.folder)
            self._writer.wait()
            if self._group.world_size == 1 and not self._joint.wait_briefly(_LOST_PEERS_WAIT_S):
                self._checkpoints.give_up_joint_writes()
            return self._joint.is_finishing

        if any(gather_results(self._group, "while saving", wait_for_own_writes)):
            with self._group.sync_errors("while saving"):
                self._joint.wait_until_finished()

    def wait_briefly(self, timeout_s: float) -> bool:
        """Waits at most `timeout_s` for this rank's writes, and returns whether all are stored.

        It runs no collective and raises nothing. A write that is not stored yet goes on in the background.
        """
        return self._writer.wait_briefly(timeout_s) and self._joint.wait_briefly(0)

    def abandon(self) -> None:
        """Stops this rank's writes, before another trainer takes the place of its own. It runs no collective."""
        self._joint.abandon(_HANDOVER_TIMEOUT_S)
        self._writer.abandon(_HANDOVER_TIMEOUT_S)

    def regroup(self) -> bool:
        """Moves the role of rank 0, and any export that is not stored yet, to rank 0 of a new group.

        Returns whether the last checkpoint may have been lost, because it is not stored and will not be.
        """
        self._checkpoints.regroup()
        if self._group.rank != 0:
            # The collective below keeps the new writer from starting before this one has stopped.
            self._writer.abandon(_HANDOVER_TIMEOUT_S, but_for=self._joint.names())
        self._exports.regroup(self._io.folder)
        flags = [self._has_saved, self._checkpoints.is_publisher_of_last, self._is_half_loaded]
        savers, publishers, half_loaded = self._group.all_reduce(flags)
        self._has_saved = bool(savers)
        # A new group whose ranks have no state copies the weights of one of them.
        self._is_half_loaded = bool(half_loaded)
        return self._has_saved and not publishers

    def resume(self, warn: Callable[[str], None], before_loading: Callable[[Snapshot], None] | None = None) -> bool:
        """Loads the newest undamaged checkpoint into the parts, and returns whether there was one."""
        snapshot = self.read_newest(warn)
        if snapshot is None:
            if self._is_half_loaded:
                raise StateLost("This worker holds a part of the run's state, and there is no checkpoint to load.")
            return False
        if before_loading is not None:
            before_loading(snapshot)
        with self._group.sync_errors("while loading the checkpoint"):
            try:
                self._load(snapshot)
            except DamagedTensors as error:
                raise RunFailed(
                    f"The checkpoint changed while it was being read: {error}. Run the job again."
                ) from None
        return True

    def load(self, snapshot: Snapshot) -> None:
        """Loads a snapshot into the parts of a run that has begun. If its files fail half way, it raises StateLost."""
        try:
            self._load(snapshot)
        except (DamagedTensors, RunFailed) as error:
            raise StateLost(f"The checkpoint could be loaded only in part: {error}") from None

    def use_storage(self, action: str, use: Callable[[Callable[[], None]], T]) -> T:
        """Calls `use` until the storage works, and returns its result. It runs no collective.

        `action` completes "Cannot ...". `use` gets a function to call before each file that it writes.
        """
        return self._storage.retry(partial(use, self._storage.check_writable), action)

    def read_newest(self, warn: Callable[[str], None]) -> Snapshot | None:
        """Returns the newest undamaged checkpoint on every rank, or None if there is none."""
        if self._manager is None:
            return None
        snapshot = open_newest(self._manager, group=self._group, storage=self._storage, warn=warn)
        if snapshot is None:
            with self._group.sync_errors("while looking for a checkpoint"):
                self._storage.retry(self._require_unfinished)
        elif snapshot.values["run_id"] != self._io.run_id:
            raise JobError(
                "The checkpoints in this folder belong to another run. Use a new run.name and run.init_from."
            )
        return snapshot

    def ask_writer(self, doing: str, use: Callable[[CheckpointManager], T]) -> T | None:
        """Calls `use` on rank 0, and returns its result on all ranks. It is None without a folder.

        `use` must be safe to repeat, because it is tried again while the storage fails.
        """

        def ask() -> T | None:
            if self._manager is None or self._group.rank != 0:
                return None
            return self._storage.retry(partial(use, self._manager))

        return gather_results(self._group, doing, ask)[0]

    def _load(self, snapshot: Snapshot) -> None:
        self._is_half_loaded = True
        load_snapshot(snapshot, self._parts)
        self._is_half_loaded = False

    def _live_snapshot(self) -> Snapshot:
        state_dicts = {name: part.state_dict() for name, part in self._parts.items()}
        snapshot = split_state({"run_id": self._io.run_id, **state_dicts})
        if self._describe_run is not None and self._group.rank == 0:
            snapshot.values["description"] = description = self._describe_run()
            snapshot.format_version = description.pop("format_version")
        return snapshot

    def _require_unfinished(self) -> None:
        """Starting afresh would overwrite the finished model."""
        folder = self._io.folder
        if folder is not None and self._group.rank == 0 and (folder / "final").exists():
            raise JobError(
                f"{folder} has a finished model and no whole checkpoint to continue from. "
                "Use a new run.name, and set run.init_from to this folder."
            )
