"""Writes of which every rank stores a part. They end in the background, with no collective.

Each rank writes its files to one folder, and then a receipt that lists them. A second thread on rank 0 waits for all
receipts, and then finishes the write: it publishes the checkpoint, or assembles the export.
"""

import json
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raytrain_app.engine.checkpoint import division
from raytrain_app.engine.checkpoint.agreement import gather_results
from raytrain_app.engine.checkpoint.storage_access import StorageAccess
from raytrain_app.engine.checkpoint.writer import BackgroundWriter, Write
from raytrain_app.engine.parallel.group import Group
from raytrain_app.errors import RunFailed
from raytrain_app.model_state.checkpoint_files import MANIFEST_FILE
from raytrain_app.model_state.part_files import PartFile, Piece, copy_pieces_to_host, part_prefix, write_part
from raytrain_app.utils.storage import Location

CHECKPOINT = "checkpoint"
_FIRST_POLL_S = 0.01
_MAX_POLL_S = 1.0
# A network disk may take this long to show one node the file that another has written.
_VISIBLE_AFTER_S = 90.0

# This gets the files of all ranks, and a function to call before each file that it writes. It must be safe to repeat.
Finish = Callable[[dict[str, PartFile], Callable[[], None]], None]


class Backlog(NamedTuple):
    """The writes of one kind whose parts a rank has not stored, by the names of their folders."""

    unstored: list[str]
    running: list[str]


@dataclass(eq=False)
class _Job:
    kind: str
    folder: Location
    # These describe the group that began the write.
    rank: int
    world_size: int
    # These are freed once they are in `own_files`.
    pieces: Mapping[str, Piece]
    own_files: dict[str, PartFile] | None = None
    # The rest is used by rank 0 alone.
    is_finished: bool = False
    receipts: dict[int, dict[str, PartFile]] = field(default_factory=dict)
    # This is when all ranks said that they had stored their parts.
    stored_at: float | None = None
    has_news: threading.Event = field(default_factory=threading.Event)

    @property
    def name(self) -> str:
        return self.folder.name


