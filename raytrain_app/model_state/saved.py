"""Opens the trained model that a user means by a path: an export, or a checkpoint."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from raytrain_app.config.finetune import Finetune
from raytrain_app.errors import JobError
from raytrain_app.export import files_of_weights, find_export, format_version_for, read_meta, stream_weights
from raytrain_app.model_state import checkpoint_files
from raytrain_app.model_state.base import store
from raytrain_app.model_state.base.record import BaseRecord
from raytrain_app.model_state.checkpoint_files import DamagedCheckpoint, Manifest, read_manifest
from raytrain_app.model_state.encoding import decode, tensor_to_bytes, unpack_sparse
from raytrain_app.model_state.exported import read_extra
from raytrain_app.model_state.part_files import PartFile
from raytrain_app.model_state.part_reader import PartReader, checksum_blocks
from raytrain_app.model_state.stored import StoredTensor, read_whole
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors, stream_tensors

_MODEL_PREFIXES = ("model/", "sparse/model/", "extra_state/")
_EMA_PREFIX = "ema/"


class NamedState(NamedTuple):
    """A saved model's state, for loading by name."""

    # These are read as they are needed. The value of a buffer that has become None is None.
    items: Iterator[tuple[str, Any]]
    # These are tensors that training has changed, and that a state dict would not cover.
    changed: set[str]
    # These may have another layout than the model is built with.
    resizable: set[str]


@dataclass(frozen=True)
class SavedModel:
    folder: Location
    # For a checkpoint, this is what an export of the same step would hold, without scores and checksums.
    meta: dict[str, Any]
    # This is None for an export.
    manifest: Manifest | None = None

    @property
    def finetune(self) -> Finetune:
        return Finetune.model_validate(self.meta.get("finetune", {}))

    @property
    def base(self) -> BaseRecord | None:
        return BaseRecord.from_json(self.meta["base"]) if "base" in self.meta else None

    @property
    def run_folder(self) -> Location:
        """The folder around the model, which is that of its run unless it has been copied."""
        parent = self.folder.parent
        return parent.parent if self.manifest and parent.name == checkpoint_files.FOLDER else parent

    @property
    def base_folder(self) -> Location:
        """A copy of the model may have its run's `base/` inside it, as well as beside it."""
        inside = self.folder / store.FOLDER
        return inside if inside.exists() else self.run_folder / store.FOLDER

    def read_checkpoint_entries(self, weights: str | None) -> dict[str, Any]:
        """Returns a checkpoint's entries for the model, with the EMA's weights if it has any and they are wanted."""
        assert self.manifest is not None
        return self.manifest.values["state"] | dict(self._stream_checkpoint(weights))

    def read_by_name(self, device: torch.device, *, lazy: bool = False) -> NamedState:
        """Returns all that the run has saved of its model, with the EMA's weights if there are any.

        With `lazy`, a StoredTensor takes the place of each dense tensor of the weights. It can be read many times.
        """
        if self.manifest is None:
            extra = read_extra(self.folder, self.meta, device=device)
            weights = self._open_export().items() if lazy else stream_weights(self.folder, self.meta)
            items = chain(extra.resized.items(), weights, extra.state_dict.items(), extra.buffers.items())
            return NamedState(items, changed={*extra.resized, *extra.buffers}, resizable=set(extra.resized))
        state = self.manifest.values["state"]
        changed = set(state.get("changing_tensors", ()))
        absent = dict.fromkeys(changed.intersection(state.get("absent_buffers", ())))
        stored = self._open_checkpoint(weights=None).items() if lazy else self._stream_checkpoint(weights=None)
        return NamedState(chain(absent.items(), _decode(stored, device)), changed=changed, resizable=changed)

    def _open_export(self) -> dict[str, StoredTensor]:
        with self._refusing_damage():
            checksums = {name: self.meta["sha256"][name] for name in files_of_weights(self.folder, self.meta)}
            return self._open({name: checksum_blocks(self.folder / name, each) for name, each in checksums.items()})

    def _open_checkpoint(self, weights: str | None) -> dict[str, StoredTensor]:
        assert self.manifest is not None
        with self._refusing_damage():
            files = self.manifest.parts
            if files is None:
                file = self.folder / checkpoint_files.TENSORS_FILE
                files = {file.name: checksum_blocks(file, self.manifest.tensors_sha256 or "")}
            stored = self._open(files)
        return {new_key: stored[key] for key, new_key in self._choose(weights, list(stored)).items()}

    def _open(self, files: Mapping[str, PartFile]) -> dict[str, StoredTensor]:
        def read_elements(tensor: StoredTensor, start: int, stop: int) -> Tensor:
            with self._refusing_damage():
                return tensor.read_elements(start, stop)

        tensors = PartReader(self.folder, files).open_tensors()
        return {key: replace(tensor, read_elements=partial(read_elements, tensor)) for key, tensor in tensors.items()}

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedTensors as error:
            advice = "Copy the checkpoint again, or use another." if self.manifest else "Copy the folder again."
            raise JobError(f"{error}. {advice}") from None

    def _stream_checkpoint(self, weights: str | None) -> Iterator[tuple[str, Tensor]]:
        assert self.manifest is not None
        if self.manifest.parts is not None:
            yield from ((key, stored.read()) for key, stored in self._open_checkpoint(weights).items())
            return
        file = self.folder / checkpoint_files.TENSORS_FILE
        with self._refusing_damage():
            yield from stream_tensors(file, sha256=self.manifest.tensors_sha256, choose=partial(self._choose, weights))

    def _choose(self, weights: str | None, keys: list[str]) -> Mapping[str, str]:
        """Leaves out the optimiser's state, and puts the EMA in the place of the trained weights."""
        averages = {key: f"model/{key.removeprefix(_EMA_PREFIX)}" for key in keys if key.startswith(_EMA_PREFIX)}
        choices = ["model", "ema"] if averages else ["model"]
        if weights and weights not in choices:
            raise JobError(f"{self.folder} has no {weights!r} weights. It has: {', '.join(choices)}.")
        if weights == "model":
            averages = {}
        replaced = set(averages.values())
        return averages | {key: key for key in keys if key.startswith(_MODEL_PREFIXES) and key not in replaced}


