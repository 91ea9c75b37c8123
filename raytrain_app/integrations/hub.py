"""Asks the Hugging Face Hub about a repository. It does without transformers, which is slow to import."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

# A tokenizer's repository has at least one of these small files.
_CONFIGURATION_FILES = ("tokenizer_config.json", "config.json")
_TIMEOUT_SECONDS = 2
_CACHED_PATH = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})(?:/|$)(.*)")
_PINNED_REVISIONS: ContextVar[Mapping[str, str]] = ContextVar("pinned_revisions")


class CachedPath(NamedTuple):
    name: str
    revision: str
    # This is the path within the repository.
    path: str


@contextmanager
def pinned(revisions: Mapping[str, str]) -> Iterator[None]:
    """Has the body load each of these repositories at the given commit, wherever its branches have moved."""
    token = _PINNED_REVISIONS.set(revisions)
    try:
        yield
    finally:
        _PINNED_REVISIONS.reset(token)


def pinned_revision(name: str) -> str | None:
    return _PINNED_REVISIONS.get({}).get(name)


def parse_cached_path(path: str) -> CachedPath | None:
    """Returns the repository and the commit of a path in the local Hugging Face cache, or None for any other path."""
    match = _CACHED_PATH.search(path)
    if match is None:
        return None
    return CachedPath(name=match[1].replace("--", "/"), revision=match[2], path=match[3].rstrip("/"))


def tokenizer_revision(name: str) -> str | None:
    """Returns the commit from which a tokenizer of this name would be loaded, or None if there is none.

    If the Hub does not answer in time, that is the commit in the local Hugging Face cache. A request is never repeated.
    """
    # Rows of token ids need no tokenizer, so a failure is reported only when the tokenizer itself is loaded.
    for file_name in _CONFIGURATION_FILES:
        with suppress(Exception):
            from huggingface_hub import get_hf_file_metadata, hf_hub_url

            return get_hf_file_metadata(hf_hub_url(name, file_name), timeout=_TIMEOUT_SECONDS).commit_hash
        if path := cached_path(name, file_name):
            # The cache keeps each commit's files in a folder that is named after the commit.
            return Path(path).parent.name
    return None


def cached_path(name: str, file_name: str, *, revision: str | None = None, cache_dir: Any = None) -> str | None:
    """Returns the path of a repository's file in the local Hugging Face cache, or None. It makes no request."""
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(name, file_name, cache_dir=cache_dir, revision=revision)
        return path if isinstance(path, str) else None
    return None
