"""What the data pipeline hands to the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]
_GROUPS = ("inputs", "masks", "tokens", "tags")


@dataclass(frozen=True)
class Batch:
    """Samples along the first axis of every array.

    inputs  what the task reads, by name
    masks   per token kind, which elements count; a kind without a mask counts them all
    tokens  per token kind, how many elements count in each sample
    tags    `source`, `embodiment` and `mode` as positions in the DataSpec; `index`, `episode` and `frame`
            (-1 where there are none) to name a sample; `key`, from which its noise is drawn
    """

    inputs: Arrays
    masks: Arrays
    tokens: Arrays
    tags: Arrays

    def __len__(self) -> int:
        return len(self.tags["key"])

    def take(self, rows: np.ndarray | slice) -> "Batch":
        return self._map(lambda group, name, values: values[rows])

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        return batches[0]._map(lambda group, name, _: np.concatenate([getattr(b, group)[name] for b in batches]))

    def to_columns(self) -> Arrays:
        return {f"{group}/{name}": values for group in _GROUPS for name, values in getattr(self, group).items()}

    @staticmethod
    def from_columns(columns: Mapping[str, np.ndarray]) -> "Batch":
        batch = Batch({}, {}, {}, {})
        for column, values in columns.items():
            group, _, name = column.partition("/")
            getattr(batch, group)[name] = values
        return batch

    def _map(self, change: Callable[[str, str, np.ndarray], np.ndarray]) -> "Batch":
        return Batch(*({k: change(group, k, v) for k, v in getattr(self, group).items()} for group in _GROUPS))
