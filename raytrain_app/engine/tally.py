"""One step's losses and counts as a flat vector, which the ranks sum in the step's status all-reduce.

Every rank thus knows the totals of a step before it applies the update, and no statistic dies with a rank.
"""

from collections.abc import Sequence

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import LossSums, Term
from raytrain_app.core.spec import DataSpec

# Each table has a row for each value of a tag. Its first two columns count samples and tokens of all kinds.
_SAMPLES = 0
_TOKENS = 1
_COUNT_COLUMNS = 2


class Tally:
    """Lays out the vector. It holds a table for each of three tags, and then the number of tokens of each kind."""

    def __init__(self, data: DataSpec, terms: Sequence[Term]) -> None:
        self._names = {"embodiment": data.embodiments, "mode": data.modes, "source": data.sources}
        self._loss_columns = slice(_COUNT_COLUMNS, _COUNT_COLUMNS + len(terms))
        self._token_columns = slice(self._loss_columns.stop, self._loss_columns.stop + len(terms))
        self._width = self._token_columns.stop
        self._shapes = {
            "embodiment": (len(data.embodiments), self._width),
            # A sample without a mode has the tag -1, which lands in the extra last row.
            "mode": (len(data.modes) + 1, self._width),
            # There may be thousands of sources, so they have no columns for the terms.
            "source": (len(data.sources), _COUNT_COLUMNS),
        }
        self._term_weights = [term.weight for term in terms]
        self.table_size = sum(rows * columns for rows, columns in self._shapes.values())

    def zeros(self, batch: Batch) -> np.ndarray:
        return np.zeros(self.table_size + len(batch.tokens))

    def count(self, batch: Batch, rows: np.ndarray, *, losses: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Returns the vector for these rows of a shard. `losses` and `tokens` are `[rows, terms]`."""
        tokens_by_kind = np.array([batch.tokens[kind][rows] for kind in sorted(batch.tokens)])
        values = np.ones((len(rows), self._width))
        values[:, _TOKENS] = tokens_by_kind.sum(axis=0)
        values[:, self._loss_columns] = losses
        values[:, self._token_columns] = tokens

        vector = self.zeros(batch)
        for tag, table in self._tables(vector).items():
            np.add.at(table, batch.tags[tag][rows], values[:, : table.shape[1]])
        vector[self.table_size :] = tokens_by_kind.sum(axis=1)
        return vector

    def loss_sums(self, vector: np.ndarray) -> LossSums:
        tables = self._tables(vector)
        sums = self._to_loss_sums(tables["embodiment"])
        if self._names["mode"]:
            sums.modes = self._to_loss_sums(tables["mode"])
        return sums

    def mean_loss(self, vector: np.ndarray) -> float:
        """Returns the step's training loss. It is called for every step, and is faster than going by `loss_sums`."""
        rows, columns = self._shapes["embodiment"]
        totals = vector[: rows * columns].reshape(rows, columns).sum(axis=0).tolist()
        terms = zip(self._term_weights, totals[self._loss_columns], totals[self._token_columns], strict=True)
        return sum(weight * loss_sum / tokens for weight, loss_sum, tokens in terms if weight and tokens)

    def token_counts(self, vector: np.ndarray, batch: Batch) -> dict[str, int]:
        """Returns the number of tokens of each kind. `batch` is any shard of the run, and gives the kinds' names."""
        counts = vector[self.table_size :].tolist()
        return {f"tokens/{kind}": int(count) for kind, count in zip(sorted(batch.tokens), counts, strict=True)}

    def tag_counts(self, vector: np.ndarray) -> dict[str, int]:
        """Returns the numbers of samples and tokens that are not zero, under keys such as `source_samples/NAME`."""
        counts = {}
        for tag, table in self._tables(vector).items():
            for unit, column in (("samples", _SAMPLES), ("tokens", _TOKENS)):
                for name, total in zip(self._names[tag], table[:, column].tolist(), strict=False):
                    if total:
                        counts[f"{tag}_{unit}/{name}"] = int(total)
        return counts

    def _tables(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Returns views of the vector."""
        tables = {}
        start = 0
        for tag, (rows, columns) in self._shapes.items():
            end = start + rows * columns
            tables[tag] = vector[start:end].reshape(rows, columns)
            start = end
        return tables

    def _to_loss_sums(self, table: np.ndarray) -> LossSums:
        return LossSums(table[:, _SAMPLES], losses=table[:, self._loss_columns], tokens=table[:, self._token_columns])
