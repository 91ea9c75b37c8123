"""The handler of the `Sequences` layout."""

from collections.abc import Sequence
from dataclasses import replace

from raytrain_app.config.data import Source
from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import correction
from raytrain_app.core.spec import DataSpec, Sequences
from raytrain_app.data.cache import CacheEntry
from raytrain_app.data.collate_sequences import check_has_targets, collate_sequences
from raytrain_app.data.columns import sequence_columns
from raytrain_app.data.formats.reader import Reader
from raytrain_app.data.formats.schemas import RowSchema, SequenceSchema
from raytrain_app.data.formats.sequences.corrections import NOT_BYTES
from raytrain_app.data.layouts.handler import Description, EarlierData, LayoutHandler
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.store import RAGGED

_ID_COLUMNS = ("input_ids" + RAGGED, "shift_labels" + RAGGED)


class SequenceHandler(LayoutHandler[Sequences]):
    def row_schema(self) -> RowSchema:
        return SequenceSchema(self.layout)

    def complete_source(
        self, prepared: PreparedSource, source: Source, reader: Reader, entry: CacheEntry
    ) -> PreparedSource:
        """The release of format version 1 went on using its cached ids after their tokenizer had changed."""
        if any(note.is_correction and note.text != NOT_BYTES for note in prepared.notes):
            return prepared
        settings = {name: getattr(self.layout, name) for name in ("tokenizer", "vocabulary", "longest", "truncate")}
        if entry.store_name_in_version_1(settings) in (None, prepared.store.location.name):
            return prepared
        note = correction("Its text gets the ids of the tokenizer as it is today, in place of those that were cached.")
        return replace(prepared, notes=[*prepared.notes, note])

    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        check_has_targets(sources)
        max_token_id = max(source.store.max_value(name) for source in sources for name in _ID_COLUMNS)
        vocabulary = max(1 + max_token_id, earlier.spec.vocabulary)
        spec = spec.model_copy(update={"columns": sequence_columns(sources), "vocabulary": vocabulary})
        return Description(spec, sources, notes=())

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        return collate_sequences(request.source.store, request.rows, spec, context_length=self.layout.longest)