class JointWrites:
    """The parts go through `writer`, so a checkpoint's part follows the exports that this rank writes alone."""

    def __init__(
        self, writer: BackgroundWriter, storage: StorageAccess, group: Group, check_before_saving: Callable[[], None]
    ) -> None:
        self._group = group
        self._check_before_saving = check_before_saving
        self._writer = writer
        self._storage = storage
        self._finisher = BackgroundWriter(storage.timeout_s, report=storage.report)
        # These are in the order in which they began. Only the training thread replaces this list.
        self._jobs: list[_Job] = []
        # The other ranks may write to this folder before rank 0 has a job for it.
        self.next_folder: Location | None = None
        self._given_up: list[Location] = []
        self.last_part_s = 0.0

    @property
    def has_failed(self) -> bool:
        return self._finisher.has_failed

    @property
    def is_finishing(self) -> bool:
        return not self._finisher.wait_briefly(0)

    def is_in_use(self, folder: Location) -> bool:
        """Returns whether ranks may still be writing to this folder. Any thread may call it."""
        return folder == self.next_folder or any(job.folder == folder and not job.is_finished for job in self._jobs)

    def backlog(self, kind: str) -> Backlog:
        """Raises if an earlier write could not be finished."""
        self._finisher.raise_if_failed()
        names = [job.name for job in self._jobs if job.kind == kind and self._writer.is_pending(job.name)]
        return Backlog(unstored=names, running=[name for name in names if self._writer.is_running(name)])

    def write(
        self,
        kind: str,
        folder: Location,
        live_pieces: Callable[[], Mapping[str, Piece]],
        *,
        backlogs: Sequence[Backlog],
        finish: Finish,
        when: str,
        what: str,
    ) -> None:
        """Copies this rank's part to the host, and starts to write it. Every rank must call it, with all backlogs.

        `when` goes into the message of any error, and `what` completes "Cannot write ...".
        """
        group = self._group
        pieces: dict[str, Piece] = {}

        def check_pieces() -> division.Holdings:
            pieces.update(live_pieces())
            if group.rank == 0 or division.has_shards(pieces):
                self._check_before_saving()
            return division.holdings_of(pieces)

        holdings = gather_results(group, when, check_pieces)
        if not division.hold_every_row(holdings):
            raise RunFailed(f"Cannot write {what}, because the ranks' shards do not make up whole tensors.")
        replaced = self._choose_replaced(kind, backlogs)
        for job in replaced:
            self._writer.cancel(job.name)
            job.pieces = {}
        try:
            with group.sync_errors(when):
                copies = copy_pieces_to_host(division.own_part(pieces, holdings, group.rank))
            job = _Job(kind, folder, group.rank, group.world_size, copies)
            self._jobs = [*self._jobs, job]
            size = division.size_of(copies)
            write = partial(Write, name=job.name, kind=kind, description=what, goes_last=kind == CHECKPOINT)
            self._writer.submit(write(run=partial(self._write_part, job), size=size, is_part=True))
            if job.rank == 0:
                self._finisher.submit(write(run=partial(self._finish, job, finish), size=size * job.world_size))
        except BaseException:
            # A checkpoint must not be published without the export before it.
            self._give_up(replaced if kind == CHECKPOINT else self._jobs[::-1])
            raise
        finally:
            self.next_folder = None
        # This comes last, so that there is always an export in the way of the checkpoints that follow it.
        self._give_up(replaced)

    def wait_until_finished(self) -> None:
        """Call it only when every rank has stored all its parts."""
        self._note_stored(self._jobs)
        self._finisher.wait()

    def wait_while_healthy(self, folder: Location) -> None:
        """Waits for a write whose parts are all stored, unless the storage fails or is overdue."""
        self._note_stored([job for job in self._jobs if job.folder == folder])
        self._finisher.wait_while_healthy()

    def wait_briefly(self, timeout_s: float) -> bool:
        return self._finisher.wait_briefly(timeout_s)

    def give_up_all(self) -> bool:
        """Returns whether that has cost a checkpoint that this rank was to publish."""
        self.next_folder = None
        return self._give_up(self._jobs[::-1])

    def abandon(self, timeout_s: float) -> None:
        """Gives up all writes, and waits up to `timeout_s` for the file of an export that is being assembled."""
        self._finisher.abandon(timeout_s=0)
        self.give_up_all()
        self._finisher.wait_briefly(timeout_s)

    def regroup(self) -> bool:
        """Gives up each write that has lost any of its ranks. Every rank must call it.

        Returns whether that has cost a checkpoint that this rank was to publish.
        """
        group = self._group
        self.next_folder = None
        ranks_jobs = group.all_gather_object([(job.name, job.rank) for job in self._jobs])
        names = [name for jobs in ranks_jobs for name, _ in jobs]
        # The rank that finishes a write must still be rank 0.
        going_on = [job for job in self._jobs if (job.name, 0) in ranks_jobs[0]]
        going_on = [job for job in going_on if names.count(job.name) == job.world_size]
        has_lost_checkpoint = self._give_up([job for job in self._jobs if job not in going_on])
        if group.rank != 0:
            self._finisher.abandon(timeout_s=0)
        return has_lost_checkpoint

    def names(self) -> Collection[str]:
        """Returns the names that the parts have in the writer."""
        return [job.name for job in self._jobs]

    def _choose_replaced(self, kind: str, backlogs: Sequence[Backlog]) -> list[_Job]:
        """Returns the unstored writes that a new one replaces, which are the same on every rank.

        The oldest write that any rank is busy with goes on, or else slow storage would never get a whole one.
        """
        unstored = {name for backlog in backlogs for name in backlog.unstored}
        running = {name for backlog in backlogs for name in backlog.running}
        jobs = [job for job in self._jobs if job.kind == kind]
        self._note_stored([job for job in jobs if job.name not in unstored])
        kept = [job for job in jobs if job.name in running][:1]
        return [job for job in jobs if job.name in unstored and job not in kept]

    def _note_stored(self, jobs: Sequence[_Job]) -> None:
        for job in jobs:
            job.stored_at = job.stored_at or time.monotonic()
            job.has_news.set()
        self._jobs = [job for job in self._jobs if job not in jobs or (job.rank == 0 and not job.is_finished)]

    def _give_up(self, jobs: Sequence[_Job]) -> bool:
        unfinished = [job for job in jobs if job.rank == 0 and not job.is_finished]
        for job in jobs:
            self._writer.cancel(job.name)
            self._finisher.cancel(job.name)
            job.has_news.set()
        self._given_up += [job.folder for job in unfinished]
        self._jobs = [job for job in self._jobs if job not in jobs]
        return any(job.kind == CHECKPOINT for job in unfinished)

    def _write_part(self, job: _Job, check_wanted: Callable[[], None]) -> None:
        """This runs on the writer's thread."""
        check = partial(self._storage.check_writable, check_wanted)
        if job.own_files is None:
            start = time.monotonic()
            try:
                files = write_part(job.folder, job.rank, job.pieces, before_each_file=check)
                check()
            except Exception:
                # The disk may be full, and the metrics need the space.
                _delete_part(job)
                raise
            # A receipt may be stored although its write has failed, so from now on the files must stay.
            job.own_files = files
            job.pieces = {}
            self.last_part_s = time.monotonic() - start
        else:
            check()
        _receipt(job, job.rank).write_bytes(json.dumps(job.own_files).encode())
        job.has_news.set()

    def _finish(self, job: _Job, finish: Finish, check_wanted: Callable[[], None]) -> None:
        """This runs on the finisher's thread."""
        if job.is_finished:
            return
        with suppress(OSError):
            self._delete_given_up()
        self._wait_for_receipts(job, check_wanted)
        files = {name: file for _, receipt in sorted(job.receipts.items()) for name, file in receipt.items()}
        finish(files, partial(self._storage.check_writable, check_wanted))
        jobs = self._jobs
        # An earlier write that has failed must not take this one's place when it is tried again.
        for earlier in jobs[: jobs.index(job)] if job in jobs else ():
            earlier.is_finished |= earlier.kind == job.kind
        job.is_finished = True
        with suppress(OSError):
            for rank in range(job.world_size):
                _receipt(job, rank).delete()

    def _wait_for_receipts(self, job: _Job, check_wanted: Callable[[], None]) -> None:
        pause_s = _FIRST_POLL_S
        while True:
            job.has_news.clear()
            check_wanted()
            stored_at = job.stored_at
            try:
                if job.own_files is not None:
                    self._storage.check_writable()
                    _read_receipts(job)
            except OSError:
                # Until all parts are stored, the ranks that write them report an outage.
                if stored_at is not None:
                    raise
            missing = [rank for rank in range(job.world_size) if rank not in job.receipts]
            if not missing:
                return
            if stored_at is not None and time.monotonic() - stored_at > _VISIBLE_AFTER_S:
                raise FileNotFoundError(f"rank 0 cannot see the files that rank {missing[0]} wrote to {job.folder}")
            pause_s = _FIRST_POLL_S if job.has_news.wait(pause_s) else min(2 * pause_s, _MAX_POLL_S)

    def _delete_given_up(self) -> None:
        """A write may have been published just as it was given up. Only this thread can know that for sure."""
        while self._given_up:
            folder = self._given_up.pop()
            if not (folder / MANIFEST_FILE).is_file():
                folder.delete()


def _receipt(job: _Job, rank: int) -> Location:
    return job.folder / f"{part_prefix(rank)}.json"


def _read_receipts(job: _Job) -> None:
    present = set(job.folder.children())
    for rank in range(job.world_size):
        if rank not in job.receipts and _receipt(job, rank) in present:
            files = json.loads(_receipt(job, rank).read_bytes())
            job.receipts[rank] = {name: PartFile(*file) for name, file in files.items()}


def _delete_part(job: _Job) -> None:
    with suppress(OSError):
        for file in job.folder.children():
            if file.name.startswith(part_prefix(job.rank)):
                file.delete()
