"""One source of a job, after its rows have been stored and split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from raytrain_app.core.notes import Note
from raytrain_app.data.cache import StoredRows
from raytrain_app.data.formats.records import NamedClasses
from raytrain_app.data.plan import Shuffle
from raytrain_app.data.split import Split, Subset, hold_out_all, split_episodes, split_rows
from raytrain_app.data.store import Store
from raytrain_app.data.stored_images import stored_images

# Labels are counted this many rows at a time, so that memory stays bounded.
_ROWS_PER_SCAN = 1 << 20


@dataclass(frozen=True)
class RowRequest:
    """Some samples of one source. Each array has one element for each sample."""

    source: "PreparedSource"
    rows: np.ndarray
    # These seed the task's noise, and depend on the sample's place in its step.
    noise_keys: np.ndarray
    # These seed all randomness in the reading, and depend on the seed, the source, the row and the epoch.
    read_keys: np.ndarray
    is_validation: bool
    # This says why samples could not be read, by their position. Their rows are only placeholders.
    errors: Mapping[int, str] = field(default_factory=dict)


class Part(NamedTuple):
    """Some samples of a request, with a store that holds their rows."""

    # These are the samples' positions in the request, in rising order.
    selected: np.ndarray
    store: Store
    # These are the samples' rows in `store`.
    rows: np.ndarray
    cameras: Mapping[str, Store]
    # This says why samples could not be read, by their position in `rows`. Any sound row stands in for those.
    errors: Mapping[int, str]


class InPlaceRows(Protocol):
    """The rows of a source that is never stored whole. The object is pickled to every process that loads batches."""

    @property
    def content(self) -> str:
        """Describes the rows, in words that change if they do. A run resumes only on the same words."""

    @property
    def sample(self) -> Split:
        """The training and validation rows of the source's `store`, which holds only enough rows to describe it."""

    def parts(self, request: RowRequest) -> Iterator[Part]:
        """Reads the request's rows. Each part's store stays readable until the next part is asked for."""


@dataclass(frozen=True)
class PreparedSource:
    """A source's store and its split. The fields from `cameras` on apply only to a robot's data."""

    name: str
    # The embodiment of the rows that do not name one themselves.
    embodiment: str
    store: Store
    training: Subset
    validation: Subset
    # What was noticed while the source was read. The notes do not name the source.
    notes: Sequence[Note] = ()
    # These columns of a table were decoded from images, to values from -1 to 1.
    picture_columns: Sequence[str] = ()
    # The source declares these names for the class ids in its columns.
    class_names: Sequence[NamedClasses] = ()
    # With this, `store` and `cameras` hold only a sample of the rows, while the two subsets still cover all of them.
    in_place: InPlaceRows | None = None
    # Without this, all the training rows are shuffled together.
    shuffle: Shuffle | None = None
    # This is true in the result of `stored_rows` for such a source, whose rows then have other numbers.
    is_sample: bool = False
    # This is false if rows outside the sample may hold higher class ids or token ids.
    has_highest_ids: bool = True
    # Each camera has a store of its own, with one frame for each row of `store`.
    cameras: Mapping[str, Store] = field(default_factory=dict)
    # These cameras hold depth or other measurements, which their stores have lost.
    depth_cameras: Sequence[str] = ()
    # This has each camera's height and width, if the dataset declares them.
    frame_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # These are the columns that make up the state, with their widths, if the dataset declares those.
    state_columns: Sequence[tuple[str, int]] = ()
    # This is false if the source's weight is 0, so that no model sees its training rows.
    is_sampled: bool = True
    # The instructions. The store's `#text` column holds positions in this list.
    texts: Sequence[str] = ()
    # The number of frames from one step of a chunk to the next.
    stride: int = 1
    # The number of steps in a second, if the dataset declares its frame rate.
    hz: float | None = None
    # The action dimensions to learn as differences from the state. None means that they are chosen from the data.
    relative: Sequence[int] | None = None
    # The keys of the next three fields are `state` and `action`.
    # The dimensions that are angles. None means that they are found from the data.
    angles: Mapping[str, Sequence[int]] | None = None
    # The name of each dimension, for the vectors that the dataset names.
    names: Mapping[str, list[str]] = field(default_factory=dict)
    # The store's position of each dimension, for the vectors that it has in another order than the embodiment.
    # `relative`, `angles` and `names` are in the embodiment's order.
    orders: Mapping[str, list[int]] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, rows: StoredRows, name: str, embodiment: str, validation_fraction: float) -> "PreparedSource":
        """Splits the store's rows. If they belong to episodes, each episode stays together."""
        store = rows.store
        if validation_fraction == 1:
            split = hold_out_all(store.rows)
        elif "#episode" in store.columns:
            split = split_episodes(store.episode_starts, validation_fraction)
        else:
            split = split_rows(store.rows, validation_fraction)
        return cls(
            name=name,
            embodiment=embodiment,
            store=store,
            training=split.training,
            validation=split.validation,
            notes=[finding.to_note() for finding in rows.findings],
            picture_columns=rows.picture_columns,
            class_names=rows.class_names,
        )

    @property
    def content(self) -> str:
        """Describes the rows for the run's identity."""
        if self.in_place is not None:
            return self.in_place.content
        # Runs that began on decoded images are told from the others by these words.
        rows = "rows of encoded images" if stored_images(self.store) else "rows"
        return f"{self.store.rows} {rows} with checksum {self.store.location.name[:12]}"

    def stored_rows(self) -> "PreparedSource":
        """Returns the source as far as `store` holds it, for code that looks at its rows before training."""
        if self.in_place is None:
            return self
        sample = self.in_place.sample
        return replace(self, training=sample.training, validation=sample.validation, in_place=None, is_sample=True)

    def read(self, vector: str, rows: np.ndarray | slice) -> np.ndarray:
        """Returns a robot's `state` or `action` at these rows, in the embodiment's order of dimensions."""
        values = self.store.arrays[vector][rows]
        order = self.orders.get(vector)
        return values if order is None else np.take(values, order, axis=-1)

    def width(self, vector: str) -> int:
        return self.store.columns[vector].shape[0]

    def labels(self, tag: str) -> list[str]:
        """Returns the `embodiment` or `mode` for which each of the store's codes stands. No mode is an empty string."""
        default = self.embodiment if tag == "embodiment" else ""
        stored_labels = self.store.labels.get(f"#{tag}", [""])
        return [label or default for label in stored_labels]

    def label_counts(self, tag: str) -> Counter[str]:
        """Returns how many training rows have each `embodiment` or `mode`."""
        labels = self.labels(tag)
        total_rows = len(self.training)
        if len(labels) == 1:
            return Counter({labels[0]: total_rows})

        if self.in_place is not None:
            sampled_counts = self.stored_rows().label_counts(tag)
            rows_per_sampled_row = total_rows / max(1, sampled_counts.total())
            return Counter({label: round(count * rows_per_sampled_row) for label, count in sampled_counts.items()})

        rows_by_code = np.zeros(len(labels), np.int64)
        for start in range(0, total_rows, _ROWS_PER_SCAN):
            stop = min(start + _ROWS_PER_SCAN, total_rows)
            rows = self.training.rows(np.arange(start, stop))
            rows_by_code += np.bincount(self.store.arrays[f"#{tag}"][rows], minlength=len(labels))
        # Two codes have the same label if some rows name the embodiment that the others get by default.
        rows_by_label: Counter[str] = Counter()
        for label, count in zip(labels, rows_by_code.tolist(), strict=True):
            rows_by_label[label] += count
        return rows_by_label
