"""Keeps the state that forward passes change the same on all ranks. `guard/buffers.py` says what that state is."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_app.engine.guard.buffers import MAX_WATCHED_PARAMETER_BYTES, Buffers
from raytrain_app.engine.parallel.group import Group, RankError
from raytrain_app.errors import format_list
from raytrain_app.model_state.slots import Layout, Slot, as_words, layout_of
from raytrain_app.model_state.sparse import parts_of

_MAX_LISTED_NAMES = 6
# Different hardware may round the optimiser's arithmetic differently, but by far less than this.
_NORM_TOLERANCE = 1e-4


class _Edit(NamedTuple):
    """The elements of a flattened parameter that a rank's forward passes changed, and their new values."""

    indices: np.ndarray
    values: np.ndarray


class _Changes(NamedTuple):
    """What a rank tells the others after a try that a plain broadcast of the guarded tensors would not cover."""

    # These are watched tensors that have changed for the first time.
    new_names: list[str]
    changed_extra_state: list[str]
    edits: dict[str, _Edit]
    extra_state: dict[str, bytes]
    failure: RankError | None


class _Evidence(NamedTuple):
    """What a rank knows about changes that no step watched."""

    # These are the frozen parameters whose checksums have changed.
    changed_names: set[str]
    # These two describe the trained parameters, which must be the same on all ranks.
    norms: dict[str, float]
    checksums: dict[str, list[int]]


