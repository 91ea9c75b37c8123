"""What the data pipeline hands to the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """Samples along the first axis of every array.

    inputs   what the task reads, by name
    masks    per token kind, which elements count; a kind without a mask counts them all
    tokens   per token kind, how many elements count in each sample
    tags     `source`, `embodiment` and `mode` as positions in the DataSpec; `index`, `episode` and `frame`
             (-1 where there are none) to name a sample; `key`, from which its noise is drawn
    lengths  for each ragged array, as `inputs/NAME` or `masks/KIND`, how much of its second axis is not padding
    """

    inputs: Arrays
    masks: Arrays
    tokens: Arrays
    tags: Arrays
    lengths: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tags["key"])

    def take(self, rows: np.ndarray | slice) -> "Batch":
        """Ragged arrays are cut to the longest of these rows, so a long sample costs only its own micro-batch."""
        width = {column: int(lengths[rows].max(initial=1)) for column, lengths in self.lengths.items()}
        columns = self.to_columns().items()
        return Batch.from_columns(
            {c: values[rows, : width[c]] if c in width else values[rows] for c, values in columns}
        )

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        parts = [batch.to_columns() for batch in batches]
        for column in batches[0].lengths:
            width = max(part[column].shape[1] for part in parts)
            for part in parts:
                part[column] = np.pad(part[column], ((0, 0), (0, width - part[column].shape[1])))
        return Batch.from_columns({column: np.concatenate([part[column] for part in parts]) for column in parts[0]})

    def to_columns(self) -> Arrays:
        return {f"{group}/{name}": values for group, arrays in vars(self).items() for name, values in arrays.items()}

    @staticmethod
    def from_columns(columns: Mapping[str, np.ndarray]) -> "Batch":
        batch = Batch({}, {}, {}, {})
        for column, values in columns.items():
            group, _, name = column.partition("/")
            getattr(batch, group)[name] = values
        return batch


def pad_last_axis(values: np.ndarray, width: int) -> np.ndarray:
    """With zeros at the end of the last axis."""
    if values.shape[-1] == width:
        return values
    wide = np.zeros((*values.shape[:-1], width), values.dtype)
    wide[..., : values.shape[-1]] = values
    return wide
