"""Tries `data.transform` on a few rows of each source before training, so that a mistake shows at once."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raytrain_app.config.references import import_object
from raytrain_app.core import read_errors
from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import describe_sample, identify_sample
from raytrain_app.core.notes import Note
from raytrain_app.data.mixture import Mixture
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.user_code.calls import NOT_REPEATABLE, START_UP_TIMEOUT_S, Failure
from raytrain_app.data.user_code.transform import KEY, Call, Transform
from raytrain_app.errors import JobError
from raytrain_app.utils.hashing import keyed_hash

# The sources share this many rows, but each gets at least a few.
_ROWS_IN_ALL = 16
_MIN_ROWS_EACH = 2
# A source is refused only if the transform fails on this many of its rows, and on no fewer unless it has fewer.
_ROWS_TO_REFUSE = 64


def check_function(reference: str) -> None:
    """Raises JobError unless the reference names something that can be called with a sample and a generator."""
    function = import_object(reference, KEY)
    if not callable(function):
        raise JobError(f"{KEY}: {reference} is a {type(function).__name__}. Name a function of (sample, rng).")
    if isinstance(function, type):
        raise JobError(f"{KEY}: {reference} is a class. Name an instance of it, or a function of (sample, rng).")
    try:
        inspect.signature(function).bind("sample", "rng")
    except ValueError:
        # A built-in callable may have no signature.
        return
    except TypeError as error:
        message = f"{KEY}: {reference} cannot be called as (sample, rng): {error}. Give it those two parameters."
        raise JobError(message) from None


@dataclass(frozen=True)
class _Recorder(Transform):
    """Keeps each call with its outcome, and leaves the samples as they are."""

    outcomes: list[tuple[Call, Any]] = field(default_factory=list)

    def call(self, function: Callable[..., Any], call: Call) -> Any:
        call = call._replace(arrays={name: np.array(values) for name, values in call.arrays.items()})
        self.outcomes.append((call, super().call(function, call)))
        return call.arrays


def try_transform(mixture: Mixture, sources: Sequence[PreparedSource], timeout_s: float) -> list[Note]:
    """Completes the handler's transform, and returns the doubts about it. `sources` are those that are trained on."""
    handler = mixture.handler
    transform = replace(handler.transform, timeout_s=min(timeout_s, START_UP_TIMEOUT_S))
    row_count = max(_MIN_ROWS_EACH, _ROWS_IN_ALL // len(sources))
    outcomes = []
    for source in sources:
        outcomes += _record(mixture, transform, source, row_count)
    successes = [(call, result) for call, result in outcomes if not isinstance(result, Failure)]
    handler.transform = replace(transform, added_shapes=_added_shapes(successes))

    is_repeatable = True
    for source in sources:
        request = _request(source, row_count)
        batch = mixture.collate(request)
        _raise_first_mistake(batch, mixture, source)
        is_repeatable &= _are_identical(batch, mixture.collate(request))
    witness = successes[0][0] if successes else None
    handler.transform = replace(handler.transform, timeout_s=timeout_s, witness=witness)
    return [Note(text) for text in _doubts(outcomes, is_repeatable)]


def _request(source: PreparedSource, row_count: int) -> RowRequest:
    """The rows come from the source's store, so nothing is downloaded for them."""
    stored = source.stored_rows()
    positions = np.linspace(0, len(stored.training) - 1, min(row_count, len(stored.training))).astype(np.int64)
    rows = stored.training.rows(positions)
    return RowRequest(stored, rows, noise_keys=keyed_hash(rows), read_keys=keyed_hash(rows, 0), is_validation=False)


def _record(mixture: Mixture, transform: Transform, source: PreparedSource, row_count: int) -> list[tuple[Call, Any]]:
    """Returns the transform's outcomes on some rows, or raises if it fails on all the rows that it is given."""
    for count in (row_count, _ROWS_TO_REFUSE):
        recorder = _Recorder(transform.reference, transform.timeout_s)
        mixture.handler.transform = recorder
        mixture.collate(_request(source, count))
        failures = [outcome for _, outcome in recorder.outcomes if isinstance(outcome, Failure)]
        if not failures or len(failures) < len(recorder.outcomes):
            return recorder.outcomes
    rows = "the row" if len(failures) == 1 else f"all {len(failures)} rows"
    raise JobError(f"{KEY} failed on {rows} of {source.name} that it was tried on. Fix it.\n{failures[0].traceback}")


def _added_shapes(successes: Sequence[tuple[Call, Any]]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for call, result in successes:
        for name in result.keys() - call.arrays.keys() if isinstance(result, Mapping) else ():
            # A value that is no array is refused in the next pass.
            with suppress(TypeError, ValueError, RuntimeError):
                shapes[name] = tuple(np.shape(result[name]))
    return shapes


def _raise_first_mistake(batch: Batch, mixture: Mixture, source: PreparedSource) -> None:
    for row in batch.unreadable_rows():
        if message := read_errors.fatal_message(str(batch.tags["error"][row])):
            tags = batch.tags | {"source": np.full(len(batch), mixture.spec.sources.index(source.name))}
            row_name = describe_sample(identify_sample(mixture.spec, tags, row))
            # The rows of a store that holds only a sample have other numbers in their source.
            raise JobError(f"On {row_name if source.in_place is None else f'a row of {source.name}'}: {message}")


def _are_identical(first: Batch, second: Batch) -> bool:
    if not np.array_equal(first.unreadable_rows(), second.unreadable_rows()):
        return False
    return all(np.array_equal(values, second.inputs[name], equal_nan=True) for name, values in first.inputs.items())


def _doubts(outcomes: Sequence[tuple[Call, Any]], is_repeatable: bool) -> Iterator[str]:
    failures = [outcome for _, outcome in outcomes if isinstance(outcome, Failure)]
    if failures:
        yield (
            f"{KEY} failed on {len(failures)} of the {len(outcomes)} rows that it was tried on, and training will drop "
            f"such samples. The first reason: {read_errors.tidy(failures[0].reason)}"
        )
    if not is_repeatable:
        yield f"{KEY} gave two results for the same sample and seed. {NOT_REPEATABLE} Draw from its `rng` instead."
