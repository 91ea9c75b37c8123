"""All ranks' reports of one step, as one row of metrics. docs/metrics.md lists the keys."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

from raytrain_app.core.metrics import LossSums, RankMetrics, Term

Row = dict[str, float]
_ALWAYS = ("guard/samples_dropped", "guard/samples_skipped", "guard/steps_skipped")


@dataclass(frozen=True)
class MetricSchema:
    """What is needed to name and scale a run's sums."""

    embodiments: Sequence[str]
    terms: Sequence[Term]
    batch_size: int
    training_rows: int
    validation_rows: int
    source_rows: Mapping[str, int] = field(default_factory=dict)  # to train on
    requested: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # percent, by tag and name
    sources: Mapping[str, list[str]] = field(default_factory=dict)  # of each embodiment
    modes: Sequence[str] = ()


def reduce_metrics(reports: Sequence[RankMetrics], schema: MetricSchema) -> Row:
    """`reports` are in order of rank. A figure without a finite value is left out."""
    step = reports[0].step
    row: Row = {
        "global_step": step,
        "epoch": step * schema.batch_size / max(1, schema.training_rows),
        **reports[0].gauges,
    }
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update(report.counts)
    row |= dict.fromkeys(_ALWAYS, 0) | {key: value for key, value in counts.items() if key.startswith("guard")}
    row |= {f"train_tokens/{kind}": count for kind, count in with_prefix("tokens/", counts).items()}
    row |= _mix(counts, schema)
    if train := [report.train for report in reports if report.train]:
        row |= _losses("train", reduce(add, train), schema) | _rates(reports)
    if validation := [report.validation for report in reports if report.validation]:
        sums = reduce(add, validation)
        row |= _losses("val", sums, schema)
        scored = int(sums.samples.sum())
        row |= {"val/samples": scored, "val/samples_dropped": schema.validation_rows - scored}
    return {key: value for key, value in row.items() if math.isfinite(value)}


def comparable_keys(schema: MetricSchema) -> list[str]:
    """The figures that a run's last row will have, found by combining a report in which everything happened once."""
    shape = (len(schema.embodiments), len(schema.terms))
    sums = LossSums(np.ones(shape[0]), np.ones(shape), np.ones(shape))
    ones = np.ones((len(schema.modes), shape[1]))
    sums.modes = LossSums(ones[:, 0], ones, ones)
    kinds = {f"tokens/{term.kind}": 1.0 for term in schema.terms if not term.is_metric}
    report = RankMetrics(1, 0, 1, sums, sums if schema.validation_rows else None, kinds, seconds={"compute": 1})
    report.done, report.memory = {"steps": 1, "samples": 1, **kinds}, {"host": 1}
    report.gauges = {"train/grad_norm": 1} | ({"best/val_loss": 1} if schema.validation_rows else {})
    return [*reduce_metrics([report], schema), "goodput"]


def _mix(counts: Mapping[str, float], schema: MetricSchema) -> Row:
    row: Row = {}
    for tag in ("embodiment", "mode", "source"):
        for unit, heading in (("samples", f"train_stats_{tag}"), ("tokens", f"train_stats_{tag}_tokens")):
            own = with_prefix(f"{tag}_{unit}/", counts)
            total = sum(own.values())
            row |= {f"{heading}/{name}": 100 * count / total for name, count in own.items()}
        row |= {f"train_stats_{tag}_requested/{name}": share for name, share in schema.requested.get(tag, {}).items()}
    for name, rows in schema.source_rows.items():
        row[f"train_stats_source_repeats/{name}"] = counts.get(f"source_samples/{name}", 0) / rows
    return row


def _rates(reports: Sequence[RankMetrics]) -> Row:
    """Ranks keep in step, so rank 0's time is the run's."""
    if not (seconds := sum(reports[0].seconds.values())):
        return {}
    done: Counter[str] = Counter()
    for report in reports:
        done.update(report.done)
    row = {
        "train/steps_per_sec": reports[0].done["steps"] / seconds,
        "train/samples_per_sec": done["samples"] / seconds,
    }
    row |= {f"train_tokens_per_sec/{kind}": count / seconds for kind, count in with_prefix("tokens/", done).items()}
    row |= {f"memory/{kind}_peak_gib": max(each.memory.get(kind, 0) for each in reports) for kind in reports[0].memory}
    if done["flops"] and all(report.peak_flops for report in reports):
        row["train/mfu"] = 100 * done["flops"] / seconds / sum(report.peak_flops or 0 for report in reports)
    return row


def _losses(phase: str, sums: LossSums, schema: MetricSchema) -> Row:
    validation = phase == "val"
    losses = {f"{phase}/loss": sums.loss(schema.terms, None, validation)}
    means = sums.means(schema.terms)
    if sum(not term.is_metric for term in schema.terms) > 1:
        losses |= {f"{phase}/{term.name}_loss": mean for term, mean in means.items() if not term.is_metric}
    losses |= {term.name: mean for term, mean in means.items() if term.is_metric and validation}
    for position, name in enumerate(schema.embodiments):
        losses[f"{phase}_stats_loss/{name}"] = sums.loss(schema.terms, position, validation)
        for term, mean in sums.means(schema.terms, position).items():
            if not term.is_metric:
                losses[f"{phase}_stats_loss_detail/{name}_{term.name}_loss"] = mean
            elif validation:
                losses[f"val_stats_metric/{name}_{term.name.removeprefix('val/')}"] = mean
    for position, name in enumerate(schema.modes):
        if sums.modes:
            losses[f"{phase}_stats_mode_loss/{name}"] = sums.modes.loss(schema.terms, position, validation)
    for term in (term for term in schema.terms if term.baselines and validation):
        losses[f"{term.name}_ratio"] = _ratio(sums, term, schema)
    return {key: value for key, value in losses.items() if value is not None}


def _ratio(sums: LossSums, term: Term, schema: MetricSchema) -> float | None:
    """The mean over embodiments of a metric as a share of its lowest baseline, so neither units nor sizes count."""
    ratios = []
    for position in range(len(schema.embodiments)):
        means = {each.name: mean for each, mean in sums.means(schema.terms, position).items()}
        if baselines := [mean for name in term.baselines if (mean := means.get(f"val/{name}"))]:
            ratios.append(means.get(term.name, math.inf) / min(baselines))
    return sum(ratios) / len(ratios) if ratios else None


def with_prefix(prefix: str, values: Mapping[str, float]) -> Row:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
