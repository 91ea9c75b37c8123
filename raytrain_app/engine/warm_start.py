"""Loads the weights of the earlier run that `run.init_from` names.

Weights are matched by name. Adapters rename them, so they are loaded while the model has the earlier run's adapters,
or none if that had none. Those adapters are then kept if the job asks for the same, and are otherwise merged.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.config.finetune import Finetune
from raytrain_app.core.notes import Note
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.model import format_layers
from raytrain_app.errors import JobError, format_differences
from raytrain_app.finetune.adapt import adapt, adapted_part
from raytrain_app.integrations.merging import merge_adapters
from raytrain_app.model_state.base.assembly import checksums_of, require_same_base
from raytrain_app.model_state.base.record import Source
from raytrain_app.model_state.base.store import read_one_stored, read_stored
from raytrain_app.model_state.deferred.recording import defer_parameters, is_deferring, read_deferred
from raytrain_app.model_state.exported import is_extra_state_key
from raytrain_app.model_state.saved import SavedModel
from raytrain_app.model_state.slots import Layout, Slot, find_slots, has_same_bits, layout_of, overwrite
from raytrain_app.model_state.sparse import is_sparse
from raytrain_app.model_state.stored import StoredTensor


@dataclass
class WarmStart:
    """What loading an earlier run has done to a model."""

    # These sentences are for the user.
    message: str = ""
    # This run's exports must hold these tensors too, even if its own steps leave them as they are.
    changed_names: set[str] = field(default_factory=set)
    # These are the layouts that resized tensors were built with.
    built_layouts: dict[str, Layout | None] = field(default_factory=dict)
    # These are the ids of the tensors that no longer have the factory's values.
    rewritten_ids: set[int] = field(default_factory=set)

    def tell(self, buffers: Buffers) -> None:
        buffers.set_changing(buffers.changing_names | self.changed_names)
        buffers.set_built_layouts(self.built_layouts)
        buffers.take_checksums()


def warm_start(model: nn.Module, earlier: SavedModel, *, buffers: Buffers, embodiment_count: int) -> str:
    """Loads a run that was not fine-tuned into a model that is not, and returns sentences about it."""
    result = _Loader(model, earlier, buffers.device, embodiment_count, in_place=False).load(seen=())
    result.tell(buffers)
    return result.message


def adapt_from_earlier(
    model: nn.Module, earlier: SavedModel, settings: Finetune, *, seen: Collection[Source], embodiment_count: int
) -> tuple[WarmStart, list[Note]]:
    """Gives a factory's model an earlier run's weights, and does what `adapt` does. `seen` are the model's sources."""

    def load() -> WarmStart:
        return _Loader(model, earlier, torch.device("cpu"), embodiment_count, in_place=True).load(seen)

    earlier_lora = earlier.finetune.lora
    if earlier_lora is None:
        result = load()
    elif earlier_lora == settings.model_dump(mode="json")["lora"]:
        notes = adapt(model, settings, is_warm_started=True)
        result = load()
        result.message += " Its adapters train on."
        return result, notes
    else:
        is_trained = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
        # Merging into 16 bits would round most of what the adapters have learnt away.
        _adapt_as_earlier(model.float(), earlier)
        result = load()
        merge_adapters(adapted_part(model))
        parameters = dict(model.named_parameters())
        if new_names := [name for name in parameters if name not in is_trained]:
            raise JobError(
                f"run.init_from: the adapters in {earlier.folder} cannot be merged into this model, because "
                f"{format_layers(new_names)} would need weights of its own that the model ties or lacks. Use that "
                "run's finetune.lora, or name the result of `raytrain export --merge` as the model."
            )
        for name, parameter in parameters.items():
            parameter.requires_grad = is_trained[name]
        result.message += " Its adapters are merged into the weights."
    if settings.lora is not None:
        result.message += " This job's adapters are new."
    return result, adapt(model, settings, is_warm_started=True)


def _adapt_as_earlier(model: nn.Module, earlier: SavedModel) -> None:
    try:
        adapt(model, Finetune(lora=earlier.finetune.lora))
    except JobError as error:
        raise JobError(f"run.init_from: the adapters in {earlier.folder} do not fit this model. {error}") from None


