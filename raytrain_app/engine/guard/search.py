"""Finding the samples behind a bad loss or gradient, on one rank and without communication.

One traced pass over a micro-batch usually points to all its bad rows at once. That is only a guess, so each suspect
is then tested in a small pass of its own. If the trace points nowhere, or to the wrong rows, the search falls back on
bisection, which needs to know nothing about the model.

The rows that are left after a confirmed find are not tested, because the step's next try does that anyway.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from raytrain_app.engine.guard.tracing import RowTracer
from raytrain_app.engine.parallel.replica import BackwardResult

# A model that mixes its samples may fail on too few of them, so sound rows fill a smaller test up to this size.
_MIN_TEST_SIZE = 4
# If a model's losses single out many rows, only this many of them are tested, to make sure that it does not mix rows.
_MAX_LOSS_TESTS = 16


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


class _ModelRefused(Exception):
    """The model raised an exception on one of the search's batches."""


class RowSearch:
    """Finds the rows whose loss is not finite, or whose gradient is not finite or has a norm above `max_grad_norm`.

    `run_rows` runs a forward and backward pass. The search stops early once it has found more than `max_bad_samples`.
    """

    def __init__(
        self, run_rows: Callable[[np.ndarray], BackwardResult], *, max_grad_norm: float, max_bad_samples: float
    ) -> None:
        self._run_rows = run_rows
        self._max_grad_norm = max_grad_norm
        self._max_bad_samples = max_bad_samples
        # Rows that are sound apart may add up to a spike, so neither a half nor a filler tells about another row.
        self._seeks_spike = math.isfinite(max_grad_norm)
        self._result = SearchResult()
        # No test is larger than this, so that it fits in memory as the step's own micro-batches do.
        self._max_size = 1
        # These are a few of the rows that have been in a healthy pass.
        self._sound_rows = np.zeros(0, np.int64)
        # These rows failed by themselves while no sound row was known. Each maps to the kind of its fault.
        self._failed_alone: dict[int, str] = {}
        self._refuses_one_row = False

    def find_rows(self, micro_batches: list[np.ndarray]) -> SearchResult:
        """Finds single bad rows. It finds some if there are any, but may leave others for the next search."""
        self._max_size = max(map(len, micro_batches), default=1)
        try:
            for rows in micro_batches:
                self._search_micro_batch(rows)
            self._settle_rows_that_failed_alone()
        except _ModelRefused as error:
            self._result.model_error = str(error)
        return self._result

    def find_micro_batch(self, micro_batches: list[np.ndarray]) -> SearchResult:
        """Finds the first bad micro-batch. All its rows count as bad, unless its losses single some out."""
        pending = micro_batches[::-1]
        while pending and not self._result.found_cause:
            rows = pending.pop()
            try:
                result = self._run(rows)
            except _ModelRefused as error:
                self._result.model_error = str(error)
                break
            if result is None:
                pending += _halves(rows)[::-1]
            elif kind := self._fault_of(result):
                self._result.add(kind, rows[result.loss_is_nonfinite] if kind == "nonfinite_loss" else rows)
        return self._result

    @property
    def _failure_count(self) -> int:
        return self._result.bad_samples + len(self._failed_alone)

    @property
    def _has_found_enough(self) -> bool:
        return self._failure_count > self._max_bad_samples

    def _search_micro_batch(self, rows: np.ndarray) -> None:
        if self._has_found_enough:
            return
        if len(rows) == 1:
            self._bisect(rows)
            return
        tracer = RowTracer(len(rows))
        result = self._run(rows, tracer)
        if result is None:
            for half in _halves(rows):
                self._search_micro_batch(half)
            return
        if not self._fault_of(result):
            self._note_sound(rows)
            return

        has_bad_loss = result.loss_is_nonfinite
        if has_bad_loss.any() and not has_bad_loss.all() and not tracer.has_mixed_bad_rows():
            self._test_rows_with_bad_loss(rows, has_bad_loss)
        elif not self._seeks_spike and (is_suspect := tracer.suspects()) is not None:
            self._test_suspects(rows, is_suspect)
        else:
            self._bisect(rows, is_known_bad=True)

    def _test_rows_with_bad_loss(self, rows: np.ndarray, has_bad_loss: np.ndarray) -> None:
        """Handles a model that seems to keep its rows apart. A row's loss then shows whether the row is bad."""
        found_before = self._failure_count
        self._test_suspects(rows, has_bad_loss, max_tests=_MAX_LOSS_TESTS)
        if self._failure_count == found_before and has_bad_loss.mean() <= 0.5:
            # These losses have been bad twice, but only in this micro-batch. They depend on its dropout, for example.
            self._result.add("nonfinite_loss", rows[has_bad_loss])

    def _test_suspects(self, rows: np.ndarray, is_suspect: np.ndarray, max_tests: float = math.inf) -> None:
        """Records the suspects that prove to be bad. If there are none, it bisects the micro-batch's other rows.

        If the first `max_tests` suspects all prove to be bad, the others are taken to have a bad loss without a test.
        """
        found_before = self._result.bad_samples
        # A few other rows go first, so that there are sound rows to test the suspects with.
        first_others, last_others = np.split(rows[~is_suspect], [_MIN_TEST_SIZE])
        self._bisect(first_others)

        # Neighbours may share their source or their fate, so the first tests must not all go to them.
        suspects = np.random.default_rng(0).permutation(rows[is_suspect])
        for tests, row in enumerate(suspects):
            if tests >= max_tests and not self._failed_alone:
                self._result.add("nonfinite_loss", suspects[tests:])
                break
            if self._has_found_enough or self._test_row(np.array([row])):
                # One suspect is sound, so most may be.
                self._bisect(suspects[tests + 1 :])
                break
        if self._result.bad_samples == found_before:
            self._bisect(last_others)

    def _bisect(self, rows: np.ndarray, *, is_known_bad: bool = False) -> bool:
        """Records the bad ones among these rows. Returns True only if a pass showed that all of them are sound."""
        if self._has_found_enough or not len(rows):
            return False
        # A row is never blamed on inference alone, because the fault may have been chance.
        if len(rows) == 1:
            return self._test_row(rows)
        if not is_known_bad:
            result = self._run_with_fillers(rows)
            if result is not None and not self._fault_of(result):
                self._note_sound(rows)
                return True
        first_half, second_half = _halves(rows)
        is_first_half_sound = self._bisect(first_half)
        self._bisect(second_half, is_known_bad=is_first_half_sound and not self._seeks_spike)
        return False

    def _test_row(self, rows: np.ndarray) -> bool:
        """Tests a single row, and returns whether it is sound."""
        try:
            result = self._run_with_fillers(rows)
        except _ModelRefused:
            if self._refuses_one_row:
                raise
            self._refuses_one_row = True
            result = self._run_with_fillers(rows)
        if result is None:
            return False
        kind = self._fault_of(result)
        if not kind:
            self._note_sound(rows)
        elif len(self._sound_rows):
            self._result.add(kind, rows)
        else:
            self._failed_alone[int(rows[0])] = kind
        return not kind

    def _settle_rows_that_failed_alone(self) -> None:
        """Tests them again beside sound rows, since a model that divides by a batch's variance fails on any row."""
        can_test_again = len(self._sound_rows) > 0 and self._max_size > 1
        failed_alone = self._failed_alone
        self._failed_alone = {}
        for row, kind in failed_alone.items():
            if can_test_again:
                self._test_row(np.array([row]))
            else:
                self._result.add(kind, np.array([row]))

    def _run_with_fillers(self, rows: np.ndarray) -> BackwardResult | None:
        """Runs these rows, and adds sound rows if they are few."""
        size = 1 if self._seeks_spike and not self._refuses_one_row else min(_MIN_TEST_SIZE, self._max_size)
        fillers = self._sound_rows[: max(0, size - len(rows))]
        if self._refuses_one_row and len(rows) + len(fillers) == 1:
            fillers = rows
        result = self._run(np.concatenate([rows, fillers]))
        if result is None and len(fillers) and not self._refuses_one_row:
            return self._run(rows)
        return result

    def _run(self, rows: np.ndarray, tracer: RowTracer | None = None) -> BackwardResult | None:
        """Runs one pass. Returns None if it ran out of memory, which says nothing about the samples."""
        with tracer or nullcontext():
            result = self._run_rows(rows)
        if not result.errors:
            return result
        error = result.errors[0]
        if error.failure is None:
            return None
        if tracer is not None:
            # Some code cannot be watched, such as that under `torch.vmap`. The tracer is then left without suspects.
            tracer.clear()
            return self._run(rows)
        raise _ModelRefused(error.detail)

    def _fault_of(self, result: BackwardResult) -> str:
        """Returns the kind of a pass's fault, or an empty string if it is healthy."""
        has_nonfinite_loss = bool(result.loss_is_nonfinite.any())
        if has_nonfinite_loss or math.isinf(result.grad_norm) or result.grad_norm > self._max_grad_norm:
            return classify_fault(has_nonfinite_loss=has_nonfinite_loss, grad_norm=result.grad_norm)
        return ""

    def _note_sound(self, rows: np.ndarray) -> None:
        self._sound_rows = np.concatenate([self._sound_rows, rows])[:_MIN_TEST_SIZE]


def _halves(rows: np.ndarray) -> list[np.ndarray]:
    """Returns the two halves of these rows, or nothing for a single row."""
    return np.array_split(rows, 2) if len(rows) > 1 else []
