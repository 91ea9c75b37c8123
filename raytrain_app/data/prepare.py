"""Turns one of a job's sources into a `PreparedSource`, and reads its rows only if the cache lacks them.

`FilePreparer` does this for files and `DatasetPreparer` for a Python object. Both have the same three members:
`source` is the source with its defaults filled in, `bytes_to_read` tells the caller whether Ray Data is worth
starting, and `prepare` does the work.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from raytrain_app.config.data import Source
from raytrain_app.config.live import is_live
from raytrain_app.config.references import import_object
from raytrain_app.config.schema import replace_keys
from raytrain_app.core.batch import Arrays
from raytrain_app.data.cache import CacheEntry, StoredRows, write_unindexed
from raytrain_app.data.disk_space import while_it_fits
from raytrain_app.data.formats.camera_pictures import DEPTH_LOST
from raytrain_app.data.formats.files import has_wildcards, is_glob
from raytrain_app.data.formats.hub_repositories import without_revision
from raytrain_app.data.formats.objects import is_dataset
from raytrain_app.data.formats.reader import Executor, ReadTask
from raytrain_app.data.formats.tables import open_dataset
from raytrain_app.data.layouts.handler import LayoutHandler
from raytrain_app.data.robot.cameras import CameraDecoder
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import Store
from raytrain_app.data.user_code.items import build_dataset
from raytrain_app.data.user_code.survey import prepare_in_place, randomness_notes
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.utils.storage import Location
from raytrain_app.utils.submission import hint_for_missing

# Takes a line about the progress of preparation, for the console.
ProgressFn = Callable[[str], None]

# One byte of video takes as long to prepare as this many bytes of a table.
_VIDEO_COST_FACTOR = 10


def run_in_process(tasks: Iterable[ReadTask], local: bool = True) -> Iterable[Arrays]:
    """The `Executor` that runs the tasks one by one in this process, where `local` makes no difference."""
    return (task() for task in tasks)


class FilePreparer:
    """Prepares a source that consists of files. The constructor finds every fault that shows without the rows."""

    def __init__(self, source: Source, location: Location, handler: LayoutHandler[Any], cache: Location) -> None:
        _check_exists(location)
        self._location = location
        self._cache = cache
        self._handler = handler
        self._reader = handler.open_reader(source, location)
        decoders = handler.camera_decoders(self._reader, source)
        source = replace_keys(source, {"cameras": [decoder.key for decoder in decoders]})

        default_name = _default_name(location)
        self._name = source.name or default_name
        self._embodiment = source.embodiment or self._reader.embodiment or default_name
        self.source = replace_keys(source, {"name": self._name, "embodiment": self._embodiment})
        self.bytes_to_read = self._plan_reading(decoders)

    def prepare(self, executor: Executor, validation_fraction: float, on_progress: ProgressFn) -> PreparedSource:
        def read_blocks() -> Iterable[Arrays]:
            blocks = executor(self._read_tasks, self._location.is_local)
            return while_it_fits(blocks, len(self._read_tasks), self._cache, self._location)

        rows = self._rows_entry.get_or_write(read_blocks, self._location)
        prepared = PreparedSource.from_rows(
            rows, name=self._name, embodiment=self._embodiment, validation_fraction=validation_fraction
        )
        prepared = with_cameras(prepared, self._prepare_cameras(rows.store, executor, on_progress))
        return self._handler.complete_source(prepared, self.source, self._reader, self._rows_entry)

    def _plan_reading(self, decoders: dict[CameraDecoder, list[object]]) -> float:
        """Finds what the cache lacks, and returns how many bytes that is to read."""
        self._rows_entry = CacheEntry(self._cache, self._reader.files, self._reader.settings)
        self._read_tasks = [] if self._rows_entry.stored else self._reader.read_tasks()
        self._camera_entries: dict[CameraDecoder, CacheEntry] = {}
        for decoder, settings in decoders.items():
            self._add_camera(decoder, settings)
        video_bytes = sum(entry.bytes_to_read for entry in self._camera_entries.values())
        return self._rows_entry.bytes_to_read + _VIDEO_COST_FACTOR * video_bytes

    def _add_camera(self, decoder: CameraDecoder, settings: list[object]) -> None:
        # A camera's store has one frame for each row, so its key includes the key of the rows.
        entry = CacheEntry(self._cache, decoder.files, settings=[self._rows_entry.key, decoder.key, *settings])
        if not entry.stored:
            decoder.check()
        self._camera_entries[decoder] = entry

    def _prepare_cameras(self, row_store: Store, executor: Executor, on_progress: ProgressFn) -> dict[str, StoredRows]:
        """Returns a store of frames for each camera."""
        stores = {}
        for decoder, entry in self._camera_entries.items():
            on_fraction = partial(_show_decoding_progress, on_progress, f"{self._name}, {decoder.key}")
            decode = partial(decoder.decode, row_store, entry.scratch_folder, executor, on_fraction=on_fraction)
            stores[decoder.key] = entry.get_or_write(decode, self._location)
            with suppress(OSError):
                entry.scratch_folder.delete()
        return stores


def with_cameras(source: PreparedSource, cameras: dict[str, StoredRows]) -> PreparedSource:
    notes = [finding.to_note().about(key) for key, frames in cameras.items() for finding in frames.findings]
    return replace(
        source,
        notes=[*source.notes, *notes],
        cameras={key: frames.store for key, frames in cameras.items()},
        depth_cameras=[key for key in cameras if any(each.text == DEPTH_LOST for each in cameras[key].findings)],
    )


def _check_exists(location: Location) -> None:
    if location.exists() or is_glob(location):
        return
    siblings = [] if location.parent.is_file() else location.parent.children()
    hint = suggest_nearest(location.name, [sibling.name for sibling in siblings])
    if not hint.startswith("Did"):
        # No name is near, and a list of the whole folder would not help.
        hint = "Relative paths start from the current folder."
    raise JobError(f"{location} does not exist. Correct this source's `path`. {hint}{hint_for_missing(location)}")


def _default_name(location: Location) -> str:
    """Returns the name of the file or folder. For a glob, that is the last folder before any wildcard."""
    if is_glob(location):
        while has_wildcards(location.name):
            location = location.parent
    return without_revision(location).name


def _show_decoding_progress(on_progress: ProgressFn, camera_name: str, fraction: float) -> None:
    on_progress(f"Decoding {camera_name}: {fraction:.0%}")


class DatasetPreparer:
    """Prepares a Python dataset. It has no files to be recognised by, so this process reads it at every start."""

    def __init__(self, source: Source, handler: LayoutHandler[Any], cache: Location, timeout_s: float) -> None:
        """`timeout_s` is how long a read in place waits for an outage to end."""
        self._timeout_s = timeout_s
        self._schema = handler.row_schema()
        self._cache = cache
        _, _, object_name = source.path.partition(":")
        self._name = source.name or object_name
        self._embodiment = source.embodiment or self._name
        self.source = replace_keys(source, {"name": self._name, "embodiment": self._embodiment})

        # The user's code may create a Ray dataset, which would start a cluster of its own if the job's were not up yet.
        # An infinite size makes the caller start Ray first. Only a dataset that already exists is safe without that.
        is_already_built = is_live(source.path) and is_dataset(import_object(source.path, "path"))
        self.bytes_to_read = 0 if is_already_built else math.inf

    def prepare(self, executor: Executor, validation_fraction: float, on_progress: ProgressFn) -> PreparedSource:
        if not self.source.cache:
            return prepare_in_place(self.source, self._schema, self._cache, validation_fraction, self._timeout_s)
        dataset = build_dataset(self.source)
        rows = write_unindexed(self._cache, partial(self._read_blocks, dataset), origin=self._name)
        prepared = PreparedSource.from_rows(
            rows, name=self._name, embodiment=self._embodiment, validation_fraction=validation_fraction
        )
        # These reads come last, so that they do not change what a dataset with a generator of its own has given.
        return replace(prepared, notes=[*prepared.notes, *randomness_notes(dataset, self.source, self._block_reader)])

    def _read_blocks(self, dataset: object) -> Iterable[Arrays]:
        self._block_reader, row_readers = open_dataset(dataset, self.source, self._schema)
        return run_in_process(task for row_reader in row_readers for task in self._block_reader.tasks(row_reader))