def open_saved(location: Location) -> SavedModel:
    """Opens a checkpoint's folder, an export's folder, or the `best/` or else the `final/` of a run's folder."""
    if not (location / checkpoint_files.MANIFEST_FILE).is_file():
        folder = find_export(location)
        return SavedModel(folder, read_meta(folder))
    try:
        manifest = read_manifest(location)
    except DamagedCheckpoint as error:
        raise JobError(f"The checkpoint {location} is damaged ({error}). Copy it again, or use another.") from None
    state = manifest.values["state"]
    meta = {"step": state["step"], "updates": state["updates"]}
    if "base" in state:
        meta["base"] = state["base"]
    if "description" in manifest.values:
        meta |= manifest.values["description"]["meta"]
    else:
        meta |= _describe_from_run_folder(location, manifest)
    return SavedModel(location, {"format_version": format_version_for(meta), **meta}, manifest)


def read_run_file(run_folder: Location) -> dict[str, Any]:
    """Returns the values of the folder's run.json, or an empty dict if it has none that can be read."""
    file = run_folder / "run.json"
    with suppress(ValueError, TypeError):
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    return {}


def _decode(entries: Iterable[tuple[str, Tensor | StoredTensor]], device: torch.device) -> Iterator[tuple[str, Any]]:
    """Turns a checkpoint's entries for the model into the model's own names and values."""
    for stored_key, stored in entries:
        if stored_key.startswith("model/"):
            yield stored_key.removeprefix("model/"), stored
            continue
        ((key, tensor),) = unpack_sparse({stored_key: read_whole(stored)}).items()
        kind, _, name = key.partition("/")
        yield name, tensor if kind == "model" else decode(tensor_to_bytes(tensor), device)


def _describe_from_run_folder(checkpoint: Location, manifest: Manifest) -> dict[str, Any]:
    """The checkpoints of earlier releases do not say which model they hold."""
    run_folder = checkpoint.parent.parent
    run = read_run_file(run_folder)
    config_file = run_folder / "config.yaml"
    if run.get("id") != manifest.values["run_id"] or not config_file.is_file():
        raise JobError(
            f"{checkpoint} is from a release whose checkpoints do not describe their model. "
            "Put it back into the checkpoints/ of its own run, which has the run.json and config.yaml that do."
        )
    with suppress(JobError):
        # An export also has what `describe_model` gave, such as the tokenizer.
        meta = read_meta(find_export(run_folder))
        return {key: meta[key] for key in ("format_version", "seed", "task", "model", "data")}
    try:
        # The file was written from validated values, so YAML's own types are the right ones.
        job = yaml.safe_load(config_file.read_bytes())
        described = {"seed": job["run"]["seed"], "task": job["task"], "model": None, "data": run["data"]}
        return {"format_version": run["format_version"], **described}
    except (yaml.YAMLError, KeyError, TypeError):
        raise JobError(f"The config.yaml or run.json in {run_folder} is damaged. Copy the folder again.") from None
