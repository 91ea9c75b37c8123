"""All of a job's sources, described by one `DataSpec` and loaded as one dataset."""

from collections.abc import Iterable, Sequence

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Chunks, DataSpec, Layout, Robot, Sequences
from raytrain_app.data.classes import describe_classes
from raytrain_app.data.collate import collate_table
from raytrain_app.data.collate_sequences import check_has_targets, collate_sequences
from raytrain_app.data.columns import chunk_columns, mixed_range_notes, sequence_columns, table_columns
from raytrain_app.data.plan import SampleIndices
from raytrain_app.data.robot.cameras import describe_bad_frames
from raytrain_app.data.robot.chunks import collate_chunks
from raytrain_app.data.robot.comparison import out_of_range_notes
from raytrain_app.data.robot.pooling import align_sources, check_widths, similar_name_warnings
from raytrain_app.data.robot.statistics import describe_robot, keep_robot
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import RAGGED


class Mixture:
    """The prepared sources of a job. `spec` describes them to the task, and `load` builds batches from them."""

    def __init__(
        self,
        sources: Sequence[PreparedSource],
        layout: Layout,
        earlier_spec: DataSpec | None = None,
        adapt_robots: bool = False,
    ) -> None:
        """Weights trained with `earlier_spec` stay valid, because its embodiments keep their order and normalisation.

        Its robots keep all that the weights learnt, unless `adapt_robots` lets them take on the new data's cameras,
        rate and angles.
        """
        self.sources = list(sources)
        self.layout = layout
        # These come from describing the sources together. Each source holds the notes from its own reading.
        self.notes: list[Note] = []
        self.spec = self._build_spec(earlier_spec, adapt_robots)

        # Each store numbers its own instructions. These arrays map those codes to positions in `spec.texts`.
        id_by_text = {text: text_id for text_id, text in enumerate(self.spec.texts)}
        self._text_ids = [np.array([id_by_text[text] for text in source.texts], int) for source in sources]

    def load(self, indices: SampleIndices, is_validation: bool) -> Batch:
        """Returns the samples in the order of `indices`, from the validation rows or else from the training rows."""
        # With no samples, the first source still gives an empty batch that has every column.
        source_ids = np.unique(indices.source).tolist() or [0]
        batches = []
        batch_positions = []
        for source_id in source_ids:
            selected = np.flatnonzero(indices.source == source_id)
            batches.append(self._load_from_source(source_id, indices.take(selected), is_validation))
            batch_positions.append(selected)
        if len(batches) == 1:
            return batches[0]
        original_order = np.argsort(np.concatenate(batch_positions))
        return Batch.join(batches).take(original_order)

    def _load_from_source(self, source_id: int, indices: SampleIndices, is_validation: bool) -> Batch:
        source = self.sources[source_id]
        subset = source.validation if is_validation else source.training
        rows = subset.rows(indices.position)
        if isinstance(self.layout, Chunks):
            batch = collate_chunks(
                source, rows, keys=indices.key, layout=self.layout, spec=self.spec, is_validation=is_validation
            )
            batch.tags["text"] = self._text_ids[source_id][batch.tags["text"]]
        elif isinstance(self.layout, Sequences):
            batch = collate_sequences(source.store, rows, self.spec, context_length=self.layout.longest)
        else:
            batch = collate_table(source.store, rows, self.layout, self.spec)
        batch.tags["source"] = indices.source
        batch.tags["key"] = indices.key
        batch.tags["embodiment"] = _label_ids(source, rows, "embodiment", names=self.spec.embodiments)
        # A policy's samples already have a mode, which was drawn at random.
        if "mode" not in batch.tags:
            batch.tags["mode"] = _label_ids(source, rows, "mode", names=self.spec.modes)
        return batch

    def _build_spec(self, earlier_spec: DataSpec | None, adapt_robots: bool) -> DataSpec:
        earlier_spec = earlier_spec or DataSpec(sources=[], embodiments=[])
        embodiments = self._labels("embodiment")
        modes = [mode for mode in self._labels("mode") if mode]
        robots = dict(earlier_spec.robots)
        vocabulary = 0
        if isinstance(self.layout, Chunks):
            for name in embodiments:
                robots[name] = self._describe_robot(
                    name, self.layout, earlier_robot=robots.get(name), adapt_robots=adapt_robots
                )
            self._warn_of_bad_frames()
            self.notes += map(Note, similar_name_warnings(embodiments))
            modes = list(self.layout.modes)
            columns = chunk_columns(self.layout, list(robots.values()))
        elif isinstance(self.layout, Sequences):
            check_has_targets(self.sources)
            columns = sequence_columns(self.sources)
            vocabulary = max(1 + self._max_token_id(), earlier_spec.vocabulary)
        else:
            columns = table_columns(self.sources, self.layout)
            self.notes += mixed_range_notes(self.sources)
        return DataSpec(
            sources=[source.name for source in self.sources],
            embodiments=_unique([*earlier_spec.embodiments, *embodiments]),
            modes=modes,
            texts=_unique(text for source in self.sources for text in source.texts),
            columns=columns,
            robots=robots,
            vocabulary=vocabulary,
            upright_cameras=any(source.cameras for source in self.sources),
            picture_columns=_unique(name for source in self.sources for name in source.picture_columns),
            classes=describe_classes(self.sources, self.layout, earlier_spec, self.notes),
        )

    def _labels(self, tag: str) -> list[str]:
        """Returns every `embodiment` or every `mode` that the sources name."""
        return _unique(label for source in self.sources for label in source.labels(tag))

    def _describe_robot(self, name: str, layout: Chunks, earlier_robot: Robot | None, adapt_robots: bool) -> Robot:
        """Describes one embodiment, after putting its sources' dimensions in one order."""
        sources = [source for source in self.sources if source.embodiment == name]
        check_widths(name, sources, earlier_robot)
        sources = align_sources(name, sources, earlier_robot, is_new_run=adapt_robots, notes=self.notes)
        aligned_by_name = {source.name: source for source in sources}
        self.sources = [aligned_by_name.get(source.name, source) for source in self.sources]
        if earlier_robot is not None and not adapt_robots:
            robot = keep_robot(name, sources, earlier_robot, notes=self.notes)
        else:
            robot = describe_robot(name, sources, layout, earlier_robot=earlier_robot, notes=self.notes)
        self.notes += out_of_range_notes(sources, robot)
        return robot

    def _warn(self, text: str) -> None:
        self.notes.append(Note(text))

    def _warn_of_bad_frames(self) -> None:
        for source in self.sources:
            for camera, store in source.cameras.items():
                for problem in describe_bad_frames(store):
                    self._warn(f"{source.name}, {camera}: {problem}.")

    def _max_token_id(self) -> int:
        names = ("input_ids" + RAGGED, "shift_labels" + RAGGED)
        return max(source.store.max_value(name) for source in self.sources for name in names)


def _label_ids(source: PreparedSource, rows: np.ndarray, tag: str, names: list[str]) -> np.ndarray:
    """Returns each row's `embodiment` or `mode` as a position in `names`, or -1 if the row has none."""
    id_by_code = np.array([names.index(label) if label else -1 for label in source.labels(tag)])
    codes = source.store.arrays.get(f"#{tag}")
    if codes is None:
        # A store without this column has a single label for all its rows.
        return np.full(len(rows), id_by_code[0])
    return id_by_code[codes[rows]]


def _unique(names: Iterable[str]) -> list[str]:
    """Returns the distinct names, in the order of their first appearance."""
    return list(dict.fromkeys(names))
