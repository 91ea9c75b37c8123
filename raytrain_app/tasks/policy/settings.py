"""The keys of a job's `task` section for the `policy` task."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from raytrain_app.config.schema import Count, Natural, NonNegative, TaskSettings
from raytrain_app.core.spec import MODES
from raytrain_app.errors import suggest_nearest


class PolicySettings(TaskSettings):
    """The keys of the `policy` task. docs/policies.md explains each."""

    horizon: Annotated[int, Field(ge=1, le=4096)] = 16
    objective: Literal["flow", "ddpm", "regression"] = "flow"
    modes: dict[str, NonNegative] = Field(default={"policy": 1.0})
    history: Annotated[int, Field(ge=0, le=256)] = 0
    image_history: Annotated[int, Field(ge=0, le=32)] = 0
    image_size: Annotated[int, Field(ge=16, le=1024)] = 96
    normalisation: Literal["mean_std", "min_max", "quantile"] = "mean_std"
    token: Literal["value", "step"] = "value"
    context_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    # A new run gets other defaults for the next three, and perhaps for `history`. See `job.policy_defaults`.
    time_power: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    loss_weighting: Literal["uniform", "uncertainty"] = "uniform"
    sampling_steps: Annotated[Count, Field(le=1000)] = 4
    temperature: NonNegative = 0.5
    scored_rows: Natural | None = 4096

    @property
    def has_default_network(self) -> bool:
        """Returns whether `model_args` are those of `PolicyNetwork`."""
        return not self.model or self.model.endswith("policy:PolicyNetwork")

    @property
    def weighs_by_uncertainty(self) -> bool:
        """Returns whether the loss asks the network how large it expects its errors to be."""
        return self.loss_weighting == "uncertainty" and self.has_default_network and self.objective != "regression"

    @field_validator("modes")
    @classmethod
    def _validate_modes(cls, modes: dict[str, float]) -> dict[str, float]:
        """Returns the modes that have a positive weight, in the order of `MODES`."""
        for name in modes:
            if name not in MODES:
                message = f"there is no mode {name}. {suggest_nearest(name, MODES)}"
                # The code that shows a validation error adds its own full stop.
                raise ValueError(message.rstrip("."))
        if not any(modes.values()):
            raise ValueError("give at least one mode a positive weight")
        return {name: modes[name] for name in MODES if modes.get(name)}
