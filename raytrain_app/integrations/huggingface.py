"""Loads models, configurations and tokenizers with Hugging Face transformers, which is an optional dependency."""

from typing import Any

from raytrain_app.errors import JobError

_MAX_REASON_LENGTH = 200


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
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        first_line, _, _ = str(error).partition("\n")
        reason = first_line[:_MAX_REASON_LENGTH]
        raise JobError(f"{key}: cannot load {name} ({reason}). Give a Hugging Face name or a model's folder.") from None
