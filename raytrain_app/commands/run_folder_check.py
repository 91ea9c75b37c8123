"""Finds out what `raytrain train` would make of a run's folder, without changing or locking that folder."""

import tempfile
import uuid
from pathlib import Path

from raytrain_app.errors import JobError
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.utils.storage import Location


def read_record(folder: Location) -> RunRecord:
    """Returns the folder's record. Raises JobError if a run could not write there, or if it holds other files."""
    try:
        _try_writing(folder)
        return RunRecord(folder)
    except OSError as error:
        raise JobError(f"Cannot use {folder}: {error}. Set run.storage to a place you can write to.") from None


def has_checkpoint(folder: Location) -> bool:
    return any(file.name == "state.json" for file in (folder / "checkpoints").files())


def _try_writing(folder: Location) -> None:
    if folder.is_local:
        path = Path(folder.path)
        nearest_existing = next(parent for parent in (path, *path.parents) if parent.exists() or parent.is_symlink())
        tempfile.TemporaryFile(dir=nearest_existing).close()
        return
    # This goes beside the run's folder, because object storage would keep a marker of the folder that held it.
    probe = folder.parent / f".check-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    probe.delete()
