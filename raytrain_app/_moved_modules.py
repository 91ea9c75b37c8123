"""Keeps the released import paths of the modules that define what users' tasks and models are handed.

A user's task may import `DataSpec` from `raytrain_app.spec`, for example, and a stored run imports that task again.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NEW_PATHS = {
    "raytrain_app.batch": "raytrain_app.core.batch",
    "raytrain_app.contract": "raytrain_app.core.contract",
    "raytrain_app.reports": "raytrain_app.core.metrics",
    "raytrain_app.spec": "raytrain_app.core.spec",
    "raytrain_app.tokens": "raytrain_app.core.tokens",
}


class MovedModuleImporter:
    """A finder and loader for `sys.meta_path`, which answers a released path with the module at its new path."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _NEW_PATHS:
            return None
        return ModuleSpec(name, loader=self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning None has Python create an empty module, which `exec_module` then replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_NEW_PATHS[module.__name__])
