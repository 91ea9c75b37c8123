"""Shows the Hugging Face Hub's datasets as a read-only Arrow filesystem, so that a `Location` can name their files.

A path names a commit, which never changes, so each folder is listed once in a process. Files are read in place.
"""

import io
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from raytrain_app.errors import JobError
from raytrain_app.integrations.extras import import_extra

HUB_SCHEME = "hf://"
HUB_ROOT = "hf://datasets"

_PATH = re.compile(r"datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[\w-]+|[^/]+))?(?:/(.*))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_S = 30
# Reads that follow each other fetch ever more, between these two sizes.
_MIN_FETCH_BYTES = 64 << 10
_MAX_FETCH_BYTES = 8 << 20
_NOT_FOUND = 404
_PARTIAL_CONTENT = 206
_REFUSALS = (401, 403)


class HubPath(NamedTuple):
    repository: str
    # This is a commit, a branch or a tag. None stands for the main branch.
    revision: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> "HubPath":
        """Takes an address without its `hf://`."""
        match = _PATH.fullmatch(text)
        if match is None:
            raise JobError(f"{HUB_SCHEME}{text} is not a dataset's address. Write it as {HUB_ROOT}/OWNER/NAME.")
        return cls(repository=match[1], revision=match[2], path=match[3] or "")

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"datasets/{self.repository}{revision}/{self.path}".rstrip("/")

    @property
    def is_pinned(self) -> bool:
        return _COMMIT.fullmatch(self.revision or "") is not None


def current_commit(path: HubPath) -> str:
    """Asks the Hub at which commit a branch or a tag is now. Raises JobError if there is no such thing."""
    try:
        with _as_os_errors(path):
            revision = path.revision and unquote(path.revision)
            return _library().HfApi().dataset_info(path.repository, revision=revision, timeout=_TIMEOUT_S).sha
    except (FileNotFoundError, PermissionError) as error:
        raise JobError(str(error)) from None


def hub_filesystem() -> fs.FileSystem:
    return fs.PyFileSystem(_Handler())


class _Handler(fs.FileSystemHandler):
    def __init__(self) -> None:
        # For each folder that has been listed, this has its entries by their paths.
        self._folders: dict[str, dict[str, fs.FileInfo]] = {}
        self._trees: dict[str, list[fs.FileInfo]] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler)

    def get_type_name(self) -> str:
        return "hf"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [self._info(path) for path in paths]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        folder = selector.base_dir
        if self._info(folder).type != fs.FileType.Directory:
            return []
        if not selector.recursive:
            return list(self._entries(folder).values())
        if folder not in self._trees:
            tree = _list(folder, recursive=True)
            folders: dict[str, dict[str, fs.FileInfo]] = {}
            for info in tree:
                folders.setdefault(posixpath.dirname(info.path), {})[info.path] = info
            self._folders |= folders
            self._trees[folder] = tree
        return self._trees[folder]

    def open_input_file(self, path: str) -> pa.NativeFile:
        info = self._info(path)
        if not info.is_file:
            raise FileNotFoundError(f"{HUB_SCHEME}{path} does not exist")
        return pa.PythonFile(_RemoteFile(HubPath.parse(posixpath.normpath(path)), info.size), mode="r")

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return self.open_input_file(path)

    def _refuse(self, *arguments: Any, **keywords: Any) -> None:
        raise PermissionError(f"{HUB_ROOT} can only be read")

    create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = delete_file = _refuse
    move = copy_file = open_output_stream = open_append_stream = _refuse

    def _info(self, path: str) -> fs.FileInfo:
        path = posixpath.normpath(path)
        if not HubPath.parse(path).path:
            return fs.FileInfo(path, fs.FileType.Directory)
        folder = posixpath.dirname(path)
        is_in_folder = folder in self._folders or self._info(folder).type == fs.FileType.Directory
        entries = self._entries(folder) if is_in_folder else {}
        return entries.get(path) or fs.FileInfo(path, fs.FileType.NotFound)

    def _entries(self, folder: str) -> dict[str, fs.FileInfo]:
        if folder not in self._folders:
            self._folders[folder] = {info.path: info for info in _list(folder, recursive=False)}
        return self._folders[folder]


def _list(folder: str, recursive: bool) -> list[fs.FileInfo]:
    path = HubPath.parse(folder)
    infos = []
    with _as_os_errors(path):
        api = _library().HfApi()
        options = {"recursive": recursive, "revision": path.revision, "repo_type": "dataset"}
        for entry in api.list_repo_tree(path.repository, path.path or None, **options):
            size = getattr(entry, "size", None)
            kind = fs.FileType.Directory if size is None else fs.FileType.File
            infos.append(fs.FileInfo(str(path._replace(path=entry.path)), kind, size=size))
    return infos


class _RemoteFile(io.RawIOBase):
    """Reads ranges of one file."""

    def __init__(self, path: HubPath, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0
        self._fetched = b""
        self._fetched_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(self._size, start + size)
        if start >= stop:
            return b""
        fetched_to = self._fetched_from + len(self._fetched)
        if not self._fetched_from <= start <= fetched_to:
            self._fetched = self._fetch(start, max(stop, start + _MIN_FETCH_BYTES))
            self._fetched_from = start
        elif stop > fetched_to:
            ahead = min(max(2 * len(self._fetched), _MIN_FETCH_BYTES), _MAX_FETCH_BYTES)
            more = self._fetch(fetched_to, max(stop, fetched_to + ahead))
            self._fetched = self._fetched[start - self._fetched_from :] + more
            self._fetched_from = start
        self._position = stop
        return self._fetched[start - self._fetched_from : stop - self._fetched_from]

    def _fetch(self, start: int, stop: int) -> bytes:
        path = self._path
        stop = min(stop, self._size)
        hub = _library()
        with _as_os_errors(path):
            url = hub.hf_hub_url(path.repository, path.path, repo_type="dataset", revision=path.revision)
            headers = hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
            response = hub.utils.http_backoff("GET", url, headers=headers, timeout=_TIMEOUT_S)
            hub.utils.hf_raise_for_status(response)
        # A mirror may ignore the range, and send the whole file.
        data = response.content if response.status_code == _PARTIAL_CONTENT else response.content[start:stop]
        if len(data) != stop - start:
            raise ConnectionError(f"The Hub sent {len(data):,} of {stop - start:,} bytes of {HUB_SCHEME}{path}")
        return data


@contextmanager
def _as_os_errors(path: HubPath) -> Iterator[None]:
    """Every failure but a refusal is taken to be the network's, so that it can be waited out."""
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        address = f"{HUB_SCHEME}{path}"
        if type(error).__name__ == "RevisionNotFoundError":
            raise FileNotFoundError(f"{path.repository} has no revision {path.revision}. Correct {address}.") from None
        if status in (_NOT_FOUND, *_REFUSALS) or type(error).__name__ == "HFValidationError":
            error_type = PermissionError if status in _REFUSALS else FileNotFoundError
            raise error_type(
                f"{address} does not exist, or is private or gated. Correct the name, or get access and set HF_TOKEN."
            ) from None
        reason, _, _ = str(error).partition("\n")
        raise ConnectionError(f"The Hub did not give {address} ({type(error).__name__}: {reason})") from error


def _library() -> Any:
    return import_extra("huggingface_hub", needed_by=HUB_ROOT)
