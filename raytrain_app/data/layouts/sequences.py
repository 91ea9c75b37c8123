"""The handler of the `Sequences` layout."""

from collections.abc import Sequence
from contextlib import suppress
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
from raytrain_app.data.read_checks import packing_errors, token_errors
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.store import RAGGED
from raytrain_app.data.user_code.sequences import transform_sequences
from raytrain_app.errors import JobError
from raytrain_app.integrations import tokenizer_files
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER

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
        has_unseen_rows = any(source.is_sample for source in sources)
        # Text in bytes always holds the highest id, which ends each row.
        is_open = not (self.layout.vocabulary or earlier.spec.vocabulary or self.layout.tokenizer == BYTE_TOKENIZER)
        if has_unseen_rows and is_open:
            # Rows of ids need no tokenizer that can be loaded.
            with suppress(JobError):
                vocabulary = max(vocabulary, 1 + max(tokenizer_files.vocabulary(self.layout.tokenizer).values()))
        spec = spec.model_copy(update={"columns": sequence_columns(sources), "vocabulary": vocabulary})
        return Description(spec, sources, notes=())

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        batch = collate_sequences(request.source.store, request.rows, spec, context_length=self.layout.longest)
        is_in_place = request.source.in_place is not None
        is_transformed = self.transform.applies_to(request)
        if is_in_place:
            request = replace(request, errors=packing_errors(request, spec) | dict(request.errors))
        if is_transformed:
            batch = transform_sequences(self.transform, request, batch, self.layout, spec)
        if is_in_place or is_transformed:
            batch.mark_unreadable(request.errors)
            batch.mark_unreadable(token_errors(batch, self.layout, spec))
        return batch
