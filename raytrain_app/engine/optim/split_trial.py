"""Finds out by trial whether a user's optimiser takes the same steps when its parameters are split between ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.core.preview import preserved_generators
from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.optim.custom import CustomOptimizer
from raytrain_app.engine.optim.groups import Group
from raytrain_app.engine.optim.local_weights import parameter_like
from raytrain_app.engine.optim.split import SplitOptimizer, refusal
from raytrain_app.errors import JobError
from raytrain_app.model_state.shards import RowShard

# Some optimisers change their rule after a few steps, as RAdam and Lookahead do.
_SPLIT_STEPS = 12
_STEPS_AFTER_RESUME = 3
# This leaves room for arguments such as the rank of a projection.
_MAX_SIDE = 256
# Kernels that work on several tensors at once may round differently for other sets of tensors.
_TOLERANCE = 1e-4


def require_splittable(groups: Sequence[Group], shapes: Mapping[str, torch.Size], settings: ResolvedOptim) -> None:
    """Steps small stand-ins with one optimiser and with two. Raises JobError unless both reach the same weights."""
    device = next(iter(groups[0].parameters.values())).device
    with preserved_generators(device):
        whole = _stand_ins(groups, shapes)
        split = _stand_ins(groups, shapes)
        try:
            _take_steps([CustomOptimizer(whole, settings, seed=0)], whole, range(_SPLIT_STEPS + _STEPS_AFTER_RESUME))
        except Exception as error:
            if is_oom(error):
                raise
            raise refusal(settings, "it failed in a trial on small stand-in parameters", error) from None
        try:
            _train_split(split, settings)
        except JobError:
            raise
        except Exception as error:
            if is_oom(error):
                raise
            raise refusal(settings, "it failed when it had only some of the parameters", error) from None

    first_weights = _parameters_of(_stand_ins(groups, shapes))
    split_weights = _parameters_of(split)
    for name, expected in _parameters_of(whole).items():
        difference = (split_weights[name] - expected).norm()
        if difference > _TOLERANCE * (expected - first_weights[name]).norm():
            raise refusal(settings, "its update of one parameter depends on the others, or on random draws")


def _train_split(groups: list[Group], settings: ResolvedOptim) -> None:
    """Steps two halves, and then one optimiser that has resumed from their state."""
    shapes = {name: parameter.shape for name, parameter in _parameters_of(groups).items()}
    names = list(shapes)
    halves = [SplitOptimizer(groups, settings, seed=0, shapes=shapes, owned=names[half::2]) for half in (0, 1)]
    _take_steps(halves, groups, range(_SPLIT_STEPS))
    descriptions = [half.describe_part() for half in halves]
    state_dict: dict[str, Any] = {}
    for half in halves:
        half.take_descriptions(descriptions)
        for key, value in half.state_dict().items():
            if not isinstance(value, RowShard):
                state_dict[key] = value
            elif value.local.shape == value.shape:
                state_dict[key] = value.local
    resumed = CustomOptimizer(groups, settings, seed=0)
    resumed.load_state_dict(state_dict)
    _take_steps([resumed], groups, range(_SPLIT_STEPS, _SPLIT_STEPS + _STEPS_AFTER_RESUME))


def _take_steps(optimizers: Sequence[CustomOptimizer], groups: list[Group], updates: range) -> None:
    for update in updates:
        generator = torch.Generator().manual_seed(update + 1)
        for position, parameter in enumerate(_parameters_of(groups).values()):
            # The gradients differ in size, so that a statistic of some of them is not that of all.
            parameter.grad = _draw(parameter.shape, generator, like=parameter) * (1 + position)
        for optimizer in optimizers:
            optimizer.step(update)


def _stand_ins(groups: Sequence[Group], shapes: Mapping[str, torch.Size]) -> list[Group]:
    """Returns groups with two small parameters for each number of dimensions that the real group has."""
    generator = torch.Generator().manual_seed(0)
    stand_ins = []
    for group in groups:
        stand_in = Group(group.position, group.optimizer)
        seen_dimensions = set()
        for name, parameter in group.parameters.items():
            shape = [min(side, _MAX_SIDE) for side in shapes.get(name, parameter.shape)]
            if len(shape) in seen_dimensions:
                continue
            seen_dimensions.add(len(shape))
            for copy_name in (name, f"{name} (again)"):
                stand_in.parameters[copy_name] = parameter_like(parameter, _draw(shape, generator, like=parameter))
        stand_ins.append(stand_in)
    return stand_ins


def _draw(shape: Sequence[int], generator: torch.Generator, *, like: Tensor) -> Tensor:
    return (0.1 * torch.randn(tuple(shape), generator=generator)).to(like.device, like.dtype)


def _parameters_of(groups: Sequence[Group]) -> dict[str, nn.Parameter]:
    return {name: parameter for group in groups for name, parameter in group.parameters.items()}
