"""Makes an environment that is registered with gymnasium."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raytrain_app.errors import JobError
from raytrain_app.integrations.extras import import_extra


def make_registered(env_id: str, args: Mapping[str, Any], *, renders: bool) -> Any:
    """With `renders`, it asks for RGB frames, unless `args` chooses a mode or the environment takes none."""
    gymnasium = import_extra("gymnasium", needed_by=f"The environment {env_id}")
    namespace, slash, _ = env_id.partition("/")
    if slash and ":" not in env_id and env_id not in gymnasium.registry:
        _import_namespace(namespace)
    try:
        if renders and "render_mode" not in args:
            with suppress(TypeError):
                return gymnasium.make(env_id, **args, render_mode="rgb_array")
        return gymnasium.make(env_id, **args)
    except gymnasium.error.UnregisteredEnv as error:
        raise JobError(
            f"gymnasium has no {env_id}: {error} Install its package, and name that first, as in package:{env_id}."
        ) from None


def _import_namespace(namespace: str) -> None:
    """A package registers its environments when it is imported, and by custom under its own name."""
    try:
        importlib.import_module(namespace)
    except ModuleNotFoundError as error:
        if error.name != namespace:
            raise
