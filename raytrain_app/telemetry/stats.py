"""Reduces all ranks' metrics of one step to one row of metrics.jsonl. docs/metrics.md lists the keys.

The losses arrive as sums and counts over all ranks, and are divided only here, so each value is exact.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain_app.core.metrics import LossSums, RankMetrics, Term

Row = dict[str, float]
# Every row has these counts, even while they are zero.
_GUARD_TOTALS = ("guard/samples_dropped", "guard/samples_skipped", "guard/steps_skipped")


@dataclass(frozen=True)
class MetricSchema:
    """The names and sizes that turn a run's sums into named metrics."""

    embodiments: Sequence[str]
    terms: Sequence[Term]
    batch_size: int
    training_rows: int
    validation_rows: int
    # The number of training rows in each source.
    source_rows: Mapping[str, int] = field(default_factory=dict)
    # The percentage of samples that the weights ask for, by tag ("source", "embodiment" or "mode") and then by name.
    requested: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # The names of each embodiment's sources.
    sources: Mapping[str, list[str]] = field(default_factory=dict)
    modes: Sequence[str] = ()


def reduce_metrics(rank_metrics: Sequence[RankMetrics], schema: MetricSchema) -> Row:
    """Returns one step's row, without the values that are not finite. `rank_metrics` must be in order of rank.

    If a rank's metrics are missing, the row lacks only the figures of performance.
    """
    totals = rank_metrics[0]
    row: Row = {
        "global_step": totals.step,
        "epoch": totals.step * schema.batch_size / max(1, schema.training_rows),
        **totals.gauges,
    }
    counts = totals.counts
    row |= dict.fromkeys(_GUARD_TOTALS, 0)
    row |= {key: count for key, count in counts.items() if key.startswith("guard")}
    row |= {f"train_tokens/{kind}": count for kind, count in with_prefix("tokens/", counts).items()}
    row |= _mixture_metrics(counts, schema)

    if totals.train:
        row |= _loss_metrics("train", totals.train, schema)
    if totals.train and len(rank_metrics) == totals.world_size:
        row |= _performance_metrics(rank_metrics)

    if totals.validation:
        row |= _loss_metrics("val", totals.validation, schema)
        samples_scored = int(totals.validation.samples.sum())
        row["val/samples"] = samples_scored
        row["val/samples_dropped"] = schema.validation_rows - samples_scored
    return {key: value for key, value in row.items() if math.isfinite(value)}


def comparable_keys(schema: MetricSchema) -> list[str]:
    """Returns the keys that a run's last row will have, by which a sweep can compare its trials.

    It finds them by reducing placeholder metrics, in which every sum and count is 1.
    """
    sums = _placeholder_sums(rows=len(schema.embodiments), terms=len(schema.terms))
    sums.modes = _placeholder_sums(rows=len(schema.modes), terms=len(schema.terms))
    token_counts = {f"tokens/{term.kind}": 1.0 for term in schema.terms if not term.is_metric}
    metrics = RankMetrics(
        step=1,
        rank=0,
        world_size=1,
        train=sums,
        counts=token_counts,
        gauges={"train/grad_norm": 1},
        work_done={"steps": 1, "samples": 1, **token_counts},
        seconds={"compute": 1},
        memory={"host": 1},
    )
    if schema.validation_rows:
        metrics.validation = sums
        metrics.gauges["best/val_loss"] = 1
    return [*reduce_metrics([metrics], schema), "goodput"]


