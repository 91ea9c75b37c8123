"""A fault-tolerant trainer on Ray. Names load on first use, so that importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain_app.config import TaskSettings
    from raytrain_app.contract import Samples, Task
    from raytrain_app.errors import JobError, RunFailed
    from raytrain_app.inference import load
    from raytrain_app.reports import Term
    from raytrain_app.runtime.launch import train
    from raytrain_app.runtime.trial import trainable
    from raytrain_app.spec import Chunks, Sequences, Table, Tokens
    from raytrain_app.tokens import count_loss_tokens

__all__ = [
    "Chunks",
    "JobError",
    "RunFailed",
    "Samples",
    "Sequences",
    "Table",
    "Task",
    "TaskSettings",
    "Term",
    "Tokens",
    "count_loss_tokens",
    "load",
    "train",
    "trainable",
]

_MODULES = {
    "config": ["TaskSettings"],
    "contract": ["Samples", "Task"],
    "errors": ["JobError", "RunFailed"],
    "inference": ["load"],
    "reports": ["Term"],
    "runtime.launch": ["train"],
    "runtime.trial": ["trainable"],
    "spec": ["Chunks", "Sequences", "Table", "Tokens"],
    "tokens": ["count_loss_tokens"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
