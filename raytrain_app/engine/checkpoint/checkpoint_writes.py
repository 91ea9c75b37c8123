"""When a checkpoint is due by the clock, and how it is written: by rank 0 alone, or by all ranks in parts."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raytrain_app.config.schema import Checkpoint
from raytrain_app.engine.checkpoint import division
from raytrain_app.engine.checkpoint.agreement import gather_results
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, Snapshot
from raytrain_app.engine.checkpoint.joint import CHECKPOINT, Backlog, JointWrites
from raytrain_app.engine.checkpoint.storage_access import StorageAccess
from raytrain_app.engine.checkpoint.writer import BackgroundWriter, Write
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.model_state.checkpoint_files import Manifest
from raytrain_app.model_state.part_files import PartFile, Piece, copy_pieces_to_host
from raytrain_app.utils.storage import Location

# With `checkpoint.every_minutes: auto`, the interval is at least these multiples of the last save's pause and of its
# writing time. Training then pauses for at most 1% of the time, and the writer is busy for at most 10% of it.
_INTERVAL_PER_PAUSE = 100
_INTERVAL_PER_WRITE = 10
_MIN_INTERVAL_S = 10.0
_MAX_INTERVAL_S = 1800.0


class _Opening(NamedTuple):
    """What a rank says at the start of a save."""

    backlog: Backlog
    # Rank 0 names a folder if all ranks are to write.
    folder: Location | None = None


class CheckpointWrites:
    def __init__(
        self,
        settings: Checkpoint,
        io: TrainerIO,
        check_before_saving: Callable[[], None],
        *,
        group: Group,
        writer: BackgroundWriter,
        joint: JointWrites,
        storage: StorageAccess,
    ) -> None:
        self._settings = settings
        self._io = io
        self._check_before_saving = check_before_saving
        self._group = group
        self._writer = writer
        self._joint = joint
        self._storage = storage
        self._last_save_time = time.monotonic()
        self._last_pause_s = 0.0
        self._last_write_s = 0.0
        # Whether this rank has published the last checkpoint, or is going to.
        self.is_publisher_of_last = False

    def is_due_by_clock(self) -> bool:
        return time.monotonic() - self._last_save_time > self._interval_s(self._last_write_s)

    def save(
        self, manager: CheckpointManager, live_snapshot: Callable[[], Snapshot], step: int, metrics_step: int
    ) -> None:
        """Every rank must call it. A small state takes one collective."""
        group = self._group
        if group.world_size == 1 and self._joint.names() and _is_whole(live_snapshot()):
            # The other ranks may never store their parts, and this checkpoint is newer.
            self.give_up_joint_writes()
        when = f"while saving step {step}"
        what = f"the checkpoint of step {step:,} to {self._io.folder}"
        self.is_publisher_of_last = False

        def open_save() -> _Opening:
            # While the storage works, every checkpoint is written, and there are never two snapshots in memory.
            self._writer.wait_while_healthy()
            backlog = self._joint.backlog(CHECKPOINT)
            if group.rank != 0:
                return _Opening(backlog)
            self._writer.discard(CHECKPOINT)
            start = time.monotonic()
            snapshot = live_snapshot()
            if group.world_size > 1 and not division.is_small(snapshot.tensors):
                self._joint.next_folder = manager.new_folder(step)
                return _Opening(backlog, self._joint.next_folder)
            if not _is_whole(snapshot):
                return _Opening(backlog)
            self._check_before_saving()
            snapshot = replace(snapshot, tensors=copy_pieces_to_host(snapshot.tensors))
            run = partial(self._write_whole, manager, snapshot, metrics_step)
            size = division.size_of(snapshot.tensors)
            self._writer.submit(Write(name=CHECKPOINT, description=what, run=run, size=size, goes_last=True))
            self._note_save(start)
            return _Opening(backlog)

        openings = gather_results(group, when, open_save)
        folder = openings[0].folder
        if folder is None:
            return
        start = time.monotonic()
        values = {}

        def live_pieces() -> dict[str, Piece]:
            snapshot = live_snapshot()
            values.update(snapshot.values)
            return snapshot.tensors

        publish = partial(self._publish, manager, folder, values, metrics_step)
        backlogs = [opening.backlog for opening in openings]
        self._joint.write(CHECKPOINT, folder, live_pieces, backlogs=backlogs, finish=publish, when=when, what=what)
        self._note_save(start)

    def give_up_joint_writes(self) -> None:
        """This is for a rank that is alone."""
        self.is_publisher_of_last &= not self._joint.give_up_all()

    def regroup(self) -> None:
        """Every rank must call it."""
        self.is_publisher_of_last &= not self._joint.regroup()
        if self._group.rank != 0:
            self.is_publisher_of_last &= not self._writer.is_pending(CHECKPOINT)

    def _note_save(self, start: float) -> None:
        self.is_publisher_of_last = self._group.rank == 0
        self._last_save_time = time.monotonic()
        self._last_pause_s = self._last_save_time - start

    def _write_whole(
        self, manager: CheckpointManager, snapshot: Snapshot, metrics_step: int, check_wanted: Callable[[], None]
    ) -> None:
        """This runs on the writer's thread."""
        check = partial(self._storage.check_writable, check_wanted)

        def before_publishing() -> None:
            self._io.flush_metrics(metrics_step)
            check()

        check()
        start = time.monotonic()
        folder = manager.write(snapshot, before_publishing, check)
        self._last_write_s = time.monotonic() - start
        self._io.on_checkpoint(folder)

    def _publish(
        self,
        manager: CheckpointManager,
        folder: Location,
        values: dict[str, object],
        metrics_step: int,
        files: dict[str, PartFile],
        check: Callable[[], None],
    ) -> None:
        """This runs on a thread of rank 0, once all parts are stored."""
        start = time.monotonic()
        self._io.flush_metrics(metrics_step)
        check()
        manager.publish(folder, Manifest(values, parts=files), check)
        self._last_write_s = self._joint.last_part_s + time.monotonic() - start
        self._io.on_checkpoint(folder)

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


def _is_whole(snapshot: Snapshot) -> bool:
    return division.hold_every_row([division.holdings_of(snapshot.tensors)])
