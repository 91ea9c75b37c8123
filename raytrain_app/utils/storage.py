"""Files and folders, on a local disk or in object storage."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from raytrain_app.errors import JobError


@dataclass(frozen=True)
class Location:
    """A path on a file system. Below the root the path is literal text, never URI syntax."""

    root: str  # "" for the local disk, else the scheme, bucket and options of a URI
    path: str

    @classmethod
    def of(cls, text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text).removeprefix("file://")
        if "://" not in text:
            return cls("", os.path.abspath(os.path.expanduser(text)))
        address, mark, options = text.partition("?")
        scheme, _, path = address.partition("://")
        bucket = path.partition("/")[0]
        if "@" in bucket:
            raise JobError(f"A {scheme}:// address holds credentials. Put them in the environment instead.")
        return cls(f"{scheme}://{bucket}{mark}{options}", path.rstrip("/"))

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        _, mark, options = self.root.partition("?")
        return f"{self.root.partition('://')[0]}://{self.path}{mark}{options}"

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return not self.root

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.root, posixpath.dirname(self.path))

    @property
    def filesystem(self) -> fs.FileSystem:
        return _filesystem(self.root)

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().type == fs.FileType.File

    def children(self) -> list["Location"]:
        return sorted((Location(self.root, each.path) for each in self._listing(False)), key=str)

    def files(self) -> list["Location"]:
        """Every file below this folder, in order of path."""
        return sorted((Location(self.root, each.path) for each in self._listing(True) if each.is_file), key=str)

    def _listing(self, recursive: bool) -> list[fs.FileInfo]:
        return self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        """Readers see the old file or the new one, never a part."""
        if self.is_local:
            with self._replacing() as file:
                file.write(data)
        else:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)

    def copy_to(self, target: "Location") -> None:
        """Copies this file, as atomically as `write_bytes`."""
        if target.is_local:
            with self.open() as source, target._replacing() as file:
                shutil.copyfileobj(source, file, 1 << 23)
        else:
            fs.copy_files(
                self.path, target.path, source_filesystem=self.filesystem, destination_filesystem=target.filesystem
            )

    @contextmanager
    def _replacing(self) -> Iterator[BinaryIO]:
        partial = Path(self.parent.path, f".{uuid.uuid4().hex}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_file():
                self.filesystem.delete_file(self.path)
            elif self.exists():
                self.filesystem.delete_dir(self.path)


@lru_cache
def _filesystem(root: str) -> fs.FileSystem:
    if not root:
        return fs.LocalFileSystem()
    try:
        return fs.FileSystem.from_uri(root)[0]
    except (OSError, pa.ArrowException) as error:
        raise JobError(f"Cannot open {root}: {error}. Check the address and the credentials.") from error
