"""Puts a model together on a recorded base, and explains a base that has changed or gone."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations.hub import pinned
from raytrain_app.integrations.huggingface import describe_failure
from raytrain_app.model_state.base.checksums import checksum
from raytrain_app.model_state.base.moves import advice, describe_gone, gone_sources
from raytrain_app.model_state.base.record import BaseRecord, Source
from raytrain_app.model_state.base.sources import has_values
from raytrain_app.model_state.base.store import read_stored
from raytrain_app.model_state.slots import Slot
from raytrain_app.model_state.stored import as_entry, load_into
from raytrain_app.utils.storage import Location

_MAX_LISTED_NAMES = 3


@contextmanager
def building_on(record: BaseRecord | None) -> Iterator[None]:
    """Has the body load the base's Hub models at their recorded revisions, and explains a failure to load the base."""
    if record is None:
        yield
        return
    try:
        with pinned(record.revisions):
            yield
    except Exception as error:
        cause = f"Building the model failed with: {describe_failure(error)}"
        if gone := gone_sources(record):
            raise JobError(f"{describe_gone(gone)}\n{cause}") from error
        for source in record.sources:
            if source.given in str(error):
                raise JobError(f"Cannot load this run's base, {source}. {advice(source)}\n{cause}") from error
        raise


def checksums_of(slots: Mapping[str, Slot], names: Collection[str]) -> dict[str, str]:
    """Returns the checksums of those of the named tensors that the model has."""
    tensors = {name: slots[name].get() for name in names if name in slots}
    return {name: checksum(tensor) for name, tensor in tensors.items() if tensor is not None and has_values(tensor)}


def require_same_base(
    record: BaseRecord, checksums: Mapping[str, str], seen: Collection[Source], names: Collection[str] | None = None
) -> None:
    """Raises JobError unless the factory has loaded the recorded base. `seen` are the sources that it has loaded.

    It compares the named tensors, or else all that have a source.
    """
    names = record.sourced_names if names is None else names
    differing = [name for name in names if checksums.get(name) != record.tensors[name]]
    configs = {source.config for source in seen if source.config}
    if differing:
        count = f"{len(differing):,} of its {len(names):,} frozen tensors"
        change = f"{count} differ or are missing ({format_list(differing, _MAX_LISTED_NAMES)})"
    elif names and configs and any(source.config not in (None, *configs) for source in record.sources):
        change = "its config.json differs"
    else:
        return
    loaded = format_list(dict.fromkeys(map(str, seen))) if seen else "no pretrained weights"
    on_hub = [source for source in record.sources if source.revision]
    remedy = f' Have the factory pass revision="{on_hub[0].revision}" to from_pretrained.' if on_hub else ""
    raise JobError(
        f"The base model has changed: {change}. The run was trained on {record.describe_sources()}, and holds only "
        f"what it trained. task.model now loads {loaded}.{remedy} {advice(record.sources[0])}"
    )


def install_stored(record: BaseRecord, slots: Mapping[str, Slot], folder: Location, names: Collection[str]) -> None:
    """Gives the model these tensors from the run's `base/`. Raises JobError if they do not fit it."""
    for name, values in read_stored(folder, record, names):
        tensor = slots[name].get() if name in slots else None
        if tensor is None or tensor.shape != values.shape:
            raise JobError(
                f"The model has changed since this run was trained: it has no {name} of shape {list(values.shape)}."
            )
        load_into(as_entry(tensor), values)


def assign(slot: Slot, values: Tensor, device: torch.device) -> None:
    """Gives a slot these values. If their shape is the same, the slot keeps its memory and its type."""
    tensor = slot.get()
    if tensor is not None and tensor.shape == values.shape:
        load_into(as_entry(tensor), values)
    else:
        slot.replace(values.to(device, copy=True))
