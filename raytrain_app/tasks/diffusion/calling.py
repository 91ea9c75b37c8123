"""Calls a model with the condition `x`: a diffusers model by its own arguments, and any other with `conditioned`."""

from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.core.spec import DataSpec
from raytrain_app.integrations.diffusers_inputs import denoiser_inputs, stock_model
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.tasks.checks import optional_kwarg, shaped_like
from raytrain_app.tasks.diffusion.process import Denoise, ModelOutput
from raytrain_app.tasks.diffusion.routing import Route, check_timesteps, choose_route
from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.gaussian import unsqueeze_like


class Caller:
    """Knows how one model takes its condition. The constructor raises JobError if the model does not fit the data."""

    def __init__(self, model: nn.Module, settings: DiffusionSettings, data: DataSpec) -> None:
        self.model = model
        self.settings = settings
        self.column = data.columns.get("x")
        library_model = stock_model(model)
        self.inputs = None if library_model is None else denoiser_inputs(library_model)
        self.route = Route.CONDITIONED
        if self.inputs is not None:
            self.route = choose_route(self.inputs, target=data.columns["target"], x=self.column)
            check_timesteps(self.inputs, settings)
        # This is the size of the diffusers model's table of classes, if it has one.
        self.label_rows = None if self.inputs is None else self.inputs.label_rows
        # The default model is told which conditions were dropped, so for it no value of x is special.
        self.is_told_of_drops = isinstance(model, Denoiser) and model.null is not None

    @property
    def null(self) -> float:
        """The value that fills a dropped condition."""
        if self.settings.null_condition is not None:
            return self.settings.null_condition
        if self.label_rows:
            return self.label_rows - 1
        return 0.0 if self.column is None or self.column.dtype == "float32" else -1

    def prepare(self, x: Tensor | None) -> Tensor | None:
        """Returns the condition in the type and the shape in which the model is given it."""
        if x is None:
            return None
        if self.route is Route.CONDITIONED:
            # A flag has no third value that could stand for a dropped one.
            is_flag_with_null = x.dtype == torch.bool and self.settings.condition_dropout
            return x.float() if x.dtype == torch.uint8 or is_flag_with_null else x
        if self.label_rows:
            return x.reshape(len(x)).long()
        if self.route is Route.STATES and x.ndim == 2:
            return x[:, None]
        return x.float()

    def bind(self, x: Tensor | None, is_dropped: Tensor | None = None) -> Denoise:
        """Returns the model as a function of x_t and t. The samples that `is_dropped` flags get the null condition."""
        condition = self.prepare(x)
        if condition is not None and is_dropped is not None:
            condition = condition.masked_fill(unsqueeze_like(is_dropped, condition), self.null)
        return lambda x_t, t: self.call(x_t, t, condition, is_dropped)

    def call(self, x_t: Tensor, t: Tensor, condition: Tensor | None, is_dropped: Tensor | None = None) -> ModelOutput:
        """Calls the model with a result of `prepare`."""
        if self.inputs is None:
            arguments = optional_kwarg(self.model, "conditioned", condition)
            if self.is_told_of_drops:
                arguments["is_dropped"] = is_dropped
            return split_output(self.model(x_t, t, **arguments), x_t, self.settings)

        sample = x_t
        arguments = {Route.STATES.value: None} if self.inputs.takes_states else {}
        if condition is not None and self.route is Route.CHANNELS:
            sample = torch.cat([x_t, condition], dim=1)
        elif condition is not None:
            arguments[self.route.value] = condition
        return split_output(self.model(sample, timestep=t, **arguments), x_t, self.settings)


def split_output(output: Any, x_t: Tensor, settings: DiffusionSettings) -> ModelOutput:
    """Checks the shape of a model's output, which is a tensor or an object that has one in `sample`."""
    if not isinstance(output, Tensor):
        output = getattr(output, "sample", output)
    learned_variance = None
    shape_with_variance = (len(x_t), 2 * x_t.shape[1], *x_t.shape[2:])
    if settings.objective == "ddpm" and isinstance(output, Tensor) and output.shape == shape_with_variance:
        output, learned_variance = output.float().chunk(2, dim=1)
    return ModelOutput(shaped_like(output, x_t, "the target"), learned_variance)
