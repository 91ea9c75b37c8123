"""A fine-tuning run's base on one rank: how it is recorded, verified, and kept out of the run's state.

No rank ever sends its base to another. Each builds its own and then adopts the run's record: it compares the checksums
of the tensors that have a source, and reads from `base/` those of the others that it has built differently.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.memory import copy_to_host
from raytrain_app.engine.model_checkpoint import model_entries
from raytrain_app.engine.run_model import RunModel
from raytrain_app.errors import JobError, format_list
from raytrain_app.model_state.base import store
from raytrain_app.model_state.base.assembly import assign, install_stored, require_same_base
from raytrain_app.model_state.base.checksums import QuickChecksum, checksum, quick_checksum
from raytrain_app.model_state.base.record import BaseRecord, Source
from raytrain_app.model_state.shards import RowShard, own_rows
from raytrain_app.model_state.slots import find_slots
from raytrain_app.utils.storage import Location

_MAX_LISTED_NAMES = 3


class RunBase:
    """No method runs a collective. `rebuild` builds the factory's model again, unrounded and with its adapters."""

    def __init__(
        self, built: RunModel, run_folder: Location | None, rebuild: Callable[[BaseRecord], nn.Module]
    ) -> None:
        self._folder = None if run_folder is None else run_folder / store.FOLDER
        self._rebuild = rebuild
        # This is None until the rank has adopted the run's record.
        self.record: BaseRecord | None = None
        # These show whether a tensor of the base still has its values. They are taken in the training precision.
        self._quick_checksums: dict[str, QuickChecksum] = {}
        # These are host copies of the model's entries from before the first step, without the frozen weights.
        self.initial_entries: dict[str, Any] = {}
        self.take_build(built)

    def take_build(self, built: RunModel) -> None:
        """Takes over the account of a model whose values the rank's own model has."""
        assert built.frozen is not None
        self._frozen = built.frozen
        self.warm_start = built.warm_start
        self.record = None

    @property
    def names(self) -> set[str]:
        """The names of the frozen parameters and the large buffers, which are the same on every rank."""
        return self._frozen.checksums.keys() - self._frozen.small_buffers

    def attach(self, buffers: Buffers) -> None:
        """Call it while the model has its initial values."""
        self._buffers = buffers
        if self.warm_start is not None:
            self.warm_start.tell(buffers)
        entries = model_entries(buffers, omitted=self.names)
        tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        shards = {key: value for key, value in entries.items() if isinstance(value, RowShard)}
        rows = copy_to_host({key: shard.local for key, shard in shards.items()})
        shard_copies = {key: replace(shard, local=rows[key]) for key, shard in shards.items()}
        self.initial_entries = entries | copy_to_host(tensors) | shard_copies

    def create_record(self, before_each_file: Callable[[], None]) -> BaseRecord:
        """Makes this rank's base that of a new run, and stores what has no lasting source."""
        if self.record is not None:
            # An earlier group was lost before its first step.
            return self.record
        frozen = self._frozen
        stored = store.plan_files(frozen.unsourced, frozen.checksums)
        tensors = {name: value for name, value in frozen.checksums.items() if name in stored or name in frozen.sourced}
        record = BaseRecord(frozen.sources_of(frozen.sourced), tensors, stored)
        if self._folder is not None:
            store.write_stored(self._folder, record, frozen.unsourced, before_each_file)
        return record

    def current_sources(self, record: BaseRecord) -> list[Source]:
        """Returns where this rank has found the record's tensors, since a source may have moved."""
        return self._frozen.sources_of(set(record.sourced_names)) or record.sources

    def adopt(self, record: BaseRecord) -> None:
        """Makes the model's base the recorded one, or raises JobError."""
        if self.record is None or self.record.tensors != record.tensors:
            self._install(record)
        self.record = record

    def changed_names(self) -> set[str]:
        """Returns the tensors of the base that training has changed, or may change. It reads all their values."""
        names = self._quick_checksums.keys()
        return self._altered_names(names) | (names & self._buffers.changing_names)

    def omitted_tables(self) -> set[str]:
        """Returns the pretrained models' constant buffers that are not persistent, which every rank builds itself."""
        return self._frozen.tables - self._buffers.changing_names

    def restore(self, but_for: Collection[str]) -> None:
        """Gives their first values back to the tensors that have changed since the state that is being loaded."""
        assert self.record is not None
        slots = self._buffers.slots
        unknown_names = self.names.difference(self.record.tensors, but_for)
        if new_names := sorted(name for name in unknown_names if slots[name].is_parameter):
            raise JobError(
                f"The model has changed since this run began: {format_list(new_names, _MAX_LISTED_NAMES)} is new. "
                "Use a new run.name, and set run.init_from to this run."
            )
        names = self._altered_names(self._quick_checksums.keys() - but_for)
        for name, values in self._first_values(self.record, names).items():
            assign(slots[name], values, self._buffers.device)

    def _install(self, record: BaseRecord) -> None:
        frozen = self._frozen
        require_same_base(record, frozen.checksums, frozen.origins.seen)
        if now_trained := sorted(record.stored.keys() & self._buffers.trained_names):
            raise JobError(
                f"The model has changed since this run began: {format_list(now_trained, _MAX_LISTED_NAMES)} used to be "
                "frozen. Use a new run.name, and set run.init_from to this run."
            )
        differing = [name for name in record.stored if frozen.checksums.get(name) != record.tensors[name]]
        if self._folder is not None:
            install_stored(record, self._buffers.slots, self._folder, differing)
        elif differing:
            raise JobError("The ranks have built different frozen weights, and have no folder to share them through.")
        frozen.checksums.update({name: record.tensors[name] for name in differing})
        frozen.unsourced.clear()
        # A small buffer may already have been given another rank's later values.
        self._quick_checksums = {
            name: quick_checksum(self.initial_entries.get(f"model/{name}", self._own_values(name)))
            for name in record.tensors
        }
        self._buffers.take_checksums()

    def _altered_names(self, names: Collection[str]) -> set[str]:
        return {name for name in names if quick_checksum(self._own_values(name)) != self._quick_checksums[name]}

    def _own_values(self, name: str) -> Tensor | None:
        tensor = self._buffers.slots[name].get()
        return None if tensor is None else own_rows(tensor)

    def _first_values(self, record: BaseRecord, names: set[str]) -> Mapping[str, Tensor]:
        values = {name: self.initial_entries[f"model/{name}"] for name in names & self._frozen.small_buffers}
        if stored_names := names.intersection(record.stored):
            if self._folder is None:
                raise JobError("Frozen weights have changed, and there is no folder to read their first values from.")
            values.update(store.read_stored(self._folder, record, stored_names))
        if remaining := names - values.keys():
            slots = find_slots(self._rebuild(record))
            rebuilt = {name: tensor for name in remaining if (tensor := slots[name].get()) is not None}
            checksums = {name: checksum(tensor) for name, tensor in rebuilt.items()}
            require_same_base(record, checksums, self._frozen.origins.seen, remaining)
            values |= rebuilt
        return values