def with_prefix(prefix: str, values: Mapping[str, float]) -> Row:
    """Returns the entries whose keys start with `prefix`, with the prefix removed from the keys."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _placeholder_sums(rows: int, terms: int) -> LossSums:
    return LossSums(samples=np.ones(rows), losses=np.ones((rows, terms)), tokens=np.ones((rows, terms)))


def _sum_by_key(counts_by_rank: Iterable[Mapping[str, float]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for counts in counts_by_rank:
        totals.update(counts)
    return totals


def _mixture_metrics(counts: Mapping[str, float], schema: MetricSchema) -> Row:
    """Returns how the data trained on so far divides among embodiments, modes and sources, and how it was meant to."""
    row: Row = {}
    for tag in ("embodiment", "mode", "source"):
        row |= _percentages(f"train_stats_{tag}/", with_prefix(f"{tag}_samples/", counts))
        row |= _percentages(f"train_stats_{tag}_tokens/", with_prefix(f"{tag}_tokens/", counts))
        for name, percentage in schema.requested.get(tag, {}).items():
            row[f"train_stats_{tag}_requested/{name}"] = percentage
    for source, training_rows in schema.source_rows.items():
        row[f"train_stats_source_repeats/{source}"] = counts.get(f"source_samples/{source}", 0) / training_rows
    return row


def _percentages(prefix: str, counts: Mapping[str, float]) -> Row:
    total = sum(counts.values())
    return {prefix + name: 100 * count / total for name, count in counts.items()}


def _performance_metrics(rank_metrics: Sequence[RankMetrics]) -> Row:
    """Returns throughput, peak memory and MFU."""
    # The ranks synchronise at every step, so rank 0's time is the run's.
    rank_zero = rank_metrics[0]
    seconds = sum(rank_zero.seconds.values())
    if not seconds or not rank_zero.work_done.get("steps"):
        return {}
    work = _sum_by_key(metrics.work_done for metrics in rank_metrics)
    row = {
        "train/steps_per_sec": rank_zero.work_done["steps"] / seconds,
        "train/samples_per_sec": work["samples"] / seconds,
    }
    for kind, tokens in with_prefix("tokens/", work).items():
        row[f"train_tokens_per_sec/{kind}"] = tokens / seconds
    for kind in rank_zero.memory:
        row[f"memory/{kind}_peak_gib"] = max(metrics.memory.get(kind, 0) for metrics in rank_metrics)

    peak_flops = [metrics.peak_flops for metrics in rank_metrics if metrics.peak_flops]
    if work["flops"] and len(peak_flops) == len(rank_metrics):
        row["train/mfu"] = 100 * work["flops"] / seconds / sum(peak_flops)
    return row


def _loss_metrics(phase: str, sums: LossSums, schema: MetricSchema) -> Row:
    """Returns the losses of `phase`, which is "train" or "val". For validation it also returns the task's metrics."""
    is_validation = phase == "val"
    # A value is None where there were no tokens to average over.
    values = {f"{phase}/loss": sums.loss(schema.terms, validation=is_validation)}
    means = sums.term_means(schema.terms)
    loss_terms = [term for term in schema.terms if not term.is_metric]
    if len(loss_terms) > 1:
        values |= {f"{phase}/{term.name}_loss": mean for term, mean in means.items() if not term.is_metric}
    if is_validation:
        values |= {term.name: mean for term, mean in means.items() if term.is_metric}

    for index, embodiment in enumerate(schema.embodiments):
        values[f"{phase}_stats_loss/{embodiment}"] = sums.loss(schema.terms, index, is_validation)
        for term, mean in sums.term_means(schema.terms, index).items():
            if not term.is_metric:
                values[f"{phase}_stats_loss_detail/{embodiment}_{term.name}_loss"] = mean
            elif is_validation:
                values[f"val_stats_metric/{embodiment}_{term.name.removeprefix('val/')}"] = mean

    if sums.modes:
        for index, mode in enumerate(schema.modes):
            values[f"{phase}_stats_mode_loss/{mode}"] = sums.modes.loss(schema.terms, index, is_validation)

    for term in schema.terms:
        if is_validation and term.baselines:
            values[f"{term.name}_ratio"] = _ratio_to_baseline(sums, term, schema)
    return {key: value for key, value in values.items() if value is not None}


def _ratio_to_baseline(sums: LossSums, metric: Term, schema: MetricSchema) -> float | None:
    """Divides a metric by its lowest baseline for each embodiment, and returns the mean of those ratios.

    Each embodiment thus counts equally, whatever its units and however many samples it has.
    """
    ratios = []
    for index in range(len(schema.embodiments)):
        means = {term.name: mean for term, mean in sums.term_means(schema.terms, index).items()}
        baselines = [means.get(f"val/{name}") for name in metric.baselines]
        usable_baselines = [baseline for baseline in baselines if baseline is not None]
        # A baseline without any error cannot be a divisor, and the other one would flatter the metric.
        if usable_baselines and all(usable_baselines):
            ratios.append(means.get(metric.name, math.inf) / min(usable_baselines))
    if not ratios:
        return None
    return sum(ratios) / len(ratios)
