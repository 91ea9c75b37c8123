"""Learns which of a model's values come from a lasting source.

A tensor counts as coming from one only if it has exactly the values that a loader has read from there, or those values
rounded to 16 bits. Its name plays no part, and whatever the factory has computed or edited does not count.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from raytrain_app.core.preview import preserved_generators
from raytrain_app.integrations.hub import parse_cached_path
from raytrain_app.integrations.load_watch import Loading, watch_loading
from raytrain_app.integrations.preloaded import load_sources_again
from raytrain_app.model_state.base.checksums import checksum
from raytrain_app.model_state.base.record import Source
from raytrain_app.model_state.sparse import is_sparse
from raytrain_app.utils.storage import Location
from raytrain_app.utils.submission import is_in_job_folder
from raytrain_app.utils.tensor_stream import DamagedTensors, stream_tensors

_NARROW_TYPES = (torch.bfloat16, torch.float16)
# Saving a model again may change these keys of its configuration, and those that begin with an underscore.
_INCIDENTAL_KEYS = ("transformers_version", "dtype", "torch_dtype", "use_cache")
_CONFIG_CHECKSUM_LENGTH = 16


@dataclass(frozen=True)
class Origins:
    """What a factory has loaded."""

    # These are all its sources, whether or not they last.
    seen: list[Source]
    # This has the lasting source of each checksum that has one.
    lasting: dict[str, Source]

    def sources_of(self, checksums: Mapping[str, str], sizes: Mapping[str, int]) -> list[Source]:
        """Returns the lasting sources of the named tensors, from the one that gives the most values to the least."""
        totals: Counter[Source] = Counter()
        for name, value in checksums.items():
            if value in self.lasting:
                totals[self.lasting[value]] += sizes[name]
        return [source for source, _ in totals.most_common()]


def build_and_trace(build: Callable[[], nn.Module]) -> tuple[nn.Module, Origins]:
    """Returns the model that `build` returns, and where its values come from."""
    loadings: list[tuple[Loading, Source, set[str]]] = []

    def record(loading: Loading) -> None:
        loadings.append((loading, source_of(loading), {checksum(tensor) for tensor in _tensors_of(loading)}))

    with watch_loading(record):
        model = build()
        if not loadings:
            with preserved_generators():
                load_sources_again(model)
    lasting: dict[str, Source] = {}
    for loading, source, checksums in loadings:
        # This is asked only now, because a factory may download its weights to a temporary folder.
        if _lasts(source):
            for value in (*checksums, *_rounded_checksums(loading, checksums, model)):
                lasting.setdefault(value, source)
    origins = Origins(seen=[source for _, source, _ in loadings], lasting=lasting)
    # A module that was imported meanwhile may keep a wrapped loader, and through it the loaded tensors.
    loadings.clear()
    return model, origins


def source_of(loading: Loading) -> Source:
    name = loading.given
    subfolder = loading.subfolder
    revision = None
    if os.path.exists(name):
        name = os.path.abspath(name)
        # A pipeline loads its parts from the Hub's cache, by their paths.
        if cached := parse_cached_path(os.path.join(name, subfolder)):
            name, revision, subfolder = cached
    elif cached := parse_cached_path(loading.config_file or ""):
        revision = cached.revision
    return Source(name, revision, subfolder, given=loading.given, config=_config_checksum(loading.config_file))


def has_values(tensor: Tensor) -> bool:
    """Returns whether a tensor is dense, and so has a checksum."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    return not is_special and not is_sparse(tensor)


def _lasts(source: Source) -> bool:
    if not source.is_local:
        return True
    path = Path(source.name)
    # A run replaces its exports and deletes its checkpoints.
    is_a_runs_file = path.is_file() and any((folder / "run.json").is_file() for folder in path.parents[1:3])
    return path.exists() and not is_a_runs_file and not is_in_job_folder(Location.of(path))


def _tensors_of(loading: Loading) -> Iterator[Tensor]:
    if loading.tensors is not None:
        yield from filter(has_values, loading.tensors)
        return
    # Tensors that cannot be read here count as having no source, and are stored.
    with suppress(DamagedTensors):
        for _, tensor in stream_tensors(Location.of(loading.given)):
            yield tensor


def _rounded_checksums(loading: Loading, checksums: set[str], model: nn.Module) -> Iterable[str]:
    """Returns the checksums that the loaded tensors have if the factory has cast them to the model's 16-bit types."""
    tensors = filter(has_values, (*model.parameters(), *model.buffers()))
    layouts = {(tensor.shape, tensor.dtype) for tensor in tensors if tensor.dtype in _NARROW_TYPES}
    for tensor in _tensors_of(loading) if layouts else ():
        dtypes = [dtype for dtype in _NARROW_TYPES if dtype != tensor.dtype and (tensor.shape, dtype) in layouts]
        if dtypes and checksum(tensor) in checksums:
            yield from (checksum(tensor.to(dtype)) for dtype in dtypes)


def _config_checksum(file: str | None) -> str | None:
    if file is None:
        return None
    try:
        values = json.loads(Path(file).read_bytes(), object_hook=_without_incidental_keys)
    except ValueError:
        # The factory has passed a configuration of its own.
        return None
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:_CONFIG_CHECKSUM_LENGTH]


def _without_incidental_keys(values: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if not key.startswith("_") and key not in _INCIDENTAL_KEYS}
