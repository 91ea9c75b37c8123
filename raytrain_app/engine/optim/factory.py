"""Calls the factory that `optim.name` names, and refuses an optimiser that the guarded step cannot serve."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raytrain_app.config.references import import_object
from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.engine.optim.arguments import convert_arguments, keyword_defaults, require_known
from raytrain_app.engine.optim.groups import Group
from raytrain_app.errors import JobError, format_list

_MAX_LISTED_NAMES = 5


def find_factory(settings: ResolvedOptim) -> Callable[..., Any]:
    factory = import_object(settings.name, "optim.name")
    if not callable(factory) or not inspect.signature(factory).parameters:
        raise JobError(
            f"optim.name: {settings.name} cannot be called with the model's parameters. "
            "Name an optimiser's class, or a function of (params, lr) that returns an optimiser."
        )
    if inspect.isclass(factory):
        _require_supported(factory, settings.name)
    return factory


def factory_arguments(factory: Callable[..., Any], settings: ResolvedOptim) -> dict[str, Any]:
    """Returns the keyword arguments for the factory, or raises JobError if the job's do not fit it."""
    signature = inspect.signature(factory)
    defaults = keyword_defaults(factory)
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if not takes_any_keyword:
        require_known(settings.args, defaults, key="optim.args", optimizer=settings.name)
    for name in ("lr", "weight_decay"):
        if isinstance(factory, partial) and name in factory.keywords:
            raise JobError(f"optim.name has {name} bound to it, which optim.{name} would replace. Set it there.")

    arguments = convert_arguments(settings.args, defaults, key="optim.args")
    if "lr" in defaults or takes_any_keyword:
        arguments["lr"] = settings.lr
    if "weight_decay" in defaults or (takes_any_keyword and settings.weight_decay):
        arguments["weight_decay"] = settings.weight_decay
    elif settings.weight_decay:
        raise JobError(f"optim.weight_decay: {settings.name} takes no weight_decay. Remove the key.")
    try:
        signature.bind([], **arguments)
    except TypeError as error:
        raise JobError(f"optim.args does not fit {settings.name}: {error}. Add or correct it there.") from None
    return arguments


def call_factory(groups: Sequence[Group], settings: ResolvedOptim) -> Any:
    """Passes a list of parameters, or torch's parameter groups if the job has `optim.groups`."""
    factory = find_factory(settings)
    params: list[Any] = []
    for group in groups:
        if not settings.groups:
            params.extend(group.parameters.values())
            continue
        entry = group.entry(settings)
        options = convert_arguments(entry.options, keyword_defaults(factory), key=f"optim.groups.{group.position}")
        options |= entry.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        params.append({"params": list(group.parameters.values()), **options})
    return factory(params, **factory_arguments(factory, settings))


def require_usable(optimizer: Any, name: str) -> None:
    """Raises JobError unless the factory's result can be stepped and scheduled. `name` is `optim.name`."""
    if not isinstance(optimizer, Optimizer):
        raise JobError(f"optim.name: {name} returned {type(optimizer).__name__}. It must return a torch Optimizer.")
    _require_supported(type(optimizer), name)
    if not all(isinstance(group.get("lr"), Real | Tensor) for group in optimizer.param_groups):
        raise JobError(f"optim.name: {name} has a parameter group without a number as its lr, which the schedule sets.")


def require_all_parameters(optimizer: Optimizer, groups: Sequence[Group], name: str) -> None:
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    missing = [each for group in groups for each, parameter in group.parameters.items() if parameter not in held]
    if missing:
        raise JobError(
            f"optim.name: {name} leaves out parameters that are trained: {format_list(missing, _MAX_LISTED_NAMES)}. "
            "Pass them all on, or freeze those with finetune.freeze."
        )


def _require_supported(cls: Any, name: str) -> None:
    if not issubclass(cls, Optimizer):
        return
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        reason = "needs a closure to compute the loss again, and a step computes its gradient only once"
    elif issubclass(cls, torch.optim.SparseAdam):
        reason = "needs sparse gradients, and the workers exchange dense ones"
    elif callable(getattr(cls, "train", None)) and callable(getattr(cls, "eval", None)):
        reason = (
            "changes the weights in train() and eval(), as schedule-free optimisers do. Those are never called, so "
            "the wrong weights would be validated and exported"
        )
    else:
        return
    raise JobError(f"optim.name: {name} {reason}. Choose another optimiser.")
