"""A fault-tolerant trainer on Ray. Names load on first use, so that importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain_app.errors import JobError, RunFailed
    from raytrain_app.inference import load
    from raytrain_app.runtime.launch import train

__all__ = ["JobError", "RunFailed", "load", "train"]

_HOMES = {"JobError": "errors", "RunFailed": "errors", "load": "inference", "train": "runtime.launch"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
