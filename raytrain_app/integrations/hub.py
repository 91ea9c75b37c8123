"""Asks the Hugging Face Hub about a repository. It does without transformers, which is slow to import."""

from contextlib import suppress
from pathlib import Path

# A tokenizer's repository has at least one of these small files.
_CONFIGURATION_FILES = ("tokenizer_config.json", "config.json")
_TIMEOUT_SECONDS = 2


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


def cached_path(name: str, file_name: str) -> str | None:
    """Returns the path of a repository's file in the local Hugging Face cache, or None. It makes no request."""
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(name, file_name)
        return path if isinstance(path, str) else None
    return None
