"""All of a job's sources, ready to be sampled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain_app.batch import Batch
from raytrain_app.data import collate, normalise
from raytrain_app.data.plan import Picks
from raytrain_app.data.split import Part, Scattered, split_episodes, split_rows
from raytrain_app.data.store import RAGGED, Store
from raytrain_app.errors import JobError, listing
from raytrain_app.spec import Chunks, Column, DataSpec, Layout, Robot, Sequences, Table

_SCAN_ROWS = 1 << 20


@dataclass(frozen=True)
class Member:
    name: str
    embodiment: str  # of the rows that name none themselves
    store: Store
    training: Part
    validation: Part

    @classmethod
    def of(cls, name: str, embodiment: str, store: Store, held_out: float) -> "Member":
        if held_out == 1:
            return cls(name, embodiment, store, Scattered(store.rows, 0, 0), Scattered(store.rows, 0, store.rows))
        if "#episode" in store.columns:
            return cls(name, embodiment, store, *split_episodes(store.episode_starts, held_out))
        return cls(name, embodiment, store, *split_rows(store.rows, held_out))

    def labels(self, tag: str) -> list[str]:
        """The names behind this store's codes for `embodiment` or `mode`."""
        default = self.embodiment if tag == "embodiment" else "policy" if "#episode" in self.store.columns else ""
        return [label or default for label in self.store.labels.get(f"#{tag}", [""])]

    def mix(self, tag: str) -> Counter[str]:
        """How many training rows have each `embodiment` or `mode`."""
        labels = self.labels(tag)
        counts = np.array([len(self.training)])
        if len(labels) > 1:
            counts = np.zeros(len(labels), np.int64)
            for first in range(0, len(self.training), _SCAN_ROWS):
                rows = self.training.rows(np.arange(first, min(first + _SCAN_ROWS, len(self.training))))
                counts += np.bincount(self.store.arrays[f"#{tag}"][rows], minlength=len(labels))
        mix: Counter[str] = Counter()
        for label, count in zip(labels, counts.tolist(), strict=True):
            mix[label] += count
        return mix


