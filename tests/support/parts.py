"""Has a tiny model saved and exported as a large one is."""

from raytrain_app import export
from raytrain_app.engine.checkpoint import division
from raytrain_app.model_state import part_files


def save_in_parts(*_, file_bytes=200, export_file_bytes=150):
    """Call it in a rank's own process. It can be the `prepare` of `run_engine`."""
    division.SMALL_STATE_BYTES = 0
    division.MIN_DIVIDED_BYTES = 32
    part_files.FILE_BYTES = file_bytes
    export.MAX_FILE_BYTES = export_file_bytes
