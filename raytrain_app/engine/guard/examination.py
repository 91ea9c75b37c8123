"""Scoring the model on samples that it has trained on without trouble, so that the data cannot be to blame."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.memory import split_into_micro_batches
from raytrain_app.engine.modes import eval_mode
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.task_runner import find_unusable_rows
from raytrain_app.model_state.shards import RowShard, is_sharded, own_rows


class Rows(NamedTuple):
    """Rows of one of this rank's shards, and the micro-batch size at which they fit in memory."""

    batch: Batch
    rows: np.ndarray
    micro_batch_size: int | None


@dataclass
class _TrainedStep:
    """A step whose samples any rank can load again, after a resume or in another group."""

    step: int
    dropped_keys: list[int]
    # These are this rank's rows, and the rank and the world size that they were dealt for.
    rows: Rows | None = None
    dealt_for: tuple[int, int] | None = None


class _Losses(NamedTuple):
    """The summed losses and the token counts of some rows, both as `[rows, terms]`."""

    sums: np.ndarray
    tokens: np.ndarray


class Examiner:
    """Runs forward passes that leave the state as it was. Every rank must call the methods that give a score."""

    def __init__(
        self, replica: Replica, state: TrainState, group: Group, batches: Callable[[int], Iterable[Batch]]
    ) -> None:
        self._replica = replica
        self._task_runner = replica.task_runner
        self._state = state
        self._group = group
        self._batches = batches
        # These are what the last calm step and the last applied step have trained on.
        self._calm: _TrainedStep | None = None
        self._latest: _TrainedStep | None = None

    def record_step(self, batch: Batch, result: StepResult) -> None:
        """Remembers the samples of the step that has just been applied."""
        dropped_keys = [
            int(rank.tags["key"][row])
            for rank in result.all_events
            for event in rank.events
            if event.action == "dropped"
            for row in event.rows
        ]
        rows = Rows(batch, result.rows, result.micro_batch_size)
        self._latest = _TrainedStep(self._state.step, dropped_keys, rows, (self._group.rank, self._group.world_size))

    def take_latest_as_calm(self) -> None:
        self._calm = self._latest

    def state_dict(self) -> dict[str, Any]:
        steps = {"calm_step": self._calm, "latest_step": self._latest}
        return {name: None if item is None else [item.step, list(item.dropped_keys)] for name, item in steps.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        stored = [state_dict.get(name) for name in ("calm_step", "latest_step")]
        self._calm, self._latest = [None if item is None else _TrainedStep(*item) for item in stored]

    def score(self, *, of_ema: bool, high_loss: float) -> float | None:
        """Returns the loss, which is infinite if most samples overflow, or None if the model cannot be scored."""
        calm = self._rows_of(self._calm)
        with self._state.use_ema_weights() if of_ema else nullcontext():
            score = self._mean_loss(self._forward(calm, is_training=False))
            if score is None or high_loss < score < math.inf:
                # A model may compute its loss only in training mode, and BatchNorm's statistics lag in a short run.
                training_score = self._mean_loss(self._forward(calm, is_training=True))
                return min((value for value in (score, training_score) if value is not None), default=None)
        return score

    def score_initial_weights(self, initial_weights: Callable[[], Sequence[Tensor | RowShard]]) -> float | None:
        """Returns the loss of the initial weights on the latest batch.

        It returns None if they cannot be scored, or if the trained weights do much worse on most of the samples.
        """
        latest = self._rows_of(self._latest)
        trained = self._forward(latest, is_training=True)
        try:
            weights = initial_weights()
        except Exception:
            # The files that the model was built from may be gone. The verdict then rests on the other evidence.
            weights = []
        initial = self._no_losses()
        has_weights = [weight.shape for weight in weights] == [parameter.shape for parameter in self._state.parameters]
        if self._state.is_sharded:
            # The model is then made of all ranks' rows, so no rank can score it without the others.
            has_weights = not self._group.any(not has_weights)
        if has_weights:
            with self._state.use_weights(weights):
                initial = self._forward(latest, is_training=True)

        is_no_worse = np.zeros(0, bool)
        if len(initial.sums) == len(trained.sums):
            initial_losses = self._loss_of_each_row(initial)
            is_no_worse = self._loss_of_each_row(trained) <= initial_losses + np.maximum(1, abs(initial_losses))
        ((rows_no_worse, rows),) = self._group.all_reduce_coalesced([is_no_worse.sum(), len(is_no_worse)])
        score = self._mean_loss(initial)
        return score if rows_no_worse > rows / 2 and score != math.inf else None

    def weight_norm(self) -> float:
        """Returns the norm of the trained weights. Under `shard: full`, every rank must call it."""
        parameters = self._state.parameters
        norm = float(get_total_norm([parameter.detach() for parameter in parameters if not is_sharded(parameter)]))
        rows = [own_rows(parameter) for parameter in parameters if is_sharded(parameter)]
        if not rows:
            return norm
        (squared_norm_of_rows,) = self._group.all_reduce([float(get_total_norm(rows)) ** 2])
        return math.sqrt(norm**2 + squared_norm_of_rows)

    def _rows_of(self, trained: _TrainedStep | None) -> Rows | None:
        """Returns this rank's rows of a step. If no step is remembered, the last one stands in."""
        trained = trained or _TrainedStep(self._state.step, dropped_keys=[])
        place = (self._group.rank, self._group.world_size)
        if trained.dealt_for != place:
            trained.rows = self._load_rows(trained)
            trained.dealt_for = place
        return trained.rows

    def _load_rows(self, trained: _TrainedStep) -> Rows | None:
        batch = next(iter(self._batches(trained.step - 1)), None)
        if batch is None:
            return None
        keys = batch.tags["key"]
        is_dropped = np.isin(keys, np.array(trained.dropped_keys, keys.dtype))
        is_convicted = self._task_runner.crashes.findings.is_convicted(batch)
        rows = np.setdiff1d(np.flatnonzero(~is_dropped & ~is_convicted), find_unusable_rows(batch))
        return Rows(batch, rows, self._state.micro_batch.size())

    def _forward(self, chosen: Rows | None, *, is_training: bool) -> _Losses:
        """Runs no collective. The result has no rows if the model raises."""
        if chosen is None or not len(chosen.rows):
            return self._no_losses()
        task_runner = self._task_runner
        no_active_terms = np.zeros(len(task_runner.terms), bool)
        try:
            with (
                self._replica.buffers.left_unchanged(),
                nullcontext() if is_training else eval_mode(task_runner.model),
                task_runner.eager_mode(),
                # A model may differentiate within its forward pass, as training allows it to.
                torch.set_grad_enabled(is_training),
            ):
                sums = [
                    task_runner.compute_losses(chosen.batch.take(rows), no_active_terms).detach().cpu().numpy()
                    for rows in split_into_micro_batches(chosen.rows, chosen.micro_batch_size)
                ]
        except Exception:
            # An error says nothing about divergence, and must not end a run that trains well.
            return self._no_losses()
        # A term without weight is only a metric, and may be anything.
        weighted_sums = np.where(task_runner.term_weights != 0, np.concatenate(sums).astype(np.float64), 0)
        return _Losses(weighted_sums, task_runner.count_tokens(chosen.batch)[chosen.rows])

    def _mean_loss(self, losses: _Losses) -> float | None:
        is_finite = np.isfinite(losses.sums).all(axis=1)
        (finite_rows, rows), loss_sums, token_counts = self._group.all_reduce_coalesced(
            [is_finite.sum(), len(is_finite)], losses.sums[is_finite].sum(axis=0), losses.tokens[is_finite].sum(axis=0)
        )
        if not rows:
            return None
        if finite_rows < rows / 2:
            return math.inf
        return float(loss_sums @ self._task_runner.token_weights(token_counts))

    def _loss_of_each_row(self, losses: _Losses) -> np.ndarray:
        return (losses.sums / np.maximum(1, losses.tokens)) @ self._task_runner.term_weights

    def _no_losses(self) -> _Losses:
        no_rows = np.zeros((0, len(self._task_runner.terms)))
        return _Losses(no_rows, no_rows)
