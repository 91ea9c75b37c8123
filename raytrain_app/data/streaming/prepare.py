"""Prepares a source of files that has `cache: false`."""

from dataclasses import replace
from typing import Any

from raytrain_app.config.data import Source
from raytrain_app.core.notes import Note
from raytrain_app.data.formats.lerobot import LeRobotReader
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.formats.tables import TableReader
from raytrain_app.data.layouts.handler import LayoutHandler
from raytrain_app.data.prepare import FilePreparer, ProgressFn, with_cameras
from raytrain_app.data.robot.cameras import CameraDecoder
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.streaming.budget import StreamSettings
from raytrain_app.data.streaming.image_folders import StreamedFolder
from raytrain_app.data.streaming.robots import StreamedCameras
from raytrain_app.data.streaming.tables import StreamedTable
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_NO_CAMERAS = "`cache: false` has no effect without `cameras`, because states and actions are always prepared in full."


class InPlacePreparer(FilePreparer):
    """It reads only a sample of the source, apart from a robot's states and actions."""

    def __init__(
        self, source: Source, location: Location, handler: LayoutHandler[Any], settings: StreamSettings
    ) -> None:
        self._settings = settings
        self._table: StreamedTable | StreamedFolder | None = None
        self._cameras: StreamedCameras | None = None
        super().__init__(source, location, handler, settings.cache)

    def prepare(self, executor: Executor, validation_fraction: float, on_progress: ProgressFn) -> PreparedSource:
        if self._table is not None:
            return self._table.prepare(self._name, self._embodiment, validation_fraction, on_progress)
        prepared = super().prepare(executor, validation_fraction, on_progress)
        if self._cameras is None:
            return replace(prepared, notes=[*prepared.notes, Note(_NO_CAMERAS)])
        return with_cameras(*self._cameras.prepare(prepared, executor, validation_fraction, on_progress))

    def _plan_reading(self, decoders: dict[CameraDecoder, list[object]]) -> float:
        reader = self._reader
        if isinstance(reader, LeRobotReader):
            bytes_to_read = super()._plan_reading(decoders={})
            if decoders:
                self._cameras = StreamedCameras(reader, decoders, self._rows_entry.key, self.source, self._settings)
            return bytes_to_read
        if not isinstance(reader, TableReader):
            raise JobError("The task's layout has a reader of its own, which cannot read in place. Remove `cache`.")
        if reader.chosen.images is None:
            self._table = StreamedTable(reader, self._location, self.source, self._settings)
        else:
            self._table = StreamedFolder(reader, reader.chosen.images.reader(), self._location, self._settings)
        return 0
