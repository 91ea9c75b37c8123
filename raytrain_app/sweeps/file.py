"""The schema of a sweep file, and its reader. docs/sweeps.md describes every key."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from raytrain_app.config.jobfile import apply_overrides, read_job, read_yaml, validate
from raytrain_app.config.schema import (
    OFF_VALUES,
    Count,
    Natural,
    Positive,
    Section,
    Text,
    check_folder_name,
    replace_keys,
)
from raytrain_app.errors import JobError

MAX_TRIALS = 100_000
_DEFAULT_SAMPLES = 8
# The sweep itself sets these keys for each trial.
_RESERVED_KEYS = ("run.name", "run.storage", "data.cache", "wandb.group")
# A continuous range is probed this fraction of its width inside each end.
_PROBE_MARGIN = 1e-6

_ListedValues = Annotated[list[Any], Field(min_length=1, max_length=1000)]
# The limits keep the width of a range within NumPy's int64.
_IntegerBound = Annotated[int, Field(gt=-(2**62), lt=2**62)]
_TWO_ITEMS = Field(min_length=2, max_length=2)


class Dimension(Section):
    """The values that one job key may take. Exactly one of the fields is set."""

    choice: _ListedValues | None = None
    grid: _ListedValues | None = None
    uniform: Annotated[list[float], _TWO_ITEMS] | None = None
    loguniform: Annotated[list[Positive], _TWO_ITEMS] | None = None
    randint: Annotated[list[_IntegerBound], _TWO_ITEMS] | None = None

    @model_validator(mode="after")
    def _check_kind_and_range(self) -> Self:
        if len(self._kinds_set()) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        if not self.is_listed:
            low, high = self.values
            if low >= high:
                raise ValueError("write [low, high], with low below high")
        return self

    def _kinds_set(self) -> list[str]:
        return [kind for kind in type(self).model_fields if getattr(self, kind) is not None]

    @property
    def kind(self) -> str:
        """The name of the field that is set."""
        (kind,) = self._kinds_set()
        return kind

    @property
    def values(self) -> list[Any]:
        """The listed values, or the two ends of the range."""
        return getattr(self, self.kind)

    @property
    def is_listed(self) -> bool:
        """Whether the values are listed one by one, and not given as a range."""
        return self.kind in ("choice", "grid")

    def probe_values(self) -> list[Any]:
        """Returns the values for the preflight to try. A job key that accepts all of them accepts every draw."""
        if self.is_listed:
            return list(self.values)
        low, high = self.values
        if self.randint:
            return [low, high - 1]
        # A real draw is neither an end of the range nor a whole number. Probing just inside the ends lets a positive
        # key accept [0, 1], and makes an integer key refuse [8, 16].
        margin = (high - low) * _PROBE_MARGIN
        return [low + margin, high - margin]


class Sweep(Section):
    """A whole sweep file. `space` maps dotted job keys to the values that they may take."""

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
    def _check_name(cls, name: str | None) -> str | None:
        return check_folder_name(name)

    @field_validator("scheduler", mode="before")
    @classmethod
    def _off_means_none(cls, value: Any) -> Any:
        return "none" if value is None or value in OFF_VALUES else value

    @property
    def grid_size(self) -> int:
        """The number of points in the grid. It is 1 if no key has a grid."""
        return math.prod(len(dimension.grid) for dimension in self.space.values() if dimension.grid)

    @property
    def num_trials(self) -> int:
        """The number of trials. As in Ray Tune, the whole grid is run `samples` times."""
        if self.samples is not None:
            return self.grid_size * self.samples
        is_pure_grid = all(dimension.grid for dimension in self.space.values())
        if is_pure_grid:
            return self.grid_size
        return self.grid_size * _DEFAULT_SAMPLES


class SweepAndJob(NamedTuple):
    sweep: Sweep
    # This is the job as it was written, with the overrides. Each trial adds its own values before validating it.
    job: dict[str, Any]


def read_sweep(path: str, overrides: Mapping[str, Any]) -> SweepAndJob:
    """Reads a sweep file and the job file that it names. The overrides apply to the job."""
    raw = read_yaml(path, kind="sweep")
    if not isinstance(raw, dict) or "task" in raw:
        raise JobError(f"{path} is not a sweep. It needs `job`, the path of a job file, and `space`.")
    sweep = validate(Sweep, raw)
    job = apply_overrides(_find_job_file(sweep.job, sweep_path=path), overrides)

    # An override of `run.name` comes first, then the sweep's own name, and then the name in the job file.
    job_name = read_job(job).run.name
    if "run.name" in overrides or sweep.name is None:
        sweep = replace_keys(sweep, {"name": job_name})
    _check_space(sweep, overrides)
    return SweepAndJob(sweep, job)


def _find_job_file(job_path: str, sweep_path: str) -> str:
    """Looks in the current folder first, and then beside the sweep file."""
    path_beside_sweep = os.path.join(os.path.dirname(sweep_path), job_path)
    if not os.path.exists(job_path) and os.path.exists(path_beside_sweep):
        return path_beside_sweep
    return job_path


def _check_space(sweep: Sweep, overrides: Mapping[str, Any]) -> None:
    for key in sweep.space:
        if "." not in key or key in _RESERVED_KEYS:
            raise JobError(f"space: {key} cannot be swept. Name a dotted job key, such as optim.lr.")
        if key in overrides:
            raise JobError(f"{key} is both overridden and swept. Drop the override, or take it out of `space`.")
    if sweep.num_trials > MAX_TRIALS:
        raise JobError(f"The sweep has {sweep.num_trials:,} trials, over {MAX_TRIALS:,}. Shrink its grid or `samples`.")
