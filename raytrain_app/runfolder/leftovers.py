"""Deletes what killed writers have left in a run's folder."""

from contextlib import suppress
from pathlib import Path

from raytrain_app.export import parts_folders, settle_export
from raytrain_app.runfolder.unused_base import delete_unused_base
from raytrain_app.utils.partial_files import PARTIAL_FILES, delete_abandoned
from raytrain_app.utils.storage import Location


def sweep_run_folder(folder: Location) -> None:
    """Call it only while holding the folder's lock, and while the run has no workers. It never raises OSError."""
    with suppress(OSError):
        if folder.is_local:
            patterns = [PARTIAL_FILES, f"*/{PARTIAL_FILES}", f"checkpoints/*/{PARTIAL_FILES}"]
            delete_abandoned(Path(folder.path), patterns)
            (folder / ".progress.json.partial").delete()
        for checkpoint in (folder / "checkpoints").children():
            if checkpoint.name.startswith("step-") and not (checkpoint / "state.json").is_file():
                checkpoint.delete()
        for name in ("best", "final"):
            settle_export(folder / name)
            for parts in parts_folders(folder / name):
                parts.delete()
        delete_unused_base(folder)
