"""Reduces all ranks' metrics of one step to one row of metrics.jsonl. docs/metrics.md lists the keys.

The losses arrive as sums and counts over all ranks, and are divided only here, so each value is exact.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from raytrain_app.core.loss_metrics import LossNames, loss_metrics, placeholder_sums
from raytrain_app.core.metrics import BATCHES_FROM_RAY_DATA, BATCHES_LOADED, RankMetrics, Term
from raytrain_app.core.selection import DEFAULT_MONITOR, LOWEST_LOSS_KEY, best_key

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
    # The number of validation rows in each source. It has all sources, in the job's order.
    source_validation_rows: Mapping[str, int] = field(default_factory=dict)
    monitor: str = DEFAULT_MONITOR

    @property
    def loss_names(self) -> LossNames:
        return LossNames(self.terms, self.embodiments, modes=self.modes, sources=list(self.source_validation_rows))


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
        row |= loss_metrics("train", totals.train, schema.loss_names)
    if totals.train and len(rank_metrics) == totals.world_size:
        row |= _performance_metrics(rank_metrics)

    if totals.validation:
        row |= loss_metrics("val", totals.validation, schema.loss_names)
        samples_scored = int(totals.validation.samples.sum())
        row["val/samples"] = samples_scored
        row["val/samples_dropped"] = schema.validation_rows - samples_scored
    row |= totals.logged
    return {key: value for key, value in row.items() if math.isfinite(value)}


def comparable_keys(schema: MetricSchema) -> list[str]:
    """Returns the keys that a run's last row will have, by which a sweep can compare its trials.

    It finds them by reducing placeholder metrics, in which every sum and count is 1.
    """
    sums = replace(placeholder_sums(schema.loss_names), sources=None)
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
    keys = [*reduce_metrics([metrics], schema), "goodput"]
    if schema.validation_rows:
        keys += [*validation_keys(schema), "val/samples", "val/samples_dropped"]
        keys += dict.fromkeys([LOWEST_LOSS_KEY, best_key(schema.monitor)])
    return keys


def validation_keys(schema: MetricSchema) -> list[str]:
    """Returns the keys of the losses and the task's metrics that a validation gives, if anything is held out."""
    if not schema.validation_rows:
        return []
    sources = [source for source, rows in schema.source_validation_rows.items() if rows]
    embodiments = [name for name, its_sources in schema.sources.items() if set(its_sources).intersection(sources)]
    names = replace(schema.loss_names, embodiments=embodiments, sources=sources)
    return list(loss_metrics("val", placeholder_sums(names), names))


def with_prefix(prefix: str, values: Mapping[str, float]) -> Row:
    """Returns the entries whose keys start with `prefix`, with the prefix removed from the keys."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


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
    if work.get(BATCHES_LOADED):
        row["data/ray_data_percent"] = 100 * work[BATCHES_FROM_RAY_DATA] / work[BATCHES_LOADED]
    for kind, tokens in with_prefix("tokens/", work).items():
        row[f"train_tokens_per_sec/{kind}"] = tokens / seconds
    for kind in rank_zero.memory:
        row[f"memory/{kind}_peak_gib"] = max(metrics.memory.get(kind, 0) for metrics in rank_metrics)

    peak_flops = [metrics.peak_flops for metrics in rank_metrics if metrics.peak_flops]
    if work["flops"] and len(peak_flops) == len(rank_metrics):
        row["train/mfu"] = 100 * work["flops"] / seconds / sum(peak_flops)
    return row
