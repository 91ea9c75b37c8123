"""The handler of a user's own layout."""

from collections.abc import Sequence
from typing import NamedTuple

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

    def row_schema(self) -> RowSchema:
        columns = getattr(self.layout, "columns", None)
        if not columns or isinstance(columns, str):
            raise JobError(f"{type(self.layout).__name__} needs `columns`, a tuple of the names that it reads. Add it.")
        return RawSchema(tuple(columns))

    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        examples = [self._first_sample(source, key) for source in sources for key in (0, None)]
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
        for position, (row, key) in enumerate(zip(request.rows.tolist(), request.read_keys.tolist(), strict=True)):
            try:
                sample = self._sample(request.source.store, row, key=None if request.is_validation else key)
                misfit = self._misfit(sample) or self._rounded(sample, spec)
                problem = misfit and fatal(f"{misfit}. Give every sample the same shapes and types.")
            except _SampleError as error:
                problem = str(error)
            if problem:
                errors[position] = problem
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

    def _first_sample(self, source: PreparedSource, key: int | None) -> _Sample:
        errors = []
        for row in range(min(source.store.rows, _ROWS_TO_TRY)):
            try:
                return self._sample(source.store, row, key)
            except _SampleError as error:
                errors.append(error)
        raise JobError(f"{source.name}, row 0: {errors[0]}. It fails for all the first rows. Fix it.") from errors[0]

    def _sample(self, store: Store, row: int, key: int | None) -> _Sample:
        values = {name: read_value(store, name, row) for name in self.layout.columns}
        try:
            result = self.layout.sample(values, None if key is None else np.random.default_rng(key))
        except (MemoryError, ConnectionError):
            # These are not the row's fault.
            raise
        except Exception as error:
            raise _SampleError(f"{self._name} raised {type(error).__name__}: {error}") from error
        try:
            inputs, masks = result
            arrays = {name: np.asarray(each) for name, each in inputs.items()}
            sample = _Sample(arrays, {kind: np.asarray(mask) > 0 for kind, mask in masks.items()})
        except (TypeError, ValueError, AttributeError):
            raise _SampleError(f"{self._name} must return two dicts of arrays: the inputs, and the masks") from None
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise _SampleError(f"{self._name} returned {array.dtype} for {name}, which must hold real numbers")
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


class _SampleError(Exception):
    """The user's layout cannot make a sample of a row."""
