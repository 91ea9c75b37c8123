"""Hugging Face transformers."""

from typing import Any

from raytrain_app.errors import JobError


def import_transformers(key: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise JobError(f"{key} names something from Hugging Face. Run `pip install transformers`.") from None
    return transformers


def from_pretrained(auto_class: str, name: str, key: str, **options: Any) -> Any:
    """`transformers.{auto_class}.from_pretrained`, with errors that name the job's `key`."""
    loader = getattr(import_transformers(key), auto_class)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise JobError(f"{key}: cannot load {name} ({reason}). Give a Hugging Face name or a model's folder.") from None