class ModelSync:
    """Every rank must call each method, apart from `has_changes_to_tell` and `check_next_step`."""

    def __init__(self, buffers: Buffers, group: Group) -> None:
        self._buffers = buffers
        self._group = group
        self._checks_next_step = False
        # These are the checksums of the trained parameters between the passes and the update of a checked step.
        self._checksums_before_update: dict[str, list[int]] = {}

    def copy_from_rank_zero(self) -> None:
        """DDP has copied rank 0's trained parameters to all ranks, but it does not see the rest of the model.

        A fine-tuned model's base is left out, because the ranks compare its checksums instead. So are sharded
        parameters, of which each rank holds other rows.
        """
        omitted_names = self._buffers.base_names | self._buffers.sharded_names
        slots = [slot for name, slot in self._buffers.slots.items() if name not in omitted_names]
        self._copy([slot for slot in slots if self._is_untrained(slot) and slot.is_persistent], source=0)
        if self._group.world_size > 1 and self._buffers.extra_state.modules:
            states = self._group.all_gather_object(self._buffers.extra_state.read())
            self._buffers.extra_state.write({name: states[0][name] for name in _differing_keys(states)})
        self._buffers.take_checksums()

    def has_changes_to_tell(self) -> bool:
        """Returns whether this rank's try has changed more than the values of guarded tensors."""
        buffers = self._buffers
        if buffers.newly_changed_names() or buffers.extra_state.changed_names():
            return True
        if self._group.world_size == 1:
            return False
        return any(
            tracked.is_changed() if tracked.slot.name in buffers.trained_names else tracked.is_resized()
            for tracked in buffers.guarded
        )

    def check_next_step(self) -> None:
        """Has `find_missed` compare the trained parameters as the next applied step's passes leave them.

        Under `shard: optimizer`, each update makes the ranks' weights equal again, which would hide a write to them.
        """
        self._checks_next_step = True

    def copy_after_step(self, *, source: int, any_changes_to_tell: bool) -> None:
        """Gives all ranks the state of the rank `source`. If it raises PeerLost, `Buffers.restore` undoes it."""
        buffers = self._buffers
        if self._checks_next_step:
            self._checks_next_step = False
            self._checksums_before_update = buffers.trained_checksums()
        if self._group.world_size == 1 and not any_changes_to_tell:
            return
        slots = [tracked.slot for tracked in buffers.guarded if self._is_untrained(tracked.slot)]
        if not any_changes_to_tell:
            self._group.broadcast(_tensors_in(slots), source)
            return

        all_changes = self._group.all_gather_object(self._describe_changes())
        for changes in all_changes:
            if changes.failure is not None:
                raise changes.failure.to_exception()
        new_names = {name for changes in all_changes for name in changes.new_names}
        self._copy([*slots, *(buffers.slots[name] for name in sorted(new_names))], source)
        if self._group.world_size > 1:
            # The source sets its own state too, because a getter may round what it returns.
            changed_names = {name for changes in all_changes for name in changes.changed_extra_state}
            states = all_changes[source].extra_state
            buffers.extra_state.write({name: data for name, data in states.items() if name in changed_names})
            # Each rank renormalises only the embeddings that it has looked up, so the edits of all ranks count.
            for changes in reversed(all_changes):
                self._apply_edits(changes.edits)
        if new_names:
            buffers.set_changing(buffers.changing_names | new_names)

    def agree(self) -> None:
        """Makes a new group guard the same tensors. Only some ranks may have finished the probe or `find_missed`."""
        buffers = self._buffers
        names_by_rank = self._group.all_gather_object(buffers.changing_names)
        all_names = set().union(*names_by_rank)
        for name in sorted(all_names - set.intersection(*names_by_rank)):
            source = [name in names for names in names_by_rank].index(True)
            self._copy([buffers.slots[name]], source)
        buffers.set_changing(all_names)

    def find_missed(self) -> str | None:
        """Looks for parameters that changed while no step watched them. Guards those, and returns a warning.

        It reads all weights once, so it is for when they are about to be saved.
        """
        buffers = self._buffers
        own = _Evidence(buffers.unwatched_changed_names(), self._trained_norms(), self._checksums_before_update)
        self._checksums_before_update = {}
        first, *others = self._group.all_gather_object(own)
        names = first.changed_names.union(*(other.changed_names for other in others))
        for other in others:
            norms = list(other.norms.values())
            is_same = np.isclose(norms, list(first.norms.values()), _NORM_TOLERANCE, equal_nan=True)
            names.update(name for name, flag in zip(other.norms, is_same, strict=True) if not flag)
            names.update(name for name, checksum in other.checksums.items() if checksum != first.checksums[name])
        if not names:
            return None
        self._copy([buffers.slots[name] for name in sorted(names)], source=0)
        buffers.set_changing(buffers.changing_names | names)
        return (
            f"The forward pass has begun to change {format_list(sorted(names), _MAX_LISTED_NAMES)} in task.model. "
            "Since the last checkpoint or validation, those changes were neither undone after a fault nor copied "
            "between workers. From here on they are, starting from rank 0's values. To cover them from the start, "
            f"keep that state in a buffer. Only the smallest {MAX_WATCHED_PARAMETER_BYTES // 2**20} MiB of frozen "
            "parameters are watched at every step."
        )

    def _is_untrained(self, slot: Slot) -> bool:
        return slot.name not in self._buffers.trained_names

    def _describe_changes(self) -> _Changes:
        buffers = self._buffers
        extra_state = {}
        failure = None
        try:
            extra_state = buffers.extra_state.read()
        except Exception as error:
            failure = RankError.from_exception(error)
        edits = {}
        for tracked in buffers.guarded:
            tensor = tracked.slot.get()
            if self._is_untrained(tracked.slot) or tensor is None or tracked.values is None:
                continue
            indices = (as_words(tensor) != as_words(tracked.values)).nonzero().flatten()
            edits[tracked.slot.name] = _Edit(indices.cpu().numpy(), tensor.detach().take(indices).cpu().numpy())
        return _Changes(
            new_names=buffers.newly_changed_names(),
            changed_extra_state=buffers.extra_state.changed_names(),
            edits=edits,
            extra_state=extra_state,
            failure=failure,
        )

    def _apply_edits(self, edits: Mapping[str, _Edit]) -> None:
        for name, edit in edits.items():
            (parameter,) = _tensors_in([self._buffers.slots[name]])
            indices = torch.tensor(edit.indices, device=parameter.device)
            parameter.put_(indices, torch.tensor(edit.values, device=parameter.device))

    def _copy(self, slots: Collection[Slot], source: int) -> None:
        """Copies tensors whose layouts may differ between the ranks."""
        if self._group.world_size == 1 or not slots:
            return
        layouts: list[Layout | None] = self._group.all_gather_object([layout_of(slot.get()) for slot in slots])[source]
        resized: dict[str, Tensor | None] = {}
        messages = []
        for slot, layout in zip(slots, layouts, strict=True):
            tensor = slot.get()
            if layout != layout_of(tensor):
                tensor = None if layout is None else layout.empty(self._buffers.device)
                resized[slot.name] = tensor
            if tensor is not None:
                messages += parts_of(tensor)
        self._group.broadcast(messages, source)
        for name, tensor in resized.items():
            self._buffers.slots[name].replace(tensor)

    def _trained_norms(self) -> dict[str, float]:
        """Every update changes a trained parameter, so only a difference between the ranks shows another change."""
        buffers = self._buffers
        names = sorted(buffers.trained_names - buffers.changing_names - buffers.sharded_names)
        if self._group.world_size == 1 or not names:
            return {}
        norms = torch._foreach_norm(_tensors_in(buffers.slots[name] for name in names))
        return dict(zip(names, torch.stack(norms).tolist(), strict=True))


def _tensors_in(slots: Iterable[Slot]) -> list[Tensor]:
    """Returns dense tensors that share the slots' memory."""
    tensors = [slot.get() for slot in slots]
    parts = [part for tensor in tensors if tensor is not None for part in parts_of(tensor)]
    return [part.detach() if part.requires_grad else part for part in parts]


def _differing_keys(states: list[dict[str, bytes]]) -> list[str]:
    return [name for name, data in states[0].items() if any(other[name] != data for other in states)]
