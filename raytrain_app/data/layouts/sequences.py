"""The handler of the `Sequences` layout."""

from collections.abc import Sequence

from raytrain_app.core.batch import Batch
from raytrain_app.core.spec import DataSpec, Sequences
from raytrain_app.data.collate_sequences import check_has_targets, collate_sequences
from raytrain_app.data.columns import sequence_columns
from raytrain_app.data.layouts.handler import Description, EarlierData, LayoutHandler
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.store import RAGGED

_ID_COLUMNS = ("input_ids" + RAGGED, "shift_labels" + RAGGED)


class SequenceHandler(LayoutHandler[Sequences]):
    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        check_has_targets(sources)
        max_token_id = max(source.store.max_value(name) for source in sources for name in _ID_COLUMNS)
        vocabulary = max(1 + max_token_id, earlier.spec.vocabulary)
        spec = spec.model_copy(update={"columns": sequence_columns(sources), "vocabulary": vocabulary})
        return Description(spec, sources, notes=())

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        return collate_sequences(request.source.store, request.rows, spec, context_length=self.layout.longest)
