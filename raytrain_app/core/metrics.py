"""What workers tell the monitor. Sums and counts only: division comes last, over all workers."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Term:
    """One part of the objective: `weight` x the masked sum of its losses / the global count of `kind` tokens."""

    name: str
    kind: str
    weight: float = 1.0
    scored: bool = True  # whether it is part of `val/loss`
    optional: bool = False  # whether the task may leave it out
    baselines: tuple[str, ...] = ()  # of a metric: others that it is also reported as a share of the lowest of

    @property
    def is_metric(self) -> bool:
        """Metrics ride along as terms of weight 0 that only validation computes."""
        return self.name.startswith("val/")


@dataclass
class LossSums:
    """Totals with a row per embodiment. `losses` and `tokens` have a column per term."""

    samples: np.ndarray
    losses: np.ndarray
    tokens: np.ndarray
    modes: "LossSums | None" = None  # the same totals with a row per mode, and a last one for samples without any

    @classmethod
    def zeros(cls, embodiments: int, terms: int, modes: int = 0) -> "LossSums":
        by_mode = cls.zeros(modes + 1, terms) if modes else None
        return cls(np.zeros(embodiments), np.zeros((embodiments, terms)), np.zeros((embodiments, terms)), by_mode)

    def add(
        self, embodiment: np.ndarray, losses: np.ndarray, tokens: np.ndarray, mode: np.ndarray | None = None
    ) -> None:
        np.add.at(self.samples, embodiment, 1.0)
        np.add.at(self.losses, embodiment, losses.astype(np.float64))
        np.add.at(self.tokens, embodiment, tokens.astype(np.float64))
        if self.modes and mode is not None:
            self.modes.add(mode, losses, tokens)

    def __add__(self, other: "LossSums") -> "LossSums":
        modes = self.modes and other.modes and self.modes + other.modes
        return LossSums(self.samples + other.samples, self.losses + other.losses, self.tokens + other.tokens, modes)

    def to_json(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).tolist() for name in ("samples", "losses", "tokens")}
        return arrays | {"modes": self.modes and self.modes.to_json()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "LossSums":
        modes = cls.from_json(values["modes"]) if values["modes"] else None
        return cls(np.array(values["samples"]), np.array(values["losses"]), np.array(values["tokens"]), modes)

    def means(self, terms: Sequence[Term], embodiment: int | None = None) -> dict[Term, float]:
        """The mean loss per token of each term that has tokens."""
        rows = slice(None) if embodiment is None else [embodiment]
        pairs = zip(terms, self.losses[rows].sum(0), self.tokens[rows].sum(0), strict=True)
        return {term: float(loss / count) for term, loss, count in pairs if count and (loss or not term.optional)}

    def loss(self, terms: Sequence[Term], embodiment: int | None = None, validation: bool = False) -> float | None:
        means = self.means(terms, embodiment)
        means = {term: mean for term, mean in means.items() if not term.is_metric and (term.scored or not validation)}
        return sum(term.weight * mean for term, mean in means.items()) if means else None


@dataclass
class Incident:
    """A line of incidents.jsonl. `rank` is None where no one rank is to blame."""

    step: int
    rank: int | None
    kind: str
    action: str
    phase: str
    samples: list[dict[str, Any]]
    detail: str = ""

    def describe(self) -> str:
        names = [
            f"{each['source']} episode {each['episode']} frame {each['frame']}"
            if "episode" in each
            else f"{each['source']} row {each['index']}"
            for each in self.samples[:2]
        ]
        more = f" and {len(self.samples) - 2} more" if self.samples[2:] else ""
        what = f" {', '.join(names)}{more}" if names and self.action == "dropped" else ""
        what = what or (f" the step, for {', '.join(names)}{more}" if names and self.action == "skipped" else "")
        rank = "" if self.rank is None else f", rank {self.rank}"
        phase = f" in {self.phase}" if self.kind == "oom" or self.phase == "validation" else ""
        detail = f" ({self.detail})" if self.detail and (self.kind, self.action) != ("oom", "retried") else ""
        return f"step {self.step}{rank}: {self.kind}{phase}, {self.action}{what}{detail}"


@dataclass
class RankMetrics:
    """One rank's part of a row of metrics.jsonl."""

    step: int
    rank: int
    world_size: int
    train: LossSums | None = None  # since the last report that had any
    validation: LossSums | None = None
    counts: dict[str, float] = field(default_factory=dict)  # cumulative; the ranks' values add up to the run's
    gauges: dict[str, float] = field(default_factory=dict)  # the same on every rank, so rank 0's are used
    incidents: list[Incident] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sent_at: float = field(default_factory=time.time)
    node: str = ""
    # With `train`: the steps, samples, tokens and FLOPs done, the seconds that took, and peak memory in GiB.
    done: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    peak_flops: float | None = None
    # For OFU, in the node's time: when warm-up ended, and each validation and checkpoint since the last report.
    warm_since: float | None = None
    pauses: list[tuple[str, float, float]] = field(default_factory=list)
    picture: bytes | None = None  # a PNG of the model's samples


@dataclass(frozen=True)
class Attempt:
    """One start of the workers. It undoes whatever an earlier one reported after `step`."""

    id: str
    step: int
    world_size: int
    seconds: float  # the `seconds/` counts of the checkpoint that it starts from, summed
    description: str
    model_info: dict[str, Any] = field(default_factory=dict)  # about the model, for wandb's config
