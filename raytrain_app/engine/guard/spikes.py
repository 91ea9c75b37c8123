"""Telling a spike in the gradient's norm from its usual range."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from raytrain_app.config.schema import Guard

# The median of fewer norms than this is too noisy to judge by.
_MIN_NORMS = 10


class SpikeDetector:
    """Calls a norm a spike if it is more than `guard.spike_factor` times the median of the recent norms."""

    def __init__(self, settings: Guard) -> None:
        self._factor = settings.spike_factor
        self._recent_norms: deque[float] = deque(maxlen=max(settings.window, _MIN_NORMS))

    def record(self, grad_norm: float) -> None:
        if self._factor:
            self._recent_norms.append(grad_norm)

    def threshold(self) -> float:
        """Returns the largest norm that is not a spike. It is infinite while there is nothing to judge by."""
        if not self._factor or len(self._recent_norms) < _MIN_NORMS:
            return math.inf
        threshold = self._factor * statistics.median(self._recent_norms)
        # A median of zero would make a spike of every gradient.
        return threshold if threshold > 0 else math.inf

    def state_dict(self) -> list[float]:
        """Returns the recent norms, which the checkpoint format stores as a bare list."""
        return list(self._recent_norms)

    def load_state_dict(self, state_dict: Sequence[float]) -> None:
        self._recent_norms.clear()
        self._recent_norms.extend(state_dict)
