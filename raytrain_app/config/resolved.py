"""The job schema after `job.resolver` has filled in every default that depends on the task or the data.

A key that still allows None gives it a meaning of its own, such as no clipping or all episodes. Keys that depend on the
hardware are not resolved here, because only the cluster or the worker can settle them.
"""

from raytrain_app.config.data import Data, Source
from raytrain_app.config.schema import (
    Count,
    Job,
    Natural,
    NonNegative,
    Optim,
    Positive,
    Run,
    Text,
    Train,
)


class ResolvedRun(Run):
    name: Text


class ResolvedSource(Source):
    name: Text
    embodiment: Text
    weight: NonNegative


class ResolvedData(Data):
    cache: Text
    sources: list[ResolvedSource]  # type: ignore[assignment]


class ResolvedTrain(Train):
    steps: Count
    epochs: None = None
    validate_every: Count


class ResolvedOptim(Optim):
    lr: Positive
    warmup_steps: Natural


class ResolvedConfig(Job):
    run: ResolvedRun
    data: ResolvedData
    train: ResolvedTrain
    optim: ResolvedOptim
