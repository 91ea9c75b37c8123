"""Asks the Hugging Face Hub about a repository. It does without transformers, which is slow to import."""

from contextlib import suppress
from pathlib import Path

# A tokenizer's repository has at least one of these small files.
_CONFIGURATION_FILES = ("tokenizer_config.json", "config.json")
_TIMEOUT_SECONDS = 2


def tokenizer_revision(name: str) -> str | None:
    """Returns the commit from which a tokenizer of this name would be loaded, or None if there is none.

    Without a connection, that is the commit in the local Hugging Face cache.
    """
    for file_name in _CONFIGURATION_FILES:
        # Rows of token ids need no tokenizer, so a failure is reported only when the tokenizer itself is loaded.
        with suppress(Exception):
            from huggingface_hub import hf_hub_download

            path = hf_hub_download(name, file_name, etag_timeout=_TIMEOUT_SECONDS)
            # The cache keeps each commit's files in a folder that is named after the commit.
            return Path(str(path)).parent.name
    return None
