"""Turning a source into a store, once."""

import glob
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from raytrain_app.config.live import is_live, restore_objects
from raytrain_app.config.references import import_object
from raytrain_app.config.schema import Source, replace_keys
from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Chunks, Layout
from raytrain_app.data.formats.files import is_pattern
from raytrain_app.data.formats.lerobot import LeRobotReader
from raytrain_app.data.formats.objects import is_dataset
from raytrain_app.data.formats.reader import Executor, Reader, ReadTask
from raytrain_app.data.formats.tables import TableReader, dataset_pieces
from raytrain_app.data.robot.cameras import Camera
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import FORMAT_VERSION, Store, write_store
from raytrain_app.errors import JobError, RunFailed, suggest_nearest
from raytrain_app.utils.storage import Location
from raytrain_app.utils.submission import hint_for_missing

ProgressFn = Callable[[str], None]
_DECODING_COST = 10  # a byte of video takes as long as this many of a table


def run_in_process(pieces: Iterable[ReadTask], local: bool = True) -> Iterable[Arrays]:
    return (piece() for piece in pieces)


class FilePreparer:
    """Building one finds every fault that shows without reading the rows."""

    def __init__(self, source: Source, location: Location, layout: Layout, cache: Location) -> None:
        if not location.exists() and not is_pattern(location):
            siblings = [each.name for each in location.parent.children()] if not location.parent.is_file() else []
            hint = suggest_nearest(location.name, siblings)
            hint = hint if hint.startswith("Did") else "Relative paths start from the current folder."
            raise JobError(
                f"{location} does not exist. Correct this source's `path`. {hint}{hint_for_missing(location)}"
            )
        reader: Reader = (
            LeRobotReader(location, source) if isinstance(layout, Chunks) else TableReader(location, layout)
        )
        self._reader = reader
        self._location, self._cache = location, cache
        self._rows = _Known(cache, reader.files, reader.settings)
        self._pieces = [] if self._rows.store else reader.pieces()
        self._cameras: dict[Camera, _Known] = {}
        if isinstance(reader, LeRobotReader) and isinstance(layout, Chunks):
            source = replace_keys(source, {"cameras": list(dict.fromkeys(map(reader.metadata.camera, source.cameras)))})
            for key in source.cameras:
                camera = Camera(reader, key, layout.image_size)
                known = self._cameras[camera] = _Known(cache, camera.files, [self._rows.key, key, layout.image_size])
                if not known.store:
                    camera.check()
        elif source.cameras or source.stride != 1 or source.relative != "auto":
            raise JobError("`cameras`, `stride` and `relative` are for robots' data. Remove them from this source.")
        folder_name = _default_name(location)
        embodiment = source.embodiment or reader.embodiment or folder_name
        self.source = replace_keys(source, {"name": source.name or folder_name, "embodiment": embodiment})
        decoding = sum(known.bytes_to_read for known in self._cameras.values())
        self.bytes_to_read: float = self._rows.bytes_to_read + _DECODING_COST * decoding

    def prepare(self, run: Executor, held_out: float, tell: ProgressFn) -> PreparedSource:
        source, reader = self.source, self._reader
        store = self._rows.made(lambda: run(self._pieces, self._location.is_local), self._location)
        member = PreparedSource.of(source.name or "", source.embodiment or "", store, held_out)
        if not isinstance(reader, LeRobotReader):
            return member
        cameras = {}
        for camera, known in self._cameras.items():
            parts = self._cache / ".parts" / known.key
            decode = partial(camera.decode, store, parts, run, partial(_progress, tell, f"{source.name}, {camera.key}"))
            cameras[camera.key] = known.made(decode, self._location)
            with suppress(OSError):
                parts.delete()
        rate = reader.metadata.fps and reader.metadata.fps / source.stride
        relative = None if source.relative == "auto" else source.relative
        return replace(member, cameras=cameras, texts=reader.texts, stride=source.stride, rate=rate, relative=relative)


def _default_name(location: Location) -> str:
    """Returns the name of the file or folder. For a glob, that is the last folder before any wildcard."""
    if is_pattern(location):
        while glob.has_magic(location.name):
            location = location.parent
    return location.name


class _Known:
    """Files are recognised by size and time, so a cached source is not read.

    The store itself is named by content, so a copied or touched dataset is read once more and known to be the same.
    """

    def __init__(self, cache: Location, files: Sequence[Location], settings: object) -> None:
        infos = files[0].filesystem.get_file_info([file.path for file in files])
        stamps = [(info.path, info.size, info.mtime_ns) for info in infos]
        self.key = hashlib.sha256(json.dumps([FORMAT_VERSION, files[0].root, settings, stamps]).encode()).hexdigest()[
            :32
        ]
        self._cache, self._pointer = cache, cache / "index" / self.key
        self.store = self._published()
        self.bytes_to_read = 0 if self.store else sum(info.size or 0 for info in infos)

    def _published(self) -> Store | None:
        name = self._pointer.read_bytes().decode(errors="replace") if self._pointer.is_file() else ""
        store = Store(self._cache / name)
        return store if name.isalnum() and store.is_whole() else None

    def made(self, rows: Callable[[], Iterable[Arrays]], where: Location) -> Store:
        if self.store is None:
            with _writing_to(self._cache):
                try:
                    self.store = write_store(self._cache, _reading(rows, where))
                except JobError:  # another run may have finished first, and cleared the parts away
                    if not (published := self._published()):
                        raise
                    self.store = published
                self._pointer.write_bytes(self.store.location.name.encode())
        return self.store


def _progress(tell: ProgressFn, what: str, share: float) -> None:
    tell(f"Decoding {what}: {share:.0%}")


class DatasetPreparer:
    """A Python dataset has no files to recognise it by, so it is read at every start, once, in this process."""

    def __init__(self, source: Source, layout: Layout, cache: Location) -> None:
        if isinstance(layout, Chunks):
            raise JobError(f"{source.path} names a Python object, and this task reads LeRobot folders. Give a folder.")
        name = source.name or source.path.partition(":")[2]
        self.source = replace_keys(source, {"name": name, "embodiment": source.embodiment or name})
        self._layout, self._cache = layout, cache
        # The user's code may make a Ray dataset, which would start a cluster of its own if ours were not up yet.
        self.bytes_to_read = 0 if is_live(source.path) and is_dataset(import_object(source.path, "path")) else math.inf

    def prepare(self, run: Executor, held_out: float, tell: ProgressFn) -> PreparedSource:
        path, name = self.source.path, self.source.name or ""
        dataset = import_object(path, "data.sources")
        if callable(dataset) and not is_dataset(dataset):
            try:
                dataset = dataset(**restore_objects(self.source.args, "args"))
            except Exception as error:
                raise JobError(f"{path} raised {type(error).__name__}: {error}. Fix it, or its `args`.") from error
        with _writing_to(self._cache):
            store = write_store(
                self._cache, _reading(lambda: run_in_process(dataset_pieces(dataset, name, self._layout)), name)
            )
        return PreparedSource.of(name, self.source.embodiment or "", store, held_out)


def _reading(rows: Callable[[], Iterable[Arrays]], where: object) -> Iterator[Arrays]:
    """Rows are read while the store is written, and must not take the blame for each other's errors."""
    try:
        yield from rows()
    except ConnectionError as error:
        raise RunFailed(f"Reading {where} failed: {error}\nRun the job again.") from error
    except OSError as error:
        raise JobError(f"Cannot read {where}: {error}. Check the file and your access to it.") from None


@contextmanager
def _writing_to(cache: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"Cannot write prepared data to {cache}: {error}. Set data.cache elsewhere.") from None
