"""The sweep file. docs/sweeps.md describes every key."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raytrain_app.config.jobfile import apply_overrides, read_job, read_yaml, validate
from raytrain_app.config.schema import Count, Natural, Positive, Run, Section, Text, replace_keys
from raytrain_app.errors import JobError

MAX_TRIALS = 100_000
_Values = Annotated[list[Any], Field(min_length=1, max_length=1000)]
_Pair = Field(min_length=2, max_length=2)


class Dimension(Section):
    choice: _Values | None = None
    grid: _Values | None = None
    uniform: Annotated[list[float], _Pair] | None = None
    loguniform: Annotated[list[Positive], _Pair] | None = None
    randint: Annotated[list[Annotated[int, Field(gt=-(2**62), lt=2**62)]], _Pair] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(values is not None for _, values in self) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        if not self.listed and self.values[0] >= self.values[1]:
            raise ValueError("write [low, high], with low below high")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind, values in self if values is not None)

    @property
    def values(self) -> list[Any]:
        return getattr(self, self.kind)

    @property
    def listed(self) -> bool:
        return self.kind in ("choice", "grid")

    def examples(self) -> list[Any]:
        """If a key accepts these, it accepts every draw."""
        if self.listed:
            return list(self.values)
        low, high = self.values
        nudge = (high - low) * 1e-6  # a draw is never an end, and is no whole number
        return [low, high - 1] if self.randint else [low + nudge, high - nudge]


class Sweep(Section):
    job: Text
    name: Text | None = None
    metric: Text = "val/loss"
    mode: Literal["min", "max"] = "min"
    samples: Count | None = None
    max_concurrent: Count = 1
    search: Literal["random", "optuna"] = "random"
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    scheduler: Literal["asha", "none"] = "asha"
    grace: Annotated[float, Field(gt=0, lt=1)] = 0.2
    reduction_factor: Annotated[float, Field(ge=1.5)] = 3.0
    space: Annotated[dict[str, Dimension], Field(min_length=1, max_length=100)]

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str | None) -> str | None:
        return Run.one_folder(name)

    @field_validator("scheduler", mode="before")
    @classmethod
    def _switched_off(cls, value: Any) -> Any:
        return "none" if value in ("no", "off", False, None) else value

    @property
    def grid_size(self) -> int:
        return math.prod(len(each.grid) for each in self.space.values() if each.grid)

    @property
    def trials(self) -> int:
        """As in Ray Tune, the whole grid is run `samples` times."""
        return self.grid_size * (self.samples or (1 if all(each.grid for each in self.space.values()) else 8))


def read_sweep(path: str, overrides: Mapping[str, Any]) -> tuple[Sweep, dict[str, Any]]:
    """The sweep, and its job as written, with the overrides."""
    raw = read_yaml(path, "sweep")
    if not isinstance(raw, dict) or "task" in raw:
        raise JobError(f"{path} is not a sweep. It needs `job`, the path of a job file, and `space`.")
    sweep = validate(Sweep, raw)
    beside = os.path.join(os.path.dirname(path), sweep.job)
    job = apply_overrides(beside if not os.path.exists(sweep.job) and os.path.exists(beside) else sweep.job, overrides)
    named = read_job(job).run.name
    sweep = replace_keys(sweep, {"name": (named if "run.name" in overrides else sweep.name) or named})
    for key in sweep.space:
        if "." not in key or key in ("run.name", "run.storage", "data.cache", "wandb.group"):
            raise JobError(f"space: {key} cannot be swept. Name a dotted job key, such as optim.lr.")
        if key in overrides:
            raise JobError(f"{key} is both overridden and swept. Drop the override, or take it out of `space`.")
    if sweep.trials > MAX_TRIALS:
        raise JobError(f"The sweep has {sweep.trials:,} trials, over {MAX_TRIALS:,}. Shrink its grid or `samples`.")
    return sweep, job
