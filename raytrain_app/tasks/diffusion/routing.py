"""Chooses the argument through which a diffusers model gets the condition `x`, or says why the two do not fit."""

from enum import Enum

from raytrain_app.core.spec import Column
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations.diffusers_inputs import DenoiserInputs
from raytrain_app.tasks.diffusion.settings import DiffusionSettings


class Route(Enum):
    """How the condition reaches the model."""

    # The first is for any model whose `forward` is not diffusers' own.
    CONDITIONED = "conditioned"
    LABELS = "class_labels"
    STATES = "encoder_hidden_states"
    CHANNELS = "channels"
    NONE = "none"


def choose_route(inputs: DenoiserInputs, target: Column, x: Column | None) -> Route:
    name = inputs.class_name
    check_available(inputs)
    if inputs.reads_labels and inputs.reads_states:
        raise JobError(
            f"task.model: this {name} needs both class_labels and encoder_hidden_states, and the data has at most one "
            "condition. Build it with one of them, or call it from a module of your own."
        )
    route = Route.NONE if x is None else Route.CHANNELS
    if inputs.reads_labels or inputs.reads_states:
        route = Route.LABELS if inputs.reads_labels else Route.STATES
        if x is None:
            raise JobError(f"task.model: this {name} needs {route.value}. Put them in a column x of the data.")

    channels = target.shape[0]
    if x is not None and route is Route.LABELS:
        _check_labels(inputs, x)
    elif x is not None and route is Route.STATES:
        _check_states(inputs, x)
    elif x is not None:
        _check_concatenation(inputs, target, x)
        channels += x.shape[0]
    if inputs.in_channels not in (None, channels):
        given = "target and x together have" if route is Route.CHANNELS else "target has"
        raise JobError(
            f"task.model: this {name} has in_channels {inputs.in_channels}, and {given} {channels}. "
            "Set task.model_args.in_channels to that, or change the data."
        )
    return route


def check_available(inputs: DenoiserInputs) -> None:
    if inputs.unavailable:
        raise JobError(
            f"task.model: this {inputs.class_name} needs {format_list(inputs.unavailable)}. The diffusion task gives "
            "only a noised sample, a timestep and one condition. Call the model from a module of your own."
        )


def check_timesteps(inputs: DenoiserInputs, settings: DiffusionSettings) -> None:
    rows = inputs.timestep_rows
    if rows is not None and (settings.objective == "flow" or rows < settings.num_train_timesteps):
        raise JobError(
            f"task.model: this {inputs.class_name} has learnt embeddings for {rows} whole timesteps. "
            f"Use task.objective: ddpm with task.num_train_timesteps: {rows}, or another time_embedding_type."
        )


def _check_labels(inputs: DenoiserInputs, x: Column) -> None:
    if inputs.label_rows and (x.shape not in ((), (1,)) or x.dtype == "float32"):
        raise JobError(
            f"task.model: this {inputs.class_name} takes a class, and x is {x.dtype} of shape {list(x.shape)}. "
            "Give each row one integer."
        )


def _check_states(inputs: DenoiserInputs, x: Column) -> None:
    if len(x.shape) not in (1, 2) or x.dtype != "float32" or inputs.state_width not in (None, x.shape[-1]):
        width = inputs.state_width or "width"
        raise JobError(
            f"task.model: this {inputs.class_name} takes encoder_hidden_states, and x is {x.dtype} of shape "
            f"{list(x.shape)}. Give each row floats of shape [tokens, {width}] or [{width}]."
        )


def _check_concatenation(inputs: DenoiserInputs, target: Column, x: Column) -> None:
    if not x.shape or x.shape[1:] != target.shape[1:]:
        raise JobError(
            f"task.model: this {inputs.class_name} can take x only as further channels, but x has shape "
            f"{list(x.shape)} and target has {list(target.shape)}. For classes, use a model with num_class_embeds. "
            "For vectors, use one with cross-attention."
        )
