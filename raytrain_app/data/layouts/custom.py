"""The handler of a user's own layout."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.config.data import Data
from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.custom_layout import CustomLayout
from raytrain_app.core.read_errors import fatal
from raytrain_app.core.spec import Column, DataSpec
from raytrain_app.data.collate import row_tags
from raytrain_app.data.formats.dense import as_stored_dtype
from raytrain_app.data.formats.raw_values import RawSchema, read_value
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.layouts.handler import Description, EarlierData, LayoutHandler
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.store import Store
from raytrain_app.data.user_code.calls import Caller, Failure, Witness
from raytrain_app.data.user_code.generators import LAYOUT, Seeds, borrowed_generators, seeds_for
from raytrain_app.errors import JobError

# The shapes are those of the first sample that can be made from this many of a source's rows.
_ROWS_TO_TRY = 16


class _Sample(NamedTuple):
    inputs: Arrays
    masks: Arrays

    def shapes(self) -> dict[str, list[int]]:
        masks = {f"the mask {kind}": list(mask.shape) for kind, mask in self.masks.items()}
        return {name: list(values.shape) for name, values in self.inputs.items()} | masks


class CustomHandler(LayoutHandler[CustomLayout]):
    def __init__(self, layout: CustomLayout, settings: Data) -> None:
        super().__init__(layout, settings)
        self._name = f"{type(layout).__name__}.sample"
        # Every sample must have its shapes, and it stands in for those that cannot be made.
        self._example = _Sample({}, {})
        self._witnesses: list[Witness] = []

    def row_schema(self) -> RowSchema:
        columns = getattr(self.layout, "columns", None)
        if not columns or isinstance(columns, str):
            raise JobError(f"{type(self.layout).__name__} needs `columns`, a tuple of the names that it reads. Add it.")
        return RawSchema(tuple(columns))

    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        examples = [self._first_sample(source, is_held_out) for source in sources for is_held_out in (False, True)]
        self._example = examples[0]
        for example in examples:
            if problem := self._misfit(example):
                raise JobError(f"{problem}. Pad or cut every sample to one shape, in validation too.")
        columns = {}
        for name, values in self._example.inputs.items():
            dtype = np.result_type(*(example.inputs[name].dtype for example in examples))
            columns[name] = Column(shape=values.shape, dtype=as_stored_dtype(np.empty(0, dtype)).dtype.name)
        return Description(spec.model_copy(update={"columns": columns}), sources, notes=())

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        count = len(request.rows)
        inputs = {name: np.empty((count, *column.shape), column.dtype) for name, column in spec.columns.items()}
        masks = {kind: np.empty((count, *mask.shape), bool) for kind, mask in self._example.masks.items()}
        errors = {}
        caller = Caller(self._name, self.timeout_s)
        with borrowed_generators():
            for position, seeds in enumerate(seeds_for(request.read_keys, LAYOUT)):
                row = int(request.rows[position])
                call = self._call(request.source.store, row, seeds, request.is_validation)
                result = caller.call(call, seeds, row_name=f"a row of {request.source.name}", witnesses=self._witnesses)
                sample = self._checked(result, spec)
                if isinstance(sample, str):
                    errors[position] = sample
                    sample = self._example
                for name, values in sample.inputs.items():
                    inputs[name][position] = values
                for kind, mask in sample.masks.items():
                    masks[kind][position] = mask
        errors |= request.errors
        if self.transform.applies_to(request):
            self.transform.run_in_place(request, errors, inputs)
        tokens = {kind: mask.sum(axis=tuple(range(1, mask.ndim)), dtype=np.int64) for kind, mask in masks.items()}
        batch = Batch(inputs=inputs, masks=masks, tokens=tokens, tags=row_tags(request.rows))
        batch.mark_unreadable(errors)
        return batch

    def _first_sample(self, source: PreparedSource, is_validation: bool) -> _Sample:
        failures = []
        row_count = min(source.store.rows, _ROWS_TO_TRY)
        with borrowed_generators():
            for row, seeds in enumerate(seeds_for(np.arange(row_count, dtype=np.uint64), LAYOUT)):
                call = self._call(source.store, row, seeds, is_validation)
                result = Caller(self._name, self.timeout_s).call(call, seeds, row_name=f"{source.name}, row {row}")
                if not isinstance(result, Failure):
                    self._witnesses = [Witness(call, seeds)]
                    return self._as_sample(result)
                failures.append(result)
        first = failures[0]
        raise JobError(f"{source.name}, row 0: {first.message}. It fails on all the first rows.\n{first.traceback}")

    def _call(self, store: Store, row: int, seeds: Seeds, is_validation: bool) -> Callable[[], Any]:
        values = {name: read_value(store, name, row) for name in self.layout.columns}
        return partial(_call_layout, self.layout, values, None if is_validation else seeds.own)

    def _checked(self, result: Any, spec: DataSpec) -> _Sample | str:
        """Returns the sample, or else the text for its `error` tag. A result of the wrong kind stops the run."""
        if isinstance(result, Failure):
            return result.reason
        try:
            sample = self._as_sample(result)
        except JobError as error:
            return fatal(str(error))
        misfit = self._misfit(sample) or self._rounded(sample, spec)
        return fatal(f"{misfit}. Give every sample the same shapes and types.") if misfit else sample

    def _as_sample(self, result: Any) -> _Sample:
        try:
            inputs, masks = result
            arrays = {name: np.asarray(each) for name, each in inputs.items()}
            sample = _Sample(arrays, {kind: np.asarray(mask) > 0 for kind, mask in masks.items()})
        except (TypeError, ValueError, AttributeError):
            raise JobError(f"{self._name} must return two dicts of arrays: the inputs, and the masks.") from None
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise JobError(f"{self._name} returned {array.dtype} for {name}, which must hold real numbers.")
        return sample

    def _misfit(self, sample: _Sample) -> str:
        shapes = sample.shapes()
        usual = self._example.shapes()
        for name in {**usual, **shapes}:
            if shapes.get(name) != usual.get(name):
                return f"{self._name} gave {name} the shape {shapes.get(name)}, and {usual.get(name)} in the first row"
        return ""

    def _rounded(self, sample: _Sample, spec: DataSpec) -> str:
        for name, values in sample.inputs.items():
            dtype = spec.columns[name].dtype
            if dtype != "float32" and not np.array_equal(values, values.astype(dtype)):
                return f"{self._name} gave {name} as {values.dtype}, and as {dtype} in the first row"
        return ""


def _call_layout(layout: CustomLayout, row: dict[str, Any], seed: int | None) -> Any:
    # Each try gets a fresh copy, because one that failed may have changed its own.
    return layout.sample(copy.deepcopy(row), None if seed is None else np.random.default_rng(seed))
