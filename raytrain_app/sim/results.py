"""The outcomes of episodes, and the metrics and the warnings that come of them.

An episode that has *failed* could not be played to its end. It stays among the episodes, and is no success.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from raytrain_app.core.sim import SUCCESS_KEY, SUCCESS_PREFIX, wilson_interval
from raytrain_app.errors import format_list

_MAX_LISTED_SEEDS = 8
METRIC_KEYS = (SUCCESS_KEY, "sim/success_low", "sim/success_high", "sim/episodes", "sim/failed_episodes")


@dataclass(frozen=True)
class Episode:
    """The names of the fields are the stored format."""

    seed: int
    success: bool = False
    steps: int = 0
    # This says why the episode has failed.
    error: str | None = None
    # This says why an earlier try failed.
    retried_after: str | None = None
    # Only an environment's first few episodes keep their actions, from which the report replays them.
    actions: list[list[float]] | None = None


@dataclass(frozen=True)
class Score:
    episodes: Sequence[Episode]

    @property
    def successes(self) -> int:
        return sum(episode.success for episode in self.episodes)

    @property
    def failed(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.error]

    @property
    def success(self) -> float | None:
        """The share of the episodes that succeeded. It is None if all have failed, since that says nothing."""
        return self.successes / len(self.episodes) if len(self.failed) < len(self.episodes) else None

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.successes, len(self.episodes))

    def describe(self) -> str:
        count = len(self.episodes)
        if self.success is None:
            return f"unknown, because all {count:,} episodes failed"
        low, high = self.interval
        failed = f", of which {len(self.failed):,} failed" if self.failed else ""
        return f"{self.success:.1%} ({low:.1%} to {high:.1%}) in {count:,} episodes{failed}"


def pooled(scores: Iterable[Score]) -> Score:
    return Score([episode for score in scores for episode in score.episodes])


def metric_row(scores: Mapping[str, Score]) -> dict[str, float]:
    total = pooled(scores.values())
    row: dict[str, float] = {"sim/episodes": len(total.episodes), "sim/failed_episodes": len(total.failed)}
    if total.success is not None:
        low, high = total.interval
        row |= {SUCCESS_KEY: total.success, "sim/success_low": low, "sim/success_high": high}
    return row | {SUCCESS_PREFIX + name: score.success for name, score in scores.items() if score.success is not None}


def episode_warnings(scores: Mapping[str, Score], step: int) -> list[str]:
    warnings = []
    for name, score in scores.items():
        where = f"of {len(score.episodes):,} episodes of {name} at step {step:,}"
        if failed := score.failed:
            outcome = "so it has no score" if score.success is None else "and count as no success"
            warnings.append(f"{len(failed):,} {where} failed, {outcome} ({_seeds(failed)}). {failed[0].error}")
        if retried := [episode for episode in score.episodes if episode.retried_after and not episode.error]:
            cause = retried[0].retried_after
            warnings.append(f"{len(retried):,} {where} needed another try ({_seeds(retried)}). {cause}")
    return warnings


def _seeds(episodes: Sequence[Episode]) -> str:
    noun = "seed" if len(episodes) == 1 else "seeds"
    return f"{noun} {format_list((episode.seed for episode in episodes), _MAX_LISTED_SEEDS)}"
