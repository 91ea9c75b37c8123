"""All of a job's sources, described by one `DataSpec` and loaded as one dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.read_errors import fatal
from raytrain_app.core.read_watch import ReadWatch
from raytrain_app.core.spec import DataSpec
from raytrain_app.data.layouts.handler import EarlierData, LayoutHandler
from raytrain_app.data.plan import SampleIndices
from raytrain_app.data.screened_reads import ScreenedRead
from raytrain_app.data.source import Part, PreparedSource, RowRequest


class Mixture:
    """The prepared sources of a job. `spec` describes them to the task, and `load` builds batches from them."""

    def __init__(
        self,
        sources: Sequence[PreparedSource],
        handler: LayoutHandler[Any],
        earlier_spec: DataSpec | None = None,
        is_new_run: bool = False,
    ) -> None:
        """Weights trained with `earlier_spec` stay valid, because its embodiments keep their order and normalisation.

        Its robots keep all that the weights learnt. Only in a new run do they take on the new data's cameras, rate and
        angles.
        """
        self.handler = handler
        self.layout = handler.layout
        self.watch = ReadWatch()
        earlier = EarlierData(earlier_spec or DataSpec(sources=[], embodiments=[]), is_new_run)
        stored_sources = [source.stored_rows() for source in sources]
        description = handler.describe(stored_sources, _names_and_labels(sources, earlier.spec), earlier)
        self.spec = description.spec
        # These come from describing the sources together. Each source holds the notes from its own reading.
        self.notes = list(description.notes)
        self.sources = [
            replace(described, training=source.training, validation=source.validation, in_place=source.in_place)
            for source, described in zip(sources, description.sources, strict=True)
        ]
        self.shuffles = {position: source.shuffle for position, source in enumerate(sources) if source.shuffle}

        # Each store numbers its own instructions. These arrays map those codes to positions in `spec.texts`.
        id_by_text = {text: text_id for text_id, text in enumerate(self.spec.texts)}
        self._text_ids = [np.array([id_by_text[text] for text in source.texts], int) for source in sources]

    def download(self, timeout_s: float) -> None:
        """Copies to this node the stores that are in object storage. It waits `timeout_s` for an outage to end."""
        for source in self.sources:
            for store in (source.store, *source.cameras.values()):
                store.download(timeout_s)

    def load(self, indices: SampleIndices, is_validation: bool, last_step: int = 0) -> Batch:
        """Returns the samples in the order of `indices`, from the validation rows or else from the training rows.

        If the process dies here, the rows stay suspects until the run has taken `last_step`.
        """
        # With no samples, the first source still gives an empty batch that has every column.
        source_ids = np.unique(indices.source).tolist() or [0]
        batches = []
        batch_positions = []
        for source_id in source_ids:
            selected = np.flatnonzero(indices.source == source_id)
            batches.append(self._load_from_source(source_id, indices.take(selected), is_validation, last_step))
            batch_positions.append(selected)
        return _join_in_order(batches, batch_positions)

    def _load_from_source(self, source_id: int, indices: SampleIndices, is_validation: bool, last_step: int) -> Batch:
        source = self.sources[source_id]
        subset = source.validation if is_validation else source.training
        rows = subset.rows(indices.position)
        request = RowRequest(
            source, rows, noise_keys=indices.key, read_keys=indices.read_keys(rows), is_validation=is_validation
        )
        read = ScreenedRead(request, source_id, self._read, self.watch, last_step)
        batch = read.run(embodiment_id=self.spec.embodiments.index(source.labels("embodiment")[0]))
        batch.tags["source"] = indices.source
        if "text" in batch.tags:
            batch.tags["text"] = self._text_ids[source_id][batch.tags["text"]]
        return batch

    def _read(self, request: RowRequest) -> Batch:
        if request.source.in_place is None or not len(request.rows):
            return self.collate(request)
        batches = []
        batch_positions = []
        for part in request.source.in_place.parts(request):
            batches.append(self._collate_part(request, part))
            batch_positions.append(part.selected)
        return _join_in_order(batches, batch_positions)

    def _collate_part(self, request: RowRequest, part: Part) -> Batch:
        part_request = RowRequest(
            replace(request.source, store=part.store, cameras=part.cameras),
            part.rows,
            noise_keys=request.noise_keys[part.selected],
            read_keys=request.read_keys[part.selected],
            is_validation=request.is_validation,
            errors=part.errors,
        )
        batch = self.collate(part_request)
        if "#index" not in part.store.columns:
            # A table's rows are numbered through the whole source.
            batch.tags["index"] = request.rows[part.selected]
        return batch

    def collate(self, request: RowRequest) -> Batch:
        """Returns the samples at the request's rows of its source's `store`."""
        batch = self.handler.collate(request, self.spec)
        batch.tags["key"] = request.noise_keys
        batch.mark_unreadable(request.errors)
        _add_label_ids(batch, request, "embodiment", names=self.spec.embodiments)
        # A policy's samples already have a mode, which was drawn at random.
        if "mode" not in batch.tags:
            _add_label_ids(batch, request, "mode", names=self.spec.modes)
        return batch


def _names_and_labels(sources: Sequence[PreparedSource], earlier_spec: DataSpec) -> DataSpec:
    """Returns the part of a spec that is the same in every layout."""
    embodiments = [label for source in sources for label in source.labels("embodiment")]
    return DataSpec(
        sources=[source.name for source in sources],
        embodiments=_unique([*earlier_spec.embodiments, *embodiments]),
        modes=_unique(mode for source in sources for mode in source.labels("mode") if mode),
        texts=_unique(text for source in sources for text in source.texts),
        robots=earlier_spec.robots,
    )


def _join_in_order(batches: Sequence[Batch], positions: Sequence[np.ndarray]) -> Batch:
    """`positions` says where each batch's samples belong, and rises within a batch."""
    if len(batches) == 1:
        return batches[0]
    joined = Batch.join(batches)
    all_positions = np.concatenate(positions)
    return joined if (np.diff(all_positions) > 0).all() else joined.take(np.argsort(all_positions))


def _add_label_ids(batch: Batch, request: RowRequest, tag: str, names: list[str]) -> None:
    """Tags each sample with its `embodiment` or `mode` as a position in `names`, or with -1 if the row has none."""
    labels = request.source.labels(tag)
    stored_codes = request.source.store.arrays.get(f"#{tag}")
    # A store without this column has a single label for all its rows.
    codes = np.zeros(len(request.rows), np.int64) if stored_codes is None else stored_codes[request.rows]
    batch.tags[tag] = np.array([names.index(label) if label in names else -1 for label in labels])[codes]
    for code, label in enumerate(labels):
        if label and label not in names:
            message = (
                f"its {tag} is {label}, and no row that was examined before training has that one. Give such rows a "
                "source of their own, or set `cache: true`."
            )
            batch.mark_unreadable(dict.fromkeys(np.flatnonzero(codes == code).tolist(), fatal(message)))


def _unique(names: Iterable[str]) -> list[str]:
    """Returns the distinct names, in the order of their first appearance."""
    return list(dict.fromkeys(names))
