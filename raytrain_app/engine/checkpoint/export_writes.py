"""How `best/` and `final/` are written.

Rank 0 writes an unsharded model alone. The ranks of a sharded run each store their rows in a hidden folder. Rank 0
then copies those into the export a few MiB at a time, so no process holds the whole model.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from raytrain_app.engine.checkpoint.agreement import gather_results
from raytrain_app.engine.checkpoint.joint import Backlog, JointWrites
from raytrain_app.engine.checkpoint.spare import Export, SpareExport
from raytrain_app.engine.checkpoint.storage_access import StorageAccess
from raytrain_app.engine.checkpoint.writer import BackgroundWriter, Write
from raytrain_app.engine.memory import copy_to_host
from raytrain_app.engine.parallel.group import Group
from raytrain_app.errors import RunFailed
from raytrain_app.export import holds_export, parts_folder, parts_folders, write_export
from raytrain_app.model_state.part_files import PartFile, Piece
from raytrain_app.model_state.part_reader import PartReader
from raytrain_app.model_state.stored import StoredTensor
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors


class ExportWrites:
    def __init__(
        self,
        check_before_saving: Callable[[], None],
        *,
        group: Group,
        writer: BackgroundWriter,
        joint: JointWrites,
        storage: StorageAccess,
    ) -> None:
        self._check_before_saving = check_before_saving
        self._group = group
        self._writer = writer
        self._joint = joint
        self._storage = storage
        self._spare = SpareExport()

    def write_from_rank_zero(self, folder: Location, make_export: Callable[[], Export], keeps_spare: bool) -> None:
        """Every rank must call it. If the export has to wait, each keeps a copy, with `keeps_spare`."""
        name = folder.name
        if self._spare.name == name:
            self._spare.clear()
        export = None
        with self._group.sync_errors(f"while writing {name}/"):
            if self._group.rank == 0:
                self._check_before_saving()
                self._writer.discard(name)
                # A checkpoint's copy of the state is freed before this one is made.
                self._writer.wait_while_healthy()
                export = _copy(make_export())
                self._submit(folder, export)
                self._writer.wait_while_healthy()
        is_stored = False
        try:
            is_stored = self._group.all_gather_object(not self._writer.is_pending(name))[0]
        finally:
            # The last export needs no copy, because it is made again by any group that has not seen it stored.
            if keeps_spare and not is_stored and name != "final":
                self._spare.keep(name, export or _copy(make_export()), is_submitted=export is not None)
                if export is not None and not self._writer.is_pending(name):
                    self._spare.mark_stored(export)

    def write_jointly(self, folder: Location, make_export: Callable[[], Export]) -> None:
        """Every rank must call it.

        It needs no spare copy. A run that loses a rank restarts from a checkpoint, and none is published before the
        exports that precede it.
        """
        kind = folder.name
        when = f"while writing {kind}/"
        description: dict[str, Any] = {}

        def wait_for_own_part() -> Backlog:
            self._writer.wait_while_healthy()
            return self._joint.backlog(kind)

        def open_export() -> tuple[Backlog, Location]:
            self._joint.next_folder = parts_folder(folder, uuid.uuid4().hex[:8])
            return wait_for_own_part(), self._joint.next_folder

        def live_pieces() -> dict[str, Piece]:
            export = make_export()
            description.update(meta=export.meta, keys={name: list(each) for name, each in export.weights.items()})
            return {f"{name}/{key}": piece for name, each in export.weights.items() for key, piece in each.items()}

        openings = gather_results(self._group, when, open_export)
        _, parts = openings[0]
        backlogs = [backlog for backlog, _ in openings]
        assemble = partial(self._assemble, folder, parts, description)
        self._joint.write(kind, parts, live_pieces, backlogs=backlogs, finish=assemble, when=when, what=str(folder))
        if not any(backlog.unstored for backlog in gather_results(self._group, when, wait_for_own_part)):
            with self._group.sync_errors(when):
                self._joint.wait_while_healthy(parts)

    def write_spare(self, run_folder: Location | None) -> None:
        """Takes over an export that an earlier rank 0 may not have stored."""
        spare = self._spare
        if run_folder is not None and self._group.rank == 0 and spare.export is not None and not spare.is_submitted:
            spare.is_submitted = True
            self._submit(run_folder / spare.name, spare.export, may_be_stored=True)

    def regroup(self, run_folder: Location | None) -> None:
        """Every rank must call it, once all but rank 0 have stopped writing exports."""
        if self._group.rank != 0:
            self._spare.is_submitted = False
        self._spare.share(self._group)
        self.write_spare(run_folder)

    def _submit(self, folder: Location, export: Export, may_be_stored: bool = False) -> None:
        def run(check_wanted: Callable[[], None]) -> None:
            check = partial(self._storage.check_writable, check_wanted)
            check()
            if not (may_be_stored and holds_export(folder, export.meta)):
                write_export(folder, export.weights, export.meta, before_each_file=check)
            self._spare.mark_stored(export)

        size = sum(tensor.nbytes for tensors in export.weights.values() for tensor in tensors.values())
        self._writer.submit(Write(name=folder.name, description=str(folder), run=run, size=size))

    def _assemble(
        self,
        folder: Location,
        parts: Location,
        description: dict[str, Any],
        files: dict[str, PartFile],
        check: Callable[[], None],
    ) -> None:
        """This runs on a thread of rank 0, once all parts are stored."""
        try:
            stored = PartReader(parts, files).open_tensors()
            weights: dict[str, dict[str, StoredTensor]] = {}
            for name, keys in description["keys"].items():
                weights[name] = {key: stored[f"{name}/{key}"] for key in keys}
            write_export(folder, weights, description["meta"], before_each_file=check)
        except DamagedTensors as error:
            # If the run's folder has been unmounted, this raises OSError, and the export is tried again.
            check()
            raise RunFailed(f"Cannot write {folder}, because {error}. Run the job again to continue.") from None
        with suppress(OSError):
            unused = [each for each in parts_folders(folder) if each == parts or not self._joint.is_in_use(each)]
            check()
            for each in unused:
                each.delete()


def _copy(export: Export) -> Export:
    return export._replace(weights={name: copy_to_host(tensors) for name, tensors in export.weights.items()})
