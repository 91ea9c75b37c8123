"""Sees which pretrained weights a model's factory loads, and from where.

A finished model does not say that. It has no revision, a part that was taken out of it has no name, and its loader may
have renamed, fused or newly initialised tensors. So the public loaders are wrapped while the factory runs: the
`from_pretrained` of transformers and diffusers, `safetensors.torch.load_file` and `torch.load`.
"""

import functools
import importlib.abc
import importlib.machinery
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from raytrain_app.integrations.hub import cached_path, pinned_revision

# Every model of each library derives from one class, which is given here by its module.
_MODEL_CLASSES = {"transformers.modeling_utils": "PreTrainedModel", "diffusers.models.modeling_utils": "ModelMixin"}
# The loaders are global, so only one thread at a time may wrap them.
_LOCK = threading.RLock()


class Loading(NamedTuple):
    """One call of a loader."""

    # This is the folder, file or Hub name that the caller gave.
    given: str
    subfolder: str = ""
    # This is the local path of the model's config.json, which for a Hub model lies in the cache.
    config_file: str | None = None
    # This is None for a safetensors file, from which the tensors can be read again.
    tensors: list[Tensor] | None = None


@contextmanager
def watch_loading(on_loading: Callable[[Loading], None]) -> Iterator[None]:
    """Calls `on_loading` after each call of a loader on this thread, before the caller can change the weights."""
    with _LOCK, ExitStack() as stack:
        _Watch(on_loading, stack).start()
        yield


class _Watch(importlib.abc.MetaPathFinder):
    """Wraps the loaders until `stack` is closed. As a finder, it also sees a library that the factory imports."""

    def __init__(self, on_loading: Callable[[Loading], None], stack: ExitStack) -> None:
        self._on_loading = on_loading
        self._stack = stack
        # Only this thread's calls are reported. It is None within a loader, which may call others, and after the end.
        self._thread: int | None = threading.get_ident()

    def start(self) -> None:
        self._stack.callback(setattr, self, "_thread", None)
        self._replace(torch, "load", self._watched(torch.load, _call_torch_load))
        # A factory's module has often imported `load_file` itself, so the function that it calls is wrapped.
        self._replace(safetensors.torch, "safe_open", self._watched(safetensors.torch.safe_open, _call_safe_open))
        for name in _MODEL_CLASSES.keys() & sys.modules.keys():
            self._wrap_models_of(sys.modules[name])
        sys.meta_path.insert(0, self)
        self._stack.callback(sys.meta_path.remove, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _MODEL_CLASSES else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            del loader.exec_module
            execute(module)
            self._wrap_models_of(module)

        loader.exec_module = execute_and_wrap
        return spec

    def _wrap_models_of(self, module: Any) -> None:
        cls = getattr(module, _MODEL_CLASSES[module.__name__])
        watched = self._watched(cls.from_pretrained.__func__, _call_from_pretrained)
        self._replace(cls, "from_pretrained", classmethod(watched))

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self._stack.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def _watched(self, loader: Any, call: Callable[..., tuple[Any, Loading | None]]) -> Callable[..., Any]:
        @functools.wraps(loader, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident():
                return loader(*args, **kwargs)
            self._thread = None
            try:
                result, loading = call(loader, *args, **kwargs)
                if loading is not None:
                    self._on_loading(loading)
                return result
            finally:
                self._thread = threading.get_ident()

        return watched


def _call_from_pretrained(
    loader: Any, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> tuple[Any, Loading | None]:
    if pretrained_model_name_or_path is None:
        return loader(cls, None, *args, **options), None
    given = os.fspath(pretrained_model_name_or_path)
    # A configuration that the caller has already loaded may not be that of the pinned revision.
    if options.get("config") is None and (revision := pinned_revision(given)):
        options["revision"] = revision
    wants_info = options.pop("output_loading_info", False)
    model, info = loader(cls, pretrained_model_name_or_path, *args, output_loading_info=True, **options)

    new_names = {*info.get("missing_keys", ()), *(name for name, *_ in info.get("mismatched_keys", ()))}
    named = [*model.named_parameters(), *model.named_buffers()]
    tensors = [tensor.detach() for name, tensor in named if name not in new_names]
    subfolder = options.get("subfolder") or ""
    loading = Loading(given, subfolder, _config_file(given, subfolder, options), tensors)
    return (model, info) if wants_info else model, loading


def _config_file(given: str, subfolder: str, options: Mapping[str, Any]) -> str | None:
    file_name = os.path.join(subfolder, "config.json")
    if os.path.exists(given):
        path = os.path.join(given, file_name)
        return path if os.path.isfile(path) else None
    # The auto classes of transformers pass on a revision whose commit they have looked up.
    revision = getattr(options.get("revision"), "resolved", options.get("revision"))
    return cached_path(given, file_name, revision=revision, cache_dir=options.get("cache_dir"))


def _call_torch_load(loader: Any, /, f: Any, *args: Any, **options: Any) -> tuple[Any, Loading | None]:
    result = loader(f, *args, **options)
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return result, None
    return result, Loading(os.fspath(path), tensors=list(_tensors_in(result)))


def _call_safe_open(loader: Any, /, filename: Any, *args: Any, **options: Any) -> tuple[Any, Loading]:
    return loader(filename, *args, **options), Loading(os.fspath(filename))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach()
    elif isinstance(value, nn.Module):
        yield from _tensors_in([*value.parameters(), *value.buffers()])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
