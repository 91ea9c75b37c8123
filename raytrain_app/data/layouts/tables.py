"""The handler of the `Table` layout."""

from collections.abc import Sequence

import numpy as np

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.spec import Column, DataSpec, Table
from raytrain_app.data.class_names import ClassNamer, translate_labels
from raytrain_app.data.classes import describe_classes
from raytrain_app.data.collate import collate_table
from raytrain_app.data.columns import check_mask_shapes, mixed_range_notes, table_columns
from raytrain_app.data.formats.schemas import DenseSchema, RowSchema
from raytrain_app.data.layouts.handler import Description, EarlierData, LayoutHandler
from raytrain_app.data.read_checks import label_errors, narrowing_errors
from raytrain_app.data.released_images import ReadAgainFn, with_trained_image_layout
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.table_columns import describe_images
from raytrain_app.data.table_rows import read_table_rows


class TableHandler(LayoutHandler[Table]):
    def row_schema(self) -> RowSchema:
        return DenseSchema(self.layout)

    def for_earlier_weights(
        self, sources: list[PreparedSource], earlier_spec: DataSpec, read_again: ReadAgainFn
    ) -> list[PreparedSource]:
        return with_trained_image_layout(sources, self.layout, earlier_spec, read_again)

    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        images = describe_images(sources, self.layout, self.settings, earlier.spec)
        columns = table_columns(images.columns_by_source, self.layout)
        notes = [*mixed_range_notes(images.columns_by_source), *images.notes]
        picture_columns = list(dict.fromkeys(name for source in sources for name in source.picture_columns))
        namer = ClassNamer(sources, self.layout, self.settings, earlier.spec, earlier.is_new_run, notes)
        class_names = namer.names_by_column(columns)
        # A store numbers text labels in 32 bits.
        columns |= {name: Column(shape=(), dtype="int64") for name in class_names if columns[name].dtype == "int32"}
        classes = describe_classes(sources, self.layout, earlier.spec, notes, class_names)
        spec = spec.model_copy(update={"class_names": class_names})
        spec = spec.model_copy(update={"columns": columns, "picture_columns": picture_columns, "classes": classes})
        spec = spec.model_copy(update={"pixel_columns": images.pixel_columns, "resize": images.resize})
        return Description(spec, sources, notes)

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        rows = read_table_rows(request, spec, self.layout, self.settings.augment)
        errors = rows.errors | translate_labels(rows.inputs, request.source, spec)
        is_in_place = request.source.in_place is not None
        if is_in_place:
            errors = narrowing_errors(request, spec) | errors
        errors |= request.errors
        is_transformed = self.transform.applies_to(request)
        if is_transformed:
            added_masks = self._added_masks(len(request.rows), spec)
            self.transform.run_in_place(request, errors, rows.inputs, defaults=added_masks)
            rows.inputs.update(added_masks)
        batch = collate_table(rows.inputs, request.rows, self.layout, rows.unpadded)
        batch.mark_unreadable(errors)
        if is_in_place or is_transformed:
            batch.mark_unreadable(label_errors(batch, self.layout, spec))
        return batch

    def _added_masks(self, row_count: int, spec: DataSpec) -> Arrays:
        """Returns the masks that the transform adds, as they are for a sample to which it adds none."""
        mask_names = {tokens.mask for tokens in self.layout.tokens.values()}
        shapes = {name: shape for name, shape in self.transform.added_shapes.items() if name in mask_names}
        if shapes:
            columns = {name: Column(shape=shape, dtype="float32") for name, shape in shapes.items()}
            check_mask_shapes(spec.columns | columns, self.layout)
        return {name: np.ones((row_count, *shape), np.float32) for name, shape in shapes.items()}