class _Loader:
    """With `in_place`, each tensor is written as soon as it is read, so that there is never a second model's worth."""

    def __init__(
        self, model: nn.Module, earlier: SavedModel, device: torch.device, embodiment_count: int, *, in_place: bool
    ) -> None:
        self._model = model
        self._earlier = earlier
        self._device = device
        self._embodiment_count = embodiment_count
        self._in_place = in_place
        self._slots = find_slots(model)
        self._state_dict = model.state_dict(keep_vars=True)
        self._result = WarmStart()
        self._for_load_state_dict: dict[str, Any] = {}
        self._old_shapes: dict[str, list[int]] = {}
        self._new_shapes: dict[str, list[int]] = {}
        # A tied tensor has several names, and a checkpoint or a base has only one of them.
        self._loaded_ids: set[int] = set()
        self._loaded_names: set[str] = set()
        self._unused_names: list[str] = []

    def load(self, seen: Collection[Source]) -> WarmStart:
        """New layers keep their initial values."""
        if is_deferring():
            defer_parameters(self._model)
        try:
            self._load_base(seen)
        except JobError as error:
            raise JobError(f"run.init_from: {error}") from None
        state = self._earlier.read_by_name(self._device, lazy=is_deferring())
        self._result.changed_names = state.changed
        self._load_items(state.items, resizable=state.resizable)
        if not self._old_shapes or self._old_shapes != self._new_shapes:
            differences = format_differences(self._old_shapes, self._new_shapes)
            raise JobError(
                f"run.init_from: the weights in {self._earlier.folder} do not fit this model. Use that run's "
                f"task.model and task.model_args.\n{differences or '  No tensor has the same name in both.'}"
            )
        self._model.load_state_dict(self._for_load_state_dict, strict=False)

        new_names = [
            name
            for name, value in self._state_dict.items()
            if name not in self._loaded_names and id(value) not in self._loaded_ids
        ]
        self._result.message = (
            f"Started from the weights in {self._earlier.folder}. New layers: {format_layers(new_names)}. "
            f"Left out: {format_layers(self._unused_names)}."
        )
        return self._result

    def _load_base(self, seen: Collection[Source]) -> None:
        """The earlier run does not hold the tensors that have a source, so this job's factory must have loaded them."""
        record = self._earlier.base
        if record is None:
            return
        names = [name for name in record.sourced_names if name in self._slots]
        require_same_base(record, checksums_of(self._slots, names), seen, names)
        self._loaded_ids.update(id(self._slots[name].get()) for name in names)
        self._unused_names += [name for name in record.sourced_names if name not in self._slots]
        folder = self._earlier.base_folder
        stored: Iterable[tuple[str, Tensor]] = read_stored(folder, record, record.stored)
        if is_deferring():
            stored = ((name, read_deferred(partial(read_one_stored, folder, record, name))) for name in record.stored)
        self._load_items(stored, resizable=())

    def _load_items(self, items: Iterable[tuple[str, Any]], resizable: Collection[str]) -> None:
        for name, old in items:
            slot = self._slots.get(name)
            if slot is None and name not in self._state_dict:
                self._unused_names.append(name)
            elif slot is None or slot.is_persistent or name in self._result.changed_names:
                self._loaded_names.add(name)
                values = read_deferred(old.read) if isinstance(old, StoredTensor) else old
                self._load_item(name, values, slot, is_resizable=name in resizable)

    def _load_item(self, name: str, old: Any, slot: Slot | None, *, is_resizable: bool) -> None:
        new = self._state_dict[name] if slot is None else slot.get()
        # Extra state has no fixed shape. Its module decides what it accepts.
        if slot is None and (is_extra_state_key(name) or not isinstance(new, Tensor)):
            self._for_load_state_dict[name] = old
            return
        old = self._with_new_embodiments(old, new)
        may_be_resized = is_resizable and not (new is not None and new.requires_grad)
        if slot is not None and (may_be_resized or new is None) and _differ_in_kind(old, new):
            self._result.built_layouts.setdefault(name, layout_of(new))
            slot.replace(None if old is None else old.to(self._device, copy=True))
            self._result.rewritten_ids.add(id(slot.get()))
            return
        if old is None or new is None:
            return

        self._old_shapes[name] = list(old.shape)
        self._new_shapes[name] = list(new.shape)
        if old.shape != new.shape:
            return
        is_written = id(new) in self._loaded_ids
        self._loaded_ids.add(id(new))
        if slot is not None and (self._in_place or name not in self._state_dict):
            self._write(new, old)
        elif not (self._in_place and is_written):
            self._result.rewritten_ids.add(id(new))
            self._for_load_state_dict[name] = old

    def _write(self, new: Tensor, old: Tensor) -> None:
        if has_same_bits(new.to(old.dtype), old):
            return
        self._result.rewritten_ids.add(id(new))
        if new.is_floating_point() and new.element_size() < old.element_size():
            # A factory may build in 16 bits, which would round the earlier run's weights.
            new.data = new.data.to(old.dtype)
        overwrite(new, old)

    def _with_new_embodiments(self, old: Tensor | None, new: Tensor | None) -> Tensor | None:
        """Adds the new embodiments' initial rows to an old table that has a row for each embodiment.

        The earlier run's embodiments keep their positions. A table whose rows have changed shape is returned as it is.
        """
        if old is None or new is None or old.shape[1:] != new.shape[1:]:
            return old
        old_count = len(self._earlier.meta["data"]["embodiments"])
        if _has_row_count(old, old_count) and _has_row_count(new, self._embodiment_count):
            return torch.cat([old, new.detach()[len(old) :].cpu()])
        return old


def _has_row_count(tensor: Tensor, row_count: int) -> bool:
    return not is_sparse(tensor) and tensor.ndim > 0 and len(tensor) == row_count


def _differ_in_kind(old: Tensor | None, new: Tensor | None) -> bool:
    """Returns whether one cannot be copied into the other. A frozen weight's type only follows the precision."""
    if old is not None and isinstance(new, nn.Parameter) and not is_sparse(new):
        return old.shape != new.shape
    return layout_of(old) != layout_of(new)
