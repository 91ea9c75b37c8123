"""All ranks' reports of one step, as one row of metrics. docs/metrics.md lists the keys."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from raytrain_app.reports import Report, Sums, Term

Row = dict[str, float]
_ALWAYS = ("guard/samples_dropped", "guard/samples_skipped", "guard/steps_skipped")


@dataclass(frozen=True)
class Scheme:
    """What is needed to name and scale a run's sums."""

    embodiments: Sequence[str]
    terms: Sequence[Term]
    batch_size: int
    training_rows: int
    validation_rows: int


def combine(reports: Sequence[Report], scheme: Scheme) -> Row:
    """`reports` are in order of rank. A figure without a finite value is left out."""
    step = reports[0].step
    row: Row = {"global_step": step, "epoch": step * scheme.batch_size / scheme.training_rows, **reports[0].gauges}
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update(report.counts)
    row |= dict.fromkeys(_ALWAYS, 0) | {key: value for key, value in counts.items() if key.startswith("guard")}
    row |= {f"train_tokens/{kind}": count for kind, count in under("tokens/", counts).items()}
    for prefix, heading in (("samples/", "train_stats_embodiment"), ("modes/", "train_stats_mode")):
        samples = under(prefix, counts)
        row |= {f"{heading}/{name}": 100 * count / sum(samples.values()) for name, count in samples.items()}
    if train := [report.train for report in reports if report.train]:
        sums = reduce(add, train)
        row |= _losses("train", sums, scheme)
        row["train/samples_per_sec"] = row["train/steps_per_sec"] * scheme.batch_size
        windows = row["train/steps_per_sec"] / row.pop("train/window_steps")
        row |= {f"train_tokens_per_sec/{kind}": n * windows for kind, n in under("window_tokens/", counts).items()}
    if validation := [report.validation for report in reports if report.validation]:
        sums = reduce(add, validation)
        row |= _losses("val", sums, scheme)
        scored = int(sums.samples.sum())
        row |= {"val/samples": scored, "val/samples_dropped": scheme.validation_rows - scored}
    return {key: value for key, value in row.items() if math.isfinite(value)}


def _losses(phase: str, sums: Sums, scheme: Scheme) -> Row:
    validation = phase == "val"
    losses = {f"{phase}/loss": sums.loss(scheme.terms, None, validation)}
    means = sums.means(scheme.terms)
    if sum(not term.is_metric for term in scheme.terms) > 1:
        losses |= {f"{phase}/{term.name}_loss": mean for term, mean in means.items() if not term.is_metric}
    losses |= {term.name: mean for term, mean in means.items() if term.is_metric and validation}
    for position, name in enumerate(scheme.embodiments):
        losses[f"{phase}_stats_loss/{name}"] = sums.loss(scheme.terms, position, validation)
        for term, mean in sums.means(scheme.terms, position).items():
            if not term.is_metric:
                losses[f"{phase}_stats_loss_detail/{name}_{term.name}_loss"] = mean
            elif validation:
                losses[f"val_stats_metric/{name}_{term.name.removeprefix('val/')}"] = mean
    return {key: value for key, value in losses.items() if value is not None}


def under(prefix: str, values: Mapping[str, float]) -> Row:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
