"""The next step's token counts, which ride on this step's vote and so need no collective of their own."""

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.engine.objective import TaskRunner, nonfinite_inputs


class Lookahead:
    """It serves only a batch that is whole on every rank. For any other, the step counts for itself."""

    def __init__(self, objective: TaskRunner) -> None:
        self._objective = objective
        self._trained = np.array([term.weight != 0 for term in objective.terms])
        self._objection = np.concatenate([[1, 0], np.zeros(len(self._trained))])
        self._own = self._objection  # objections, samples, and tokens by term
        self._agreed: tuple[int, np.ndarray] | None = None

    def look(self, batch: Batch | None, step: int, size: int | None) -> None:
        objective = self._objective
        if batch is None or objective.fault_injector.is_due(step) or len(nonfinite_inputs(batch)):
            return
        self._own = np.concatenate([[0, len(batch)], objective.tokens(batch).sum(0)])
        if len(batch) <= (size or len(batch)):
            objective.staging.start(batch)

    def offer(self) -> np.ndarray:
        own, self._own = self._own, self._objection
        return own

    def agree(self, sums: np.ndarray) -> None:
        self._agreed = (int(sums[1]), sums[2:]) if not sums[0] and sums[2:][self._trained].any() else None

    def take(self) -> tuple[int, np.ndarray] | None:
        """All ranks' samples and tokens in the step that now begins, if they were agreed."""
        agreed, self._agreed = self._agreed, None
        return agreed

    def forget(self) -> None:
        self._agreed = None
        self._objective.staging.clear()