class Corpus:
    def __init__(self, members: Sequence[Member], layout: Layout, earlier: DataSpec | None = None) -> None:
        """Weights trained with the `earlier` description stay valid: its order and normalisation are kept."""
        self.members, self._layout = list(members), layout
        self.warnings: list[str] = []
        embodiments = list(dict.fromkeys(label for member in members for label in member.labels("embodiment")))
        present, embodiments = (
            embodiments,
            list(dict.fromkeys([*(earlier.embodiments if earlier else ()), *embodiments])),
        )
        modes = list(dict.fromkeys(label for member in members for label in member.labels("mode") if label))
        robots, vocabulary = {}, 0
        if isinstance(layout, Chunks):
            known = earlier.robots if earlier else {}
            robots = {
                name: self._robot(name, known.get(name)) if name in present else known[name] for name in embodiments
            }
            state = (max(robot.state.width for robot in robots.values()),)
            action = (layout.horizon, max(robot.action.width for robot in robots.values()))
            columns = {"state": Column(shape=state, dtype="float32"), "action": Column(shape=action, dtype="float32")}
        elif isinstance(layout, Sequences):
            columns = self._sequence_columns()
            highest = (
                member.store.highest(name + RAGGED) for member in members for name in ("input_ids", "shift_labels")
            )
            vocabulary = max(1 + max(highest), earlier.vocabulary if earlier else 0)
        else:
            columns = self._common_columns(layout)
        names = [member.name for member in members]
        self.spec = DataSpec(
            sources=names, embodiments=embodiments, modes=modes, columns=columns, robots=robots, vocabulary=vocabulary
        )

    def load(self, picks: Picks, held_out: bool) -> Batch:
        parts, order = [], []
        for position in np.unique(picks.source).tolist() or [0]:
            member, own = self.members[position], np.flatnonzero(picks.source == position)
            rows = (member.validation if held_out else member.training).rows(picks.position[own])
            if isinstance(self._layout, Chunks):
                part = collate.chunks(member.store, rows, self._layout, self.spec.robots[member.embodiment], self.spec)
            elif isinstance(self._layout, Sequences):
                part = collate.sequences(member.store, rows, self.spec)
            else:
                part = collate.table(member.store, rows, self._layout, self.spec)
            part.tags.update(source=picks.source[own], key=picks.key[own])
            for tag, names in (("embodiment", self.spec.embodiments), ("mode", self.spec.modes)):
                ids = np.array([names.index(label) if label else -1 for label in member.labels(tag)])
                codes = member.store.arrays.get(f"#{tag}")
                part.tags[tag] = np.full(len(rows), ids[0]) if codes is None else ids[codes[rows]]
            parts.append(part)
            order.append(own)
        return parts[0] if len(parts) == 1 else Batch.join(parts).take(np.argsort(np.concatenate(order)))

    def _robot(self, name: str, known: Robot | None) -> Robot:
        members = [member for member in self.members if member.embodiment == name]
        if not known and not any(len(member.training) for member in members):
            raise JobError(f"{name} has only validation sources. Add one to train on, or correct their `embodiment`.")
        stride = max(1.0, sum(len(member.training) for member in members) / normalise.MOST_ROWS)
        samples = [
            member.training.rows(np.arange(0, len(member.training) - 0.5, stride).astype(int)) for member in members
        ]
        fitted = {}
        for vector in ("state", "action"):
            widths = {member.name: member.store.columns[vector].shape[0] for member in members}
            if len(set(widths.values())) > 1:
                raise JobError(
                    f"The sources of the embodiment {name} differ in the width of their {vector}: "
                    f"{listing(f'{width} in {source}' for source, width in widths.items())}. "
                    "Give each its own `embodiment`."
                )
            if known and (was := getattr(known, vector).width) != widths[members[0].name]:
                raise JobError(
                    f"{name}'s {vector} has {widths[members[0].name]} values, and had {was} in the run that "
                    "run.init_from names. Give this source a new `embodiment`."
                )
            if known:
                continue
            pairs = zip(members, samples, strict=True)
            fit = normalise.fit(np.concatenate([member.store.arrays[vector][rows] for member, rows in pairs]))
            for dimensions, text in (
                (fit.constant, "are constant, and get scale 1"),
                (fit.glitched, "have outliers, which are clipped"),
            ):
                if dimensions:
                    self.warnings.append(f"{name}: {vector} dimensions {_spans(dimensions)} {text}.")
            fitted[vector] = fit.normaliser
        return known or Robot(**fitted)

    def _sequence_columns(self) -> dict[str, Column]:
        longest: dict[str, int] = {}
        for store in (member.store for member in self.members):
            for name in (name for name in store.columns if name.endswith(RAGGED) and name[0] != "#"):
                longest[name] = max(longest.get(name, 1), store.highest(f"#length {name}"))
        return {name.removesuffix(RAGGED): Column(shape=(length,), dtype="int64") for name, length in longest.items()}

    def _common_columns(self, layout: Table) -> dict[str, Column]:
        first = self.members[0]
        names = sorted({name for member in self.members for name in member.store.columns if name[0] != "#"})
        columns = {}
        for name in names:
            own = {member.name: member.store.columns.get(name) for member in self.members}
            shapes = {source: f"shape {list(column.shape)}" if column else "absent" for source, column in own.items()}
            if len(set(shapes.values())) > 1:
                found = listing(f"{shape} in {source}" for source, shape in shapes.items())
                raise JobError(f"The column {name} differs between sources: {found}. Make them agree.")
            dtypes = {column.dtype for column in own.values() if column}
            dtype = dtypes.pop() if len(dtypes) == 1 else "float32" if "float32" in dtypes else "int64"
            columns[name] = Column(shape=first.store.columns[name].shape, dtype=dtype)
        for tokens in layout.tokens.values():
            if tokens.mask in columns:
                mask, masked = columns[tokens.mask].shape, columns[tokens.column].shape
                if mask != masked[: len(mask)]:
                    raise JobError(
                        f"{tokens.mask} has shape {list(mask)} and {tokens.column} has shape {list(masked)}. "
                        "Give the mask that shape, or its leading dimensions."
                    )
        return columns


def _spans(numbers: list[int]) -> str:
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return listing(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)
