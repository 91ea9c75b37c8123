"""Deletes the files in a run's `base/` that nothing refers to any more.

A run that starts afresh stores its base again, and a factory that is not deterministic gives other files each time.
"""

from contextlib import suppress

from raytrain_app.errors import JobError
from raytrain_app.export import read_meta
from raytrain_app.model_state import checkpoint_files
from raytrain_app.model_state.base import store
from raytrain_app.model_state.checkpoint_files import DamagedCheckpoint, read_manifest
from raytrain_app.utils.storage import Location


def delete_unused_base(folder: Location) -> None:
    """It deletes nothing unless it can read all of the run's checkpoints and exports, and there is at least one."""
    files = [file for file in (folder / store.FOLDER).children() if file.name.endswith(".safetensors")]
    if not files:
        return
    with suppress(JobError, DamagedCheckpoint, KeyError):
        checkpoints = [each for each in (folder / checkpoint_files.FOLDER).children() if each.name.startswith("step-")]
        holders = [read_manifest(each).values["state"] for each in checkpoints]
        # The user may have kept an export under another name.
        holders += [read_meta(each) for each in folder.children() if (each / "meta.json").is_file()]
        used_names = {name for holder in holders for name in holder["base"]["stored"].values()}
        for file in files if holders else ():
            if file.name not in used_names:
                file.delete()
