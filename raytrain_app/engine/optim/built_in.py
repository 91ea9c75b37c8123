"""AdamW, SGD and Muon. All of their state is tensors that belong to a parameter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.engine.optim.arguments import MUON_ARGUMENTS, convert_arguments, keyword_defaults, require_known
from raytrain_app.engine.optim.groups import Group
from raytrain_app.model_state.shards import RowShard
from raytrain_app.model_state.stored import load_into

CLASSES: dict[str, Any] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "muon": torch.optim.Muon}


class BuiltInOptimizer:
    """Runs one of torch's optimisers, or Muon and AdamW side by side.

    `entry` takes a parameter's name and one of its moments, and returns what stands for that moment in a state dict.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        settings: ResolvedOptim,
        entry: Callable[[str, Tensor], Tensor | RowShard] = lambda _, tensor: tensor,
    ) -> None:
        self._entry = entry
        self._groups = groups
        self._by_name: dict[str, Optimizer] = {}
        for name in dict.fromkeys(group.optimizer for group in groups):
            self._by_name[name] = _build(name, [group for group in groups if group.optimizer == name], settings)
        self.optimizers = list(self._by_name.values())
        self._param_groups = [(group, group["lr"]) for each in self.optimizers for group in each.param_groups]

    def scheduled_groups(self) -> list[tuple[dict[str, Any], float]]:
        """Returns torch's parameter groups, each with its learning rate at the peak of the schedule."""
        return self._param_groups

    def step(self, update: int) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def state_tensors(self) -> list[Tensor]:
        """Step counts are left out, because they cannot overflow and may be on another device."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        return [tensor for state in states for key, tensor in state.items() if key != "step"]

    def state_dict(self) -> dict[str, Any]:
        """Returns the live tensors, as `optimizer/KEY/NAME`."""
        return {
            f"optimizer/{key}/{name}": tensor if key == "step" else self._entry(name, tensor)
            for group in self._groups
            for name, parameter in group.parameters.items()
            for key, tensor in self._by_name[group.optimizer].state.get(parameter, {}).items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # After a rollback, a parameter may have moments that it did not have yet in the stored state.
        for optimizer in self.optimizers:
            optimizer.state.clear()
        groups_by_name = {name: group for group in self._groups for name in group.parameters}
        for stored_name, stored in state_dict.items():
            if not stored_name.startswith("optimizer/"):
                continue
            _, key, name = stored_name.split("/", maxsplit=2)
            if name not in groups_by_name:  # The model's code has frozen this parameter since.
                continue
            parameter = groups_by_name[name].parameters[name]
            optimizer = self._by_name[groups_by_name[name].optimizer]
            # A fused optimiser needs its state on the parameter's device, and its moments in the same layout.
            if key != "step":
                tensor = torch.empty_like(parameter)
            elif optimizer.defaults["fused"] or optimizer.defaults["capturable"]:
                tensor = parameter.new_zeros(())
            else:
                tensor = torch.zeros(())
            load_into(tensor if key == "step" else self._entry(name, tensor), stored)
            optimizer.state[parameter][key] = tensor


def arguments_for(name: str, values: Mapping[str, Any], settings: ResolvedOptim, *, key: str) -> dict[str, Any]:
    """Checks the arguments at the job key `key`, and returns those that go to the optimiser `name`."""
    if settings.name != "muon":
        defaults = keyword_defaults(CLASSES[name])
    else:
        muon_defaults = keyword_defaults(torch.optim.Muon)
        defaults = keyword_defaults(torch.optim.AdamW) | {each: muon_defaults[each] for each in MUON_ARGUMENTS}
    require_known(values, defaults, key=key, optimizer=settings.name)
    arguments = convert_arguments(values, defaults, key=key)
    if settings.name != "muon":
        return arguments
    return {each: value for each, value in arguments.items() if (each in MUON_ARGUMENTS) == (name == "muon")}


def _build(name: str, groups: Sequence[Group], settings: ResolvedOptim) -> Optimizer:
    param_groups = []
    for group in groups:
        entry = group.entry(settings)
        options = arguments_for(name, entry.options, settings, key=f"optim.groups.{group.position}")
        options |= entry.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        param_groups.append({"params": list(group.parameters.values()), **options})

    arguments = arguments_for(name, settings.args, settings, key="optim.args")
    if name == "muon":
        # This gives Muon's updates the size of AdamW's, so that one learning rate and weight decay suit both.
        arguments.setdefault("adjust_lr_fn", "match_rms_adamw")
    # Fused SGD fails if only some parameters have a momentum buffer, as when a step has not used all of them.
    elif not settings.turns_on("momentum") and not settings.turns_on("foreach"):
        arguments.setdefault("fused", True)
    return CLASSES[name](param_groups, lr=settings.lr, weight_decay=settings.weight_decay, **arguments)
