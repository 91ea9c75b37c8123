"""Reads and writes files in the same way on a local disk and in object storage."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

import pyarrow as pa
from pyarrow import fs

from raytrain_app.errors import JobError
from raytrain_app.integrations.hub_files import HUB_ROOT, hub_filesystem
from raytrain_app.redaction import has_credentials
from raytrain_app.utils.outage import run_detached
from raytrain_app.utils.partial_files import open_atomically

# Arrow sends the parts of a chunk side by side. An upload holds no more than about two chunks in memory.
_CHUNK_BYTES = 80 << 20
# Arrow gives each try at a request 3 s without an answer. By itself it would make 30 tries, and hide an outage.
_S3_TRIES = 3
# Closing an upload, or letting it be collected, would publish the bytes that it has so far. Arrow offers no way to
# abort one, so an upload is held here until it is whole, and for good if its source fails or the process exits.
_open_uploads: list[pa.NativeFile] = []
# `pathlib.Path` turns the two slashes of a URI into one, which would otherwise name a local folder such as `s3:`.
_URI_WITH_ONE_SLASH = re.compile(r"(s3|gs|gcs|abfss?|hdfs):/(?!/)")
# Python represents the bytes of a name that is not UTF-8 by surrogates, which Arrow cannot take.
_NULL_OR_UNDECODED = re.compile("[\0\ud800-\udfff]")


class _Unreachable(JobError, OSError):
    """A client could not be made. At a run's start the job is at fault, but a worker that joins in an outage waits."""


class FileAccess(Protocol):
    """Answers `Location.info` and `Location.open` in place of the file's own filesystem."""

    def info(self, file: "Location") -> fs.FileInfo: ...

    def open(self, file: "Location") -> pa.NativeFile: ...


_file_access: ContextVar[FileAccess | None] = ContextVar("file_access", default=None)


@contextmanager
def reading_through(access: FileAccess) -> Iterator[None]:
    """Sends this thread's reads through `access`, so that any reader can be given retries and local copies."""
    token = _file_access.set(access)
    try:
        yield
    finally:
        _file_access.reset(token)


