"""Runs `data.transform` on the samples of a request. Each layout's handler says what its samples hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.config.references import import_object
from raytrain_app.core import read_errors
from raytrain_app.core.batch import Arrays
from raytrain_app.data.source import RowRequest
from raytrain_app.data.user_code import results
from raytrain_app.data.user_code.calls import START_UP_TIMEOUT_S, Caller, Failure, Witness
from raytrain_app.data.user_code.generators import TRANSFORM, Seeds, borrowed_generators, seeds_for

KEY = "data.transform"


class Sample(dict[str, np.ndarray]):
    """What a transform is passed: copies of one sample's arrays, which it may change."""

    # These are the names of the sample's source and of its embodiment.
    source: str
    embodiment: str


class Call(NamedTuple):
    """All that decides the transform's result for one sample."""

    arrays: Arrays
    source: str
    embodiment: str
    seeds: Seeds

    def run(self, function: Callable[..., Any]) -> Any:
        # Each try gets fresh copies, because one that failed may have changed its own.
        sample = Sample({name: np.array(values) for name, values in self.arrays.items()})
        sample.source = self.source
        sample.embodiment = self.embodiment
        return function(sample, np.random.default_rng(self.seeds.own))


@dataclass(frozen=True)
class Transform:
    """It holds only the function's name, so that each process imports the function itself."""

    reference: str | None
    timeout_s: float = START_UP_TIMEOUT_S
    # `trial` fills in these two. The first has the shape of each column that the function adds to a sample.
    added_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    witness: Call | None = None

    def applies_to(self, request: RowRequest) -> bool:
        return self.reference is not None and not request.is_validation

    def run(
        self,
        request: RowRequest,
        errors: dict[int, str],
        read_sample: Callable[[int], Arrays],
        keep_result: Callable[[int, Any], None],
    ) -> None:
        """Transforms each sample whose position is not in `errors`, and adds its failures to `errors`.

        Both functions take a position. `keep_result` must raise WrongResult before it changes anything.
        """
        if not len(request.rows):
            return
        assert self.reference is not None
        source = request.source
        labels = source.labels("embodiment")
        codes = source.store.arrays.get("#embodiment")
        with borrowed_generators():
            function = import_object(self.reference, KEY)
        # The import may have loaded torch, which is then borrowed too.
        with borrowed_generators():
            for position, seeds in enumerate(seeds_for(request.read_keys, TRANSFORM)):
                if position in errors:
                    continue
                embodiment = labels[0 if codes is None else codes[request.rows[position]]]
                result = self.call(function, Call(read_sample(position), source.name, embodiment, seeds))
                if isinstance(result, Failure):
                    errors[position] = result.reason
                    continue
                try:
                    keep_result(position, result)
                except results.WrongResult as error:
                    errors[position] = read_errors.fatal(f"{KEY} returned {error}")

    def call(self, function: Callable[..., Any], call: Call) -> Any:
        witnesses = [] if self.witness is None else [Witness(partial(self.witness.run, function), self.witness.seeds)]
        return Caller(KEY, self.timeout_s).call(
            partial(call.run, function), call.seeds, row_name=f"a row of {call.source}", witnesses=witnesses
        )

    def run_in_place(
        self, request: RowRequest, errors: dict[int, str], arrays: Arrays, defaults: Arrays | None = None
    ) -> None:
        """Transforms arrays that have a row for each sample, and whose shapes must stay as they are.

        The function is not shown `defaults`, but may return values for them.
        """
        columns = arrays | (defaults or {})

        def keep_result(position: int, result: Any) -> None:
            checked = {}
            for name, values in results.as_arrays(result, required=arrays, optional=columns).items():
                values = results.with_shape(name, values, columns[name].shape[1:])
                checked[name] = results.with_dtype(name, values, columns[name].dtype)
            for name, values in checked.items():
                columns[name][position] = values

        self.run(request, errors, lambda position: {name: arrays[name][position] for name in arrays}, keep_result)
