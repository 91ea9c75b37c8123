"""Keeps a TensorBoard event file that has exactly the rows of metrics.jsonl.

It follows that file from a thread of the driver. An event file cannot be rolled back, so each start and each rollback
writes a new one from the first row, and deletes the earlier ones.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.publisher import METRICS_FILE
from raytrain_app.telemetry.stats import Row
from raytrain_app.utils.storage import Location

FOLDER = "tensorboard"
# Only the files with this ending are the run's own. A callback may write others beside them.
_SUFFIX = ".raytrain"
_WRITE_EVERY_S = 2.0
_UPLOAD_EVERY_S = 30.0
_RETRY_AFTER_S = 30.0
_FINISH_TIMEOUT_S = 120.0


class TensorBoardSink:
    """Reads and writes in `local_folder`, which stands in for `run_folder` if that is in object storage.

    If anything fails, `warn` is called once and nothing is raised.
    """

    def __init__(self, local_folder: Path, run_folder: Location, warn: Callable[[str], None]) -> None:
        self._local_folder = local_folder
        self._run_folder = run_folder
        self._warn = warn
        self._rows = jsonl.Follower(local_folder / METRICS_FILE)
        self._writer: Any = None
        self._file_suffix = ""
        self._seen_rollbacks = 0
        self._next_upload_at = 0.0
        self._has_warned = False
        self._is_abandoned = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="tensorboard", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Writes and stores the last rows, and waits a limited time for that."""
        self._closed.set()
        self._thread.join(_FINISH_TIMEOUT_S)
        if self._thread.is_alive():
            self._warn(f"The files in {FOLDER}/ were not finished in time. metrics.jsonl has every row.")

    def abandon(self) -> None:
        """Writes nothing more, because the folder may belong to another run by now."""
        self._is_abandoned = True
        self._closed.set()

    def update(self, *, is_last: bool = False) -> bool:
        """Brings the event file up to date, and returns whether that has worked."""
        try:
            self._write_new_rows()
            if not self._run_folder.is_local and (is_last or time.monotonic() >= self._next_upload_at):
                self._upload()
        except Exception as error:
            # The file may end in a part of a record, so the next try begins a new one.
            self._close_file()
            self._rows = jsonl.Follower(self._local_folder / METRICS_FILE)
            if not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"Cannot write for TensorBoard ({error}). Training goes on, and metrics.jsonl has every row."
                )
            return False
        return True

    def _follow(self) -> None:
        pause_s = _WRITE_EVERY_S
        while not self._closed.wait(pause_s):
            pause_s = _WRITE_EVERY_S if self.update() else _RETRY_AFTER_S
        if not self._is_abandoned:
            self.update(is_last=True)
        self._close_file()

    def _write_new_rows(self) -> None:
        rows = iter(self._rows)
        # The follower notices a rollback when it is asked for its first row.
        first_row = next(rows, None)
        is_new_file = self._writer is None or self._rows.rollbacks != self._seen_rollbacks
        if is_new_file:
            self._seen_rollbacks = self._rows.rollbacks
            self._open_file()
        elif first_row is None:
            return
        for row in [] if first_row is None else chain([first_row], rows):
            self._writer.write_event(_as_event(row))
        self._writer.flush()
        if is_new_file:
            self._delete_earlier_files(Location.of(self._local_folder / FOLDER))

    def _open_file(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._close_file()
        folder = self._local_folder / FOLDER
        folder.mkdir(exist_ok=True)
        # The rest of the name has only whole seconds.
        self._file_suffix = f".{time.time_ns()}{_SUFFIX}"
        self._writer = EventsWriter(str(folder.absolute() / "events"), filename_suffix=self._file_suffix)
        # This makes a TensorBoard that is already open forget what it has read from the earlier files.
        self._writer.write_event(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))

    def _close_file(self) -> None:
        writer = self._writer
        self._writer = None
        if writer is not None:
            with suppress(OSError):
                writer.close()

    def _upload(self) -> None:
        self._next_upload_at = time.monotonic() + _UPLOAD_EVERY_S
        for file in Location.of(self._local_folder / FOLDER).children():
            if file.name.endswith(self._file_suffix):
                file.copy_to(self._run_folder / FOLDER / file.name)
        self._delete_earlier_files(self._run_folder / FOLDER)

    def _delete_earlier_files(self, folder: Location) -> None:
        for file in folder.children():
            if file.name.endswith(_SUFFIX) and not file.name.endswith(self._file_suffix):
                file.delete()


def _as_event(row: Row) -> Any:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    values = [Summary.Value(tag=key, simple_value=value) for key, value in row.items() if key != "global_step"]
    return Event(wall_time=time.time(), step=int(row["global_step"]), summary=Summary(value=values))
