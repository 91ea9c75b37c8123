"""Checks the `optim` section before any worker starts."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrain_app.config.optim import Optim, ParameterGroup
from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.config.schema import replace_keys
from raytrain_app.core.notes import Note
from raytrain_app.core.preview import preserved_generators
from raytrain_app.engine.optim.arguments import keyword_defaults, require_known
from raytrain_app.engine.optim.built_in import BuiltInOptimizer, arguments_for
from raytrain_app.engine.optim.factory import call_factory, factory_arguments, find_factory, require_usable
from raytrain_app.engine.optim.groups import Group, group_parameters
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.job.finetune_checks import adapted_preview
from raytrain_app.job.idle_settings.model_args import discarded_arguments
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.utils.user_code import summarise_traceback

# A job's default rate may depend on its data, which has not been read when the arguments are checked.
_TRIAL_LR = 1e-3
# This leaves room for arguments such as the rank of a projection.
_STAND_IN_SHAPE = (256, 256)


def check_optimizer(job: ResolvedJob) -> list[Note]:
    """Raises JobError for a fault that shows only once the rate and the model's factory are known."""
    config = job.config
    settings = config.optim
    if settings.min_lr > settings.lr:
        raise JobError(f"optim.min_lr is {settings.min_lr:g}, which is above optim.lr, {settings.lr:g}. Lower it.")
    model = adapted_preview(job.build_task(), config) if settings.groups else None
    if model is not None:
        # The workers do this again with the real model, and give the notes.
        group_parameters(model, settings)
    return []


def check_optimizer_arguments(optim: Optim) -> list[Note]:
    """Builds the optimiser for stand-in parameters, and raises JobError if the job's arguments do not fit it."""
    if optim.is_built_in and not optim.args and not optim.groups:
        return []
    settings = ResolvedOptim.model_validate(optim.model_dump() | {"lr": optim.lr or _TRIAL_LR, "warmup_steps": 0})
    for position, entry in enumerate(settings.groups):
        if entry.optimizer and settings.name != "muon":
            raise JobError(f"optim.groups.{position}.optimizer goes with `optim.name: muon`. Remove it.")
    with preserved_generators():
        if settings.is_built_in:
            _check_built_in(settings)
            return []
        return list(_check_factory(settings))


def _check_built_in(settings: ResolvedOptim) -> None:
    names = ("muon", "adamw") if settings.name == "muon" else (settings.name,)
    for key, own_arguments, trial in _trials(settings):
        arguments_for(names[0], own_arguments, settings, key=key)
        groups = [_stand_in(None, name) for name in names]
        try:
            BuiltInOptimizer(groups, trial).step(update=0)
        except Exception as error:
            raise _refusal(key, settings, error) from None


def _check_factory(settings: ResolvedOptim) -> Iterator[Note]:
    factory = find_factory(settings)
    factory_arguments(factory, settings)
    for name in discarded_arguments(factory, settings.args):
        suggestion = suggest_nearest(name, keyword_defaults(factory))
        raise JobError(f"optim.args.{name}: {settings.name} never reads such an argument. {suggestion}")
    if _is_torchs(factory):
        _check_torch_class(factory, settings)
        return

    # A user's optimiser is built but not stepped, since its step may need the real model or a GPU.
    positions = [*range(len(settings.groups)), None]
    try:
        optimizer = call_factory([_stand_in(position, settings.name) for position in positions], settings)
    except JobError:
        raise
    except Exception as error:
        is_about_values = isinstance(error, TypeError | ValueError | AttributeError)
        if not is_about_values or _build_or_none(replace_keys(settings, {"args": {}, "groups": []})) is None:
            # The arguments are not to blame. If the factory fails with the real parameters too, the workers say so.
            return
        raise _refusal("optim", settings, error) from None
    require_usable(optimizer, settings.name)
    for position, entry in enumerate(settings.groups):
        yield from _check_group_options(entry, optimizer, f"optim.groups.{position}", settings.name)

    rates = [_rates(_build_or_none(replace_keys(settings, {"lr": lr, "groups": []}))) for lr in (0.5, 0.25)]
    if rates[0] and rates[0] == rates[1]:
        yield Note(
            f"optim.lr has no effect, because {settings.name} sets a rate of its own, {max(rates[0]):g}. "
            "The schedule scales that rate. Have the factory take `lr` and pass it on."
        )


def _check_torch_class(cls: Any, settings: ResolvedOptim) -> None:
    for key, own_arguments, trial in _trials(settings):
        require_known(own_arguments, keyword_defaults(cls), key=key, optimizer=settings.name)
        try:
            call_factory([_stand_in(None, settings.name)], trial).step()
        except Exception as error:
            raise _refusal(key, settings, error) from None


def _trials(settings: ResolvedOptim) -> Iterator[tuple[str, dict[str, Any], ResolvedOptim]]:
    """Yields the job key of each set of arguments, those arguments, and settings without groups that apply them.

    torch checks its constructor's arguments, but neither the names nor the values of a group's options.
    """
    own_arguments = {"optim.args": settings.args}
    for position, entry in enumerate(settings.groups):
        own_arguments[f"optim.groups.{position}"] = _options_of(entry)
    for key, arguments in own_arguments.items():
        # `capturable` needs a GPU, which only the workers may have.
        merged = {name: value for name, value in (settings.args | arguments).items() if name != "capturable"}
        weight_decay = merged.pop("weight_decay", settings.weight_decay)
        yield key, arguments, replace_keys(settings, {"args": merged, "weight_decay": weight_decay, "groups": []})


def _check_group_options(entry: ParameterGroup, optimizer: Optimizer, key: str, name: str) -> Iterator[Note]:
    """Some optimisers read options of a group for which they have no default, so only a likely slip is refused."""
    known = getattr(optimizer, "defaults", {})
    for option in _options_of(entry):
        if option in known:
            continue
        if _is_torchs(type(optimizer)) or suggest_nearest(option, known).startswith("Did you mean"):
            require_known({option: None}, known, key=key, optimizer=name)
        yield Note(f"{key}.{option} is not among the defaults of {name}, so it may have no effect. Check its name.")


def _options_of(entry: ParameterGroup) -> dict[str, Any]:
    return entry.options | entry.model_dump(include={"weight_decay"}, exclude_none=True)


def _stand_in(position: int | None, optimizer: str) -> Group:
    parameter = nn.Parameter(torch.ones(_STAND_IN_SHAPE))
    parameter.grad = torch.ones(_STAND_IN_SHAPE)
    return Group(position, optimizer, {f"{optimizer}.{position}": parameter})


def _build_or_none(settings: ResolvedOptim) -> Any:
    try:
        return call_factory([_stand_in(None, settings.name)], settings)
    except Exception:
        return None


def _rates(optimizer: Any) -> list[float]:
    return [float(group["lr"]) for group in getattr(optimizer, "param_groups", ())]


def _is_torchs(factory: Any) -> bool:
    return isinstance(factory, type) and factory.__module__.startswith("torch.optim.")


def _refusal(key: str, settings: Optim, error: Exception) -> JobError:
    if isinstance(error, JobError):
        return JobError(str(error).replace("optim.args", key, 1))
    summary, _, _ = summarise_traceback("".join(traceback.format_exception(error))).rpartition("\n")
    return JobError(f"{key}: {settings.name} refuses these arguments: {summary.rstrip('.')}. Correct them.")
