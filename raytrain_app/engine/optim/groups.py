"""Divides a model's trained parameters among the entries of `optim.groups`."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from raytrain_app.config.optim import Optim, ParameterGroup
from raytrain_app.core.notes import Note
from raytrain_app.engine.optim.arguments import MUON_ARGUMENTS
from raytrain_app.engine.optim.muon import hidden_matrices
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.patterns import matching_names

_MAX_LISTED_NAMES = 3


@dataclass
class Group:
    """Parameters that one optimiser updates with the same settings."""

    # This is the position in `optim.groups`. It is None for the parameters that no pattern matches.
    position: int | None
    # This is `optim.name`, except that a Muon job has `adamw` groups too.
    optimizer: str
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)

    def entry(self, settings: Optim) -> ParameterGroup:
        """Returns the group's own settings."""
        return ParameterGroup(match="*") if self.position is None else settings.groups[self.position]


class Grouping(NamedTuple):
    # No group is empty. They are in the job's order, and those of the unmatched parameters come last.
    groups: list[Group]
    notes: list[Note]


def group_parameters(model: nn.Module, settings: Optim) -> Grouping:
    """Gives each trained parameter to the first entry that matches any of its names. A tied one has several."""
    positions, notes = _match_patterns(model, settings)
    hidden = hidden_matrices(model) if settings.name == "muon" else set()
    by_position: dict[int | None, dict[str, Group]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        position = positions.get(parameter)
        optimizer = settings.name
        if settings.name == "muon":
            choice = None if position is None else settings.groups[position].optimizer
            uses_muon = parameter in hidden if choice is None else choice == "muon" and parameter.ndim == 2
            optimizer = "muon" if uses_muon else "adamw"
        group = by_position[position].setdefault(optimizer, Group(position, optimizer))
        group.parameters[name] = parameter

    groups = [group for position in (*range(len(settings.groups)), None) for group in by_position[position].values()]
    if groups and all(group.entry(settings).lr == 0 for group in groups):
        raise JobError("optim.groups gives every trained parameter `lr: 0`, so nothing would be learnt. Raise one.")
    if settings.name == "muon":
        notes += _muon_notes(groups, settings)
    return Grouping(groups, notes)


def _match_patterns(model: nn.Module, settings: Optim) -> tuple[dict[nn.Parameter, int], list[Note]]:
    """Returns the position of each matched parameter's entry, and a note on each pattern that has no effect."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    positions: dict[nn.Parameter, int] = {}
    notes = []
    for position, entry in enumerate(settings.groups):
        key = f"optim.groups.{position}.match"
        for pattern in entry.patterns:
            names = matching_names(pattern, parameters, key=key)
            trained = [parameters[name] for name in names if parameters[name].requires_grad]
            winners = {positions.setdefault(parameter, position) for parameter in trained}
            start = f"{key}: {pattern!r} has no effect, because"
            examples = format_list(names, _MAX_LISTED_NAMES)
            if not trained:
                notes.append(Note(f"{start} it matches only frozen parameters: {examples}."))
            elif position not in winners:
                earlier_keys = format_list(f"optim.groups.{winner}" for winner in sorted(winners))
                text = (
                    f"{start} all that it matches ({examples}) is already in {earlier_keys}, under the same name or "
                    "as a tied weight. The first match wins, so put the narrower pattern first."
                )
                notes.append(Note(text))
    return positions, notes


def _muon_notes(groups: list[Group], settings: Optim) -> list[Note]:
    notes = []
    if not any(group.optimizer == "muon" for group in groups):
        text = (
            "optim.name is muon, but no trained parameter is a hidden matrix, so AdamW updates them all. "
            "Give Muon some in optim.groups, with `optimizer: muon`."
        )
        notes.append(Note(text))
    for position, entry in enumerate(settings.groups):
        used = {group.optimizer for group in groups if group.position == position}
        wanted = {name: "muon" if name in MUON_ARGUMENTS else "adamw" for name in entry.options}
        if entry.optimizer:
            wanted["optimizer"] = entry.optimizer
        for name, optimizer in wanted.items():
            if used and optimizer not in used:
                reason = "Muon takes only matrices" if name == "optimizer" else f"it is an option of {optimizer}"
                text = f"{reason}, and the group has no parameter that {optimizer} updates"
                notes.append(Note(f"optim.groups.{position}.{name} has no effect, because {text}."))
    return notes
