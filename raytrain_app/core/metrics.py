"""The terms of a loss, and the metrics that the workers send to the monitor.

Workers send only sums and counts, and those are over all ranks. The monitor divides them, so every mean is exact.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.selection import Best, EarlyStop
from raytrain_app.core.spec import DataSpec

# The console's line about an incident names this many samples, and counts the rest.
_MAX_NAMED_SAMPLES = 2
# Whoever supplies the trainer's batches adds these two counts to `RankMetrics.work_done`.
BATCHES_LOADED = "batches"
BATCHES_FROM_RAY_DATA = "batches_from_ray_data"


@dataclass(frozen=True)
class Term:
    """One part of the training loss.

    Its value is `weight` times the masked sum of its losses, divided by the global count of tokens of its `kind`.
    """

    name: str
    kind: str
    weight: float = 1.0
    # A term that is not scored is trained on, but is left out of `val/loss`.
    scored: bool = True
    # The task may leave an optional term out of the losses that it returns.
    optional: bool = False
    # A metric may name other metrics here. Its ratio to the lowest of them is then logged as well.
    baselines: tuple[str, ...] = ()

    @property
    def is_metric(self) -> bool:
        """Returns whether this is a metric. The engine treats one as a term of weight 0 that only validation has."""
        return self.name.startswith("val/")


@dataclass
class LossSums:
    """Running totals, from which mean losses are computed.

    `samples` is `[embodiments]`. `losses` and `tokens` are `[embodiments, terms]`.
    """

    samples: np.ndarray
    losses: np.ndarray
    tokens: np.ndarray
    # These are the same totals with a row for each mode. Their last row is for the samples that have no mode.
    modes: "LossSums | None" = None
    # These have a row for each source. Only validation keeps them.
    sources: "LossSums | None" = None

    @classmethod
    def zeros(cls, embodiments: int, terms: int, modes: int = 0, sources: int = 0) -> "LossSums":
        """Returns empty totals for these numbers of embodiments, terms, modes and sources."""
        return cls(
            samples=np.zeros(embodiments),
            losses=np.zeros((embodiments, terms)),
            tokens=np.zeros((embodiments, terms)),
            modes=cls.zeros(modes + 1, terms) if modes else None,
            sources=cls.zeros(sources, terms) if sources else None,
        )

    def add(
        self,
        embodiment: np.ndarray,
        losses: np.ndarray,
        tokens: np.ndarray,
        mode: np.ndarray | None = None,
        source: np.ndarray | None = None,
    ) -> None:
        """Adds samples in place. `losses` and `tokens` are `[B, terms]`, and the others are `[B]` indices."""
        np.add.at(self.samples, embodiment, 1.0)
        np.add.at(self.losses, embodiment, losses.astype(np.float64))
        np.add.at(self.tokens, embodiment, tokens.astype(np.float64))
        if self.modes is not None and mode is not None:
            self.modes.add(mode, losses, tokens)
        if self.sources is not None and source is not None:
            self.sources.add(source, losses, tokens)

    def __add__(self, other: "LossSums") -> "LossSums":
        return LossSums(
            samples=self.samples + other.samples,
            losses=self.losses + other.losses,
            tokens=self.tokens + other.tokens,
            modes=self.modes + other.modes if self.modes and other.modes else None,
            sources=self.sources + other.sources if self.sources and other.sources else None,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "samples": self.samples.tolist(),
            "losses": self.losses.tolist(),
            "tokens": self.tokens.tolist(),
            "modes": None if self.modes is None else self.modes.to_json(),
            "sources": None if self.sources is None else self.sources.to_json(),
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "LossSums":
        return cls(
            samples=np.array(values["samples"]),
            losses=np.array(values["losses"]),
            tokens=np.array(values["tokens"]),
            modes=cls.from_json(values["modes"]) if values["modes"] else None,
            sources=cls.from_json(values["sources"]) if values.get("sources") else None,
        )

    def term_means(self, terms: Sequence[Term], embodiment: int | None = None) -> dict[Term, float]:
        """Returns the mean loss per token of each term that has tokens, for one embodiment or for all."""
        rows = slice(None) if embodiment is None else [embodiment]
        loss_sums = self.losses[rows].sum(axis=0)
        token_counts = self.tokens[rows].sum(axis=0)
        means = {}
        for term, loss_sum, token_count in zip(terms, loss_sums, token_counts, strict=True):
            # The engine records zeros for an optional loss term that the task did not return.
            is_omitted = term.optional and not term.is_metric and loss_sum == 0
            if token_count and not is_omitted:
                means[term] = float(loss_sum / token_count)
        return means

    def loss(self, terms: Sequence[Term], embodiment: int | None = None, validation: bool = False) -> float | None:
        """Returns the weighted sum of the terms' means, or None if no term has tokens.

        Metrics are never part of it. The validation loss also leaves out the terms that are not `scored`.
        """
        weighted_means = []
        for term, mean in self.term_means(terms, embodiment).items():
            if term.is_metric or (validation and not term.scored):
                continue
            weighted_means.append(term.weight * mean)
        return sum(weighted_means) if weighted_means else None


@dataclass
class Incident:
    """A fault and what was done about it. Each is a line of incidents.jsonl, whose keys are these fields."""

    step: int
    # This is None if no single rank caused the fault.
    rank: int | None
    kind: str
    action: str
    phase: str
    samples: list[dict[str, Any]]
    detail: str = ""

    def describe(self) -> str:
        """Returns the incident as one line for the console."""
        line = f"step {self.step}"
        if self.rank is not None:
            line += f", rank {self.rank}"
        line += f": {self.kind}"
        if self.kind == "oom" or self.phase == "validation":
            line += f" in {self.phase}"
        line += f", {self.action}"
        if self.samples and self.action == "dropped":
            line += f" {self.describe_samples()}"
        elif self.samples and self.action == "skipped":
            line += f" the step, for {self.describe_samples()}"
        is_retried_oom = self.kind == "oom" and self.action == "retried"
        if self.detail and not is_retried_oom:
            line += f" ({self.detail})"
        return line

    def describe_samples(self) -> str:
        names = [describe_sample(sample) for sample in self.samples[:_MAX_NAMED_SAMPLES]]
        text = ", ".join(names)
        if len(self.samples) > len(names):
            text += f" and {len(self.samples) - len(names)} more"
        return text


def identify_sample(data: DataSpec, tags: Arrays, row: int) -> dict[str, Any]:
    """Returns the tags by which a user can find a sample in the data. A tag of -1 does not apply to it."""
    sample: dict[str, Any] = {"source": data.sources[tags["source"][row]]}
    for tag in ("index", "episode", "frame"):
        value = int(tags[tag][row])
        if value >= 0:
            sample[tag] = value
    return sample


def describe_sample(sample: Mapping[str, Any]) -> str:
    if "episode" in sample:
        return f"{sample['source']} episode {sample['episode']} frame {sample['frame']}"
    return f"{sample['source']} row {sample['index']}"


@dataclass
class RankMetrics:
    """What one rank sends for a row of metrics.jsonl.

    The losses, counts, gauges and incidents are the whole run's, so any one rank's copy is enough to write the row. The
    work, the times and the memory are the rank's own.
    """

    step: int
    rank: int
    world_size: int
    # These sums cover the logging window, which is the steps since the rank last sent training sums.
    train: LossSums | None = None
    validation: LossSums | None = None
    # Counts are cumulative.
    counts: dict[str, float] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sent_at: float = field(default_factory=time.time)
    node: str = ""
    # This numbers the group of workers within which `rank` and `world_size` hold.
    generation: int = 0

    # The next three fields are filled only together with `train`.
    # These are the numbers of steps, samples, tokens and FLOPs in the window.
    work_done: dict[str, float] = field(default_factory=dict)
    # This is the time that the window took, by activity.
    seconds: dict[str, float] = field(default_factory=dict)
    # This is the peak memory in GiB.
    memory: dict[str, float] = field(default_factory=dict)

    peak_flops: float | None = None

    # The next two fields tell OFU when the GPU was training. Their times are by the clock of the rank's node.
    # This is when the warm-up ended, or None if it has not ended yet.
    warmup_ended_at: float | None = None
    # Each validation and checkpoint since the rank last sent metrics is listed as (activity, start, end).
    pauses: list[tuple[str, float, float]] = field(default_factory=list)

    # This is the PNG that `Task.picture` returned.
    samples_image: bytes | None = None

    # These are the values that callbacks have logged since the rank last sent metrics.
    logged: dict[str, float] = field(default_factory=dict)
    best: Best | None = None
    # This is set if the run ends at this step, before `train.steps`.
    stop: EarlyStop | None = None


@dataclass(frozen=True)
class Attempt:
    """One start from a checkpoint, or from nothing. It lasts for as long as any worker holds its state in memory.

    The monitor discards whatever an earlier attempt sent about steps after `step`. When the workers regroup, only
    `generation`, `world_size` and `description` change. A divergence that ends the run is added to `divergences`.
    """

    id: str
    step: int
    world_size: int
    # This is the sum of the `seconds/` counts in the checkpoint that the attempt starts from.
    seconds: float
    description: str
    # These facts about the model are added to wandb's config.
    model_info: dict[str, Any] = field(default_factory=dict)
    generation: int = 0
    # These are all of the run's divergences so far. Every attempt repeats them, so that no failure can lose one.
    divergences: list[Incident] = field(default_factory=list)
