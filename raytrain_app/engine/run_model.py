"""Builds a model that is fine-tuned, or that starts from a fine-tuned run.

The factory's weights are traced to their sources, those of `run.init_from` are loaded, the adapters are added, and the
frozen tensors are hashed. All that happens before `model.py` rounds any of them to the training precision.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.core.notes import Note
from raytrain_app.engine.guard.buffers import is_small_persistent_buffer
from raytrain_app.engine.model import BuiltModel, build_model
from raytrain_app.engine.warm_start import WarmStart, adapt_from_earlier
from raytrain_app.finetune.adapt import adapt
from raytrain_app.model_state.base.assembly import building_on
from raytrain_app.model_state.base.checksums import checksum
from raytrain_app.model_state.base.record import BaseRecord, Source
from raytrain_app.model_state.base.sources import Origins, build_and_trace, has_values
from raytrain_app.model_state.saved import SavedModel
from raytrain_app.model_state.slots import find_slots


@dataclass
class FrozenTensors:
    """A model's dense frozen parameters and persistent buffers, as they were before any rounding."""

    origins: Origins
    checksums: dict[str, str]
    sizes: dict[str, int]
    # These are the tensors that the factory loads from a lasting source.
    sourced: set[str]
    # A small buffer is in the base only if it has a source. Any other is saved with the trained weights.
    small_buffers: set[str]
    # These are the values to store in `base/`. They share the model's memory until that is rounded or moved.
    unsourced: dict[str, Tensor]
    # These are the buffers that are not persistent, and that a pretrained model has computed for itself.
    tables: set[str]

    def sources_of(self, names: Collection[str]) -> list[Source]:
        checksums = {name: value for name, value in self.checksums.items() if name in self.sourced and name in names}
        return self.origins.sources_of(checksums, self.sizes)


class RunModel(NamedTuple):
    built: BuiltModel
    # This is None unless the job fine-tunes.
    frozen: FrozenTensors | None
    # This is None unless the model has an earlier run's weights.
    warm_start: WarmStart | None


def build_run_model(
    task: Task,
    config: ResolvedConfig,
    device: torch.device,
    *,
    record: BaseRecord | None,
    earlier: SavedModel | None,
    before_moving: Callable[[nn.Module], None] | None = None,
) -> RunModel:
    """`record` is the run's base, if it has one yet. With `earlier`, the model starts from that run's weights."""
    frozen = None
    warm_start = None

    def make() -> tuple[nn.Module, list[Note]]:
        nonlocal frozen, warm_start
        with building_on(record or (earlier.base if earlier else None)):
            model, origins = build_and_trace(task.build_model)
        if earlier is None:
            notes = adapt(model, config.finetune, is_warm_started=bool(config.run.init_from))
        else:
            warm_start, notes = adapt_from_earlier(
                model, earlier, config.finetune, seen=origins.seen, embodiment_count=len(task.data.embodiments)
            )
        if config.finetune.is_active:
            frozen = _find_frozen(model, origins, rewritten_ids=warm_start.rewritten_ids if warm_start else ())
        return model, notes

    built = build_model(task, config, device, make=make, before_moving=before_moving)
    return RunModel(built, frozen, warm_start)


def _find_frozen(model: nn.Module, origins: Origins, rewritten_ids: Collection[int]) -> FrozenTensors:
    frozen = FrozenTensors(
        origins, checksums={}, sizes={}, sourced=set(), small_buffers=set(), unsourced={}, tables=set()
    )
    for name, slot in find_slots(model).items():
        tensor = slot.get()
        if tensor is None or not has_values(tensor) or (slot.is_parameter and tensor.requires_grad):
            continue
        if not slot.is_persistent:
            if checksum(tensor) in origins.lasting:
                frozen.tables.add(name)
            continue
        frozen.checksums[name] = checksum(tensor)
        frozen.sizes[name] = tensor.numel()
        # An earlier run may have put a pretrained tensor's values where the factory does not.
        if frozen.checksums[name] in origins.lasting and id(tensor) not in rewritten_ids:
            frozen.sourced.add(name)
        if is_small_persistent_buffer(slot):
            frozen.small_buffers.add(name)
        elif name not in frozen.sourced:
            frozen.unsourced[name] = tensor.detach()
    return frozen
