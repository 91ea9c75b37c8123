"""The base class of a user's own layout. docs/tasks.md describes it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class CustomLayout(ABC):
    """Makes a sample of fixed shapes from a row of any shapes. It is pickled to every process that loads batches."""

    # These columns are stored from each source, as they are.
    columns: Sequence[str]

    @abstractmethod
    def sample(
        self, row: Mapping[str, Any], rng: np.random.Generator | None
    ) -> tuple[Mapping[str, ArrayLike], Mapping[str, ArrayLike]]:
        """Returns the task's inputs by name, and for each kind of token a mask of the elements that count.

        It runs at every read, and may draw random numbers only from `rng`. That is None for a held-out row.
        """
