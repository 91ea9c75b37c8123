"""Imports an optional library, or says how to install it."""

import importlib
from typing import Any

from raytrain_app.errors import JobError


def import_extra(library: str, *, needed_by: str) -> Any:
    """Returns the library's module. `needed_by` is the job key or the command that needs it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise JobError(f"{needed_by} needs {library} ({error}). Run `pip install {library}`.") from None
