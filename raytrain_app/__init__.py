"""A fault-tolerant trainer on Ray. Names load on first use, so that importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain_app.config.schema import TaskSettings
    from raytrain_app.core.contract import Samples, Task
    from raytrain_app.core.metrics import Term
    from raytrain_app.core.spec import Chunks, Sequences, Table, Tokens
    from raytrain_app.core.tokens import count_loss_tokens
    from raytrain_app.errors import JobError, RunFailed
    from raytrain_app.inference import load
    from raytrain_app.runtime.driver.launch import train
    from raytrain_app.runtime.tune.trial import trainable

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

_DEFINED_IN = {
    "Chunks": "core.spec",
    "JobError": "errors",
    "RunFailed": "errors",
    "Samples": "core.contract",
    "Sequences": "core.spec",
    "Table": "core.spec",
    "Task": "core.contract",
    "TaskSettings": "config.schema",
    "Term": "core.metrics",
    "Tokens": "core.spec",
    "count_loss_tokens": "core.tokens",
    "load": "inference",
    "train": "runtime.driver.launch",
    "trainable": "runtime.tune.trial",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_DEFINED_IN[name]}")
    return getattr(module, name)