@dataclass(frozen=True)
class Location:
    """A file or a folder. Its path is literal text, so characters such as `%` and `#` have no special meaning."""

    # This is the scheme, bucket and options of a URI, such as `s3://bucket?region=x`. It is empty for the local disk.
    root: str
    # This is an absolute path on the local disk. In object storage it starts with the bucket.
    path: str

    @classmethod
    def of(cls, text: str | os.PathLike[str]) -> "Location":
        """Parses a local path or a URI. A relative path is taken from the current folder."""
        text = os.fspath(text)
        _check_address(text)
        text = text.removeprefix("file://")
        if "://" not in text:
            return cls(root="", path=os.path.abspath(os.path.expanduser(text)))
        address, question_mark, options = text.partition("?")
        scheme, _, path = address.partition("://")
        bucket, _, _ = path.partition("/")
        return cls(root=f"{scheme}://{bucket}{question_mark}{options}", path=path.rstrip("/"))

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        scheme, _, _ = self.root.partition("://")
        _, question_mark, options = self.root.partition("?")
        return f"{scheme}://{self.path}{question_mark}{options}"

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
        access = _file_access.get()
        return access.info(self) if access else self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().type == fs.FileType.File

    def children(self) -> list["Location"]:
        """Returns the files and folders directly inside this folder, in order of path."""
        children = [self._listed(info) for info in self.infos(recursive=False)]
        return sorted(children, key=str)

    def files(self) -> list["Location"]:
        """Returns every file at any depth below this folder, in order of path."""
        files = [self._listed(info) for info in self.infos(recursive=True) if info.is_file]
        return sorted(files, key=str)

    def _listed(self, info: fs.FileInfo) -> "Location":
        try:
            return Location(self.root, info.path)
        except UnicodeDecodeError as error:
            raise JobError(f"The name {os.fsdecode(error.object)!r} is not UTF-8. Rename it.") from None

    def infos(self, recursive: bool) -> list[fs.FileInfo]:
        """Lists this folder, with sizes and times. A folder that does not exist counts as empty."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self.filesystem.get_file_info(selector)

    def open(self) -> pa.NativeFile:
        """Opens this file for reading."""
        access = _file_access.get()
        return access.open(self) if access else self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        """Writes this file atomically. A reader sees the old file or the new one, and never a part of either."""
        view = memoryview(data)
        self.write_chunks(view[start : start + _CHUNK_BYTES] for start in range(0, len(view), _CHUNK_BYTES))

    def copy_to(self, target: "Location", span: range | None = None) -> None:
        """Copies this file, or these bytes of it, as atomically as `write_bytes`. An incomplete copy raises OSError."""
        with self.open() as source:
            target.write_chunks(self._read_chunks(source, span or range(source.size())))

    def _read_chunks(self, source: pa.NativeFile, span: range) -> Iterator[bytes]:
        source.seek(span.start)
        remaining = len(span)
        while remaining:
            chunk = source.read(min(remaining, _CHUNK_BYTES))
            if not chunk:
                raise OSError(f"{self} became shorter while it was being copied")
            remaining -= len(chunk)
            yield chunk

    def write_chunks(self, chunks: Iterable[bytes | memoryview]) -> None:
        """Writes these bytes as atomically as `write_bytes`. They may be taken from `chunks` on another thread."""
        if self.is_local:
            with open_atomically(Path(self.path)) as file:
                file.writelines(chunks)
        else:
            # Only the main thread is interrupted by Ctrl-C, which could otherwise publish an empty object.
            run_detached(partial(self._upload, chunks)).result()

    def _upload(self, chunks: Iterable[bytes | memoryview]) -> None:
        """The object appears only when its stream is closed, and `close` raises if any part was not stored."""
        # By default, pyarrow would compress a `.gz` file.
        stream = self.filesystem.open_output_stream(self.path, compression=None)
        _open_uploads.append(stream)
        unflushed_bytes = 0
        for chunk in chunks:
            try:
                if unflushed_bytes >= _CHUNK_BYTES:
                    unflushed_bytes = 0
                    stream.flush()
            except OSError:
                # A part has failed, so closing publishes nothing, and frees the stream's memory.
                _open_uploads.remove(stream)
                stream.close()
                raise
            stream.write(chunk)
            unflushed_bytes += len(chunk)
        _open_uploads.remove(stream)
        stream.close()

    def delete(self) -> None:
        """Deletes this file, or this folder with all that it holds. It is not an error if there is neither."""
        with suppress(FileNotFoundError):
            if self.is_file():
                self.filesystem.delete_file(self.path)
            elif self.exists():
                self.filesystem.delete_dir(self.path)


def _check_address(text: str) -> None:
    if _NULL_OR_UNDECODED.search(text):
        raise JobError(f"The path {text!r} holds a null character or is not UTF-8. Rename it.")
    if match := _URI_WITH_ONE_SLASH.match(text):
        raise JobError(f"{text} has one slash after {match[1]}:. Write {match[1]}://, in a string and not a Path.")
    scheme, separator, path = text.partition("://")
    bucket, _, _ = path.partition("/")
    if separator and ("@" in bucket or has_credentials(text)):
        raise JobError(f"A {scheme}:// address holds credentials. Put them in the environment instead.")


@lru_cache
def _filesystem(root: str) -> fs.FileSystem:
    """The result is cached, so that all the locations in a bucket use one client."""
    if not root:
        return fs.LocalFileSystem()
    if root == HUB_ROOT:
        return hub_filesystem()
    try:
        filesystem, _ = fs.FileSystem.from_uri(root)
        if filesystem.type_name == "s3":
            # A URI cannot choose how to retry, so the client is made again from the options that the URI gave.
            _, (options,) = filesystem.__reduce__()
            filesystem = fs.S3FileSystem(**options, retry_strategy=fs.AwsStandardS3RetryStrategy(_S3_TRIES))
    except (OSError, ValueError, ImportError, pa.ArrowException) as error:
        # Arrow asks AWS for the bucket's region, unless the URI gives it.
        error_type = _Unreachable if isinstance(error, OSError) else JobError
        raise error_type(f"Cannot open {root}: {error}. Check the address and the credentials.") from error
    return filesystem
