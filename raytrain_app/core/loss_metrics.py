"""Turns sums of losses into named metrics. The engine chooses `best/` by the very values that metrics.jsonl gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain_app.core.metrics import LossSums, Term


@dataclass(frozen=True)
class LossNames:
    """The names of the rows and the columns of `LossSums`."""

    terms: Sequence[Term]
    embodiments: Sequence[str]
    modes: Sequence[str]
    sources: Sequence[str]


def loss_metrics(phase: str, sums: LossSums, names: LossNames) -> dict[str, float]:
    """Returns the finite losses of `phase`, which is "train" or "val". Validation has the task's metrics too."""
    terms = names.terms
    is_validation = phase == "val"
    # A value is None where there were no tokens to average over.
    values = {f"{phase}/loss": sums.loss(terms, validation=is_validation)}
    means = sums.term_means(terms)
    loss_terms = [term for term in terms if not term.is_metric]
    if len(loss_terms) > 1:
        values |= {f"{phase}/{term.name}_loss": mean for term, mean in means.items() if not term.is_metric}
    if is_validation:
        values |= {term.name: mean for term, mean in means.items() if term.is_metric}

    for index, embodiment in enumerate(names.embodiments):
        values[f"{phase}_stats_loss/{embodiment}"] = sums.loss(terms, index, is_validation)
        for term, mean in sums.term_means(terms, index).items():
            if not term.is_metric:
                values[f"{phase}_stats_loss_detail/{embodiment}_{term.name}_loss"] = mean
            elif is_validation:
                values[f"val_stats_metric/{embodiment}_{term.name.removeprefix('val/')}"] = mean

    if sums.modes:
        for index, mode in enumerate(names.modes):
            values[f"{phase}_stats_mode_loss/{mode}"] = sums.modes.loss(terms, index, is_validation)
    if sums.sources:
        for index, source in enumerate(names.sources):
            values[f"{phase}_stats_source_loss/{source}"] = sums.sources.loss(terms, index, is_validation)

    for term in terms:
        if is_validation and term.baselines:
            values[f"{term.name}_ratio"] = _ratio_to_baseline(sums, term, names)
    return {key: value for key, value in values.items() if value is not None and math.isfinite(value)}


def placeholder_sums(names: LossNames) -> LossSums:
    """Returns sums that are all 1, so that `loss_metrics` gives every key that these names can have."""

    def ones(rows: int) -> LossSums:
        shape = (rows, len(names.terms))
        return LossSums(samples=np.ones(rows), losses=np.ones(shape), tokens=np.ones(shape))

    sums = ones(len(names.embodiments))
    sums.modes = ones(len(names.modes))
    sums.sources = ones(len(names.sources))
    return sums


def _ratio_to_baseline(sums: LossSums, metric: Term, names: LossNames) -> float | None:
    """Divides a metric by its lowest baseline for each embodiment, and returns the mean of those ratios.

    Each embodiment thus counts equally, whatever its units and however many samples it has.
    """
    ratios = []
    for index in range(len(names.embodiments)):
        means = {term.name: mean for term, mean in sums.term_means(names.terms, index).items()}
        baselines = [means.get(f"val/{name}") for name in metric.baselines]
        usable_baselines = [baseline for baseline in baselines if baseline is not None]
        # A baseline without any error cannot be a divisor, and the other one would flatter the metric.
        if usable_baselines and all(usable_baselines):
            ratios.append(means.get(metric.name, math.inf) / min(usable_baselines))
    if not ratios:
        return None
    return sum(ratios) / len(ratios)
