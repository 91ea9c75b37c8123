"""Finding the samples behind a bad loss or gradient, by bisection on one rank and without communication."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from raytrain_app.engine.parallel.replica import BackwardResult


@dataclass
class SearchResult:
    """What one rank's search found."""

    # This lists the bad rows under the kind of their fault.
    bad_rows: dict[str, list[int]] = field(default_factory=dict)
    # If the model raised an exception on one of the search's small batches, this describes it.
    model_error: str = ""

    def add(self, kind: str, rows: np.ndarray) -> None:
        self.bad_rows.setdefault(kind, []).extend(rows.tolist())

    @property
    def bad_samples(self) -> int:
        return sum(len(rows) for rows in self.bad_rows.values())

    @property
    def found_cause(self) -> bool:
        """Whether the search found a reason to drop samples or to skip the step."""
        return self.bad_samples > 0 or bool(self.model_error)


def classify_fault(*, has_nonfinite_loss: bool, grad_norm: float) -> str:
    """Returns the kind of fault of a pass that is known to be bad, but raised no exception."""
    if has_nonfinite_loss:
        return "nonfinite_loss"
    if math.isinf(grad_norm):
        return "nonfinite_grad"
    return "spike"


def find_bad_samples(
    run_rows: Callable[[np.ndarray], BackwardResult],
    micro_batches: list[np.ndarray],
    *,
    max_grad_norm: float,
    max_bad_samples: float,
    bisect: bool,
) -> SearchResult:
    """Finds the rows whose loss is not finite, or whose gradient is not finite or has a norm above `max_grad_norm`.

    `run_rows` runs a forward and backward pass, and is called at most twice for each row. The search stops early once
    it has found more than `max_bad_samples`. Without `bisect`, all rows of a bad micro-batch count as bad, unless its
    losses single some out.
    """
    search = SearchResult()
    # This is a stack, so rows are pushed in reverse to be searched in order.
    pending = micro_batches[::-1]
    while pending and search.bad_samples <= max_bad_samples:
        rows = pending.pop()
        result = run_rows(rows)

        if result.errors:
            error = result.errors[0]
            if error.failure is not None:
                search.model_error = error.detail
                break
            # The pass ran out of memory. That says nothing about the samples, so they are run in smaller batches.
            if len(rows) > 1:
                pending += _halves_in_reverse(rows)
            continue

        is_nonfinite = result.loss_is_nonfinite
        if is_nonfinite.any() and not is_nonfinite.all():
            # Some losses are finite, so the model keeps its samples apart, and the losses point to the bad ones.
            search.add("nonfinite_loss", rows[is_nonfinite])
            if bisect:
                # The other rows may still have a bad gradient.
                pending.append(rows[~is_nonfinite])
        elif is_nonfinite.any() or math.isinf(result.grad_norm) or result.grad_norm > max_grad_norm:
            if bisect and len(rows) > 1:
                pending += _halves_in_reverse(rows)
            else:
                kind = classify_fault(has_nonfinite_loss=bool(is_nonfinite.any()), grad_norm=result.grad_norm)
                search.add(kind, rows)
    return search


def _halves_in_reverse(rows: np.ndarray) -> list[np.ndarray]:
    first_half, second_half = np.array_split(rows, 2)
    return [second_half, first_half]
