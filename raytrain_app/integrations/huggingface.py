"""Loads models, configurations and tokenizers with Hugging Face transformers, which is an optional dependency."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytrain_app.errors import JobError
from raytrain_app.integrations.hub import cached_path, pinned_revision

_MAX_REASON_LENGTH = 200
_SYNCHRONOUS_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


def import_transformers(key: str) -> Any:
    """Returns the `transformers` module. `key` is the job key that needs it, for the error message."""
    try:
        import transformers
    except ImportError:
        raise JobError(f"{key} names something from Hugging Face. Run `pip install transformers`.") from None
    return transformers


def from_pretrained(auto_class: str, name: str, key: str, **options: Any) -> Any:
    """Calls `transformers.{auto_class}.from_pretrained`. A failure becomes a JobError that names `key`."""
    loader = getattr(import_transformers(key), auto_class)
    if options.pop("trust_remote_code", False):
        raise JobError(
            f"{key}: code from {name} is never run, whatever trust_remote_code says. Load it in a factory of your own."
        )
    revision = pinned_revision(name)
    pinned_options = options | {"revision": revision} if revision else options
    try:
        loaded = loader.from_pretrained(name, trust_remote_code=False, **pinned_options)
    except Exception as error:
        # A damaged file or a wrong option raises an exception of whichever library met it.
        advice = "Give a Hugging Face name or a model's folder."
        if not isinstance(error, OSError) and options.keys() - {"dtype"}:
            advice = "Check task.model_args."
        raise JobError(f"{key}: cannot load {name} ({describe_failure(error)}). {advice}") from None
    # From a folder that holds only a model, transformers builds a tokenizer that encodes every text as nothing.
    if auto_class == "AutoTokenizer" and len(loaded) <= len(loaded.all_special_ids):
        raise JobError(f"{key}: {name} holds no tokenizer. Set {key} to one that fits the model.")
    return loaded


def find_file(name: str, file_name: str, key: str) -> str | None:
    """Returns the local path of a file of a model's folder or Hub repository, or None if it has no such file."""
    revision = pinned_revision(name)
    if not os.path.isdir(name) and (path := cached_path(name, file_name, revision=revision)):
        return path
    try:
        return import_transformers(key).utils.cached_file(name, file_name, revision=revision)
    except OSError:
        return None


@contextmanager
def muted_warnings() -> Iterator[None]:
    """Hides all warnings that are logged. A level on transformers' own logger would be reset by importing it."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


@contextmanager
def loading_on_this_thread() -> Iterator[None]:
    """Keeps `from_pretrained` from reading weights on other threads, where torch's modes do not apply."""
    earlier = os.environ.get(_SYNCHRONOUS_LOADING)
    os.environ[_SYNCHRONOUS_LOADING] = "1"
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[_SYNCHRONOUS_LOADING]
        else:
            os.environ[_SYNCHRONOUS_LOADING] = earlier


def describe_failure(error: Exception) -> str:
    """Returns the start of an exception's message, on one line."""
    return " ".join(str(error).split())[:_MAX_REASON_LENGTH]
