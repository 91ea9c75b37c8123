"""All of a job's sources, ready to be sampled."""

from collections.abc import Sequence

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.spec import Chunks, Column, DataSpec, Layout, Robot, Sequences, Table
from raytrain_app.data import collate
from raytrain_app.data.plan import SampleIndices
from raytrain_app.data.robot import cameras
from raytrain_app.data.robot.chunks import chunks
from raytrain_app.data.robot.statistics import check_widths, describe_robot, lookalikes
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import RAGGED
from raytrain_app.errors import JobError, format_list


class Mixture:
    def __init__(
        self, members: Sequence[PreparedSource], layout: Layout, earlier: DataSpec | None = None, adapt: bool = False
    ) -> None:
        """Weights trained with the `earlier` description stay valid: its order and normalisation are kept.

        Its robots stay exactly as they were, unless they are to `adapt` to new data.
        """
        self.sources, self.layout = list(members), layout
        self.warnings: list[str] = []
        embodiments = list(dict.fromkeys(label for member in members for label in member.labels("embodiment")))
        present, embodiments = (
            embodiments,
            list(dict.fromkeys([*(earlier.embodiments if earlier else ()), *embodiments])),
        )
        modes = list(dict.fromkeys(label for member in members for label in member.labels("mode") if label))
        robots, vocabulary = dict(earlier.robots) if earlier else {}, 0
        texts = {text: None for member in members for text in member.texts}
        places = {text: place for place, text in enumerate(texts)}
        self._text_places = [np.array([places[text] for text in member.texts], int) for member in members]
        if isinstance(layout, Chunks):
            for name in present:
                own = [member for member in members if member.embodiment == name]
                if name in robots and not adapt:
                    check_widths(name, own, robots[name])
                else:
                    robots[name] = describe_robot(name, own, layout, robots.get(name), self.warnings.append)
            for member in members:
                for camera, store in member.cameras.items():
                    self.warnings += [f"{member.name}, {camera}: {fault}." for fault in cameras.faults(store)]
            self.warnings += lookalikes(present)
            modes, columns = list(layout.modes), _chunk_columns(layout, list(robots.values()))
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
            sources=names,
            embodiments=embodiments,
            modes=modes,
            texts=list(texts),
            columns=columns,
            robots=robots,
            vocabulary=vocabulary,
        )

    def load(self, indices: SampleIndices, held_out: bool) -> Batch:
        parts, order = [], []
        for position in np.unique(indices.source).tolist() or [0]:
            member, own = self.sources[position], np.flatnonzero(indices.source == position)
            rows = (member.validation if held_out else member.training).rows(indices.position[own])
            if isinstance(self.layout, Chunks):
                part = chunks(member, rows, indices.key[own], self.layout, self.spec, held_out)
                part.tags["text"] = self._text_places[position][part.tags["text"]]
            elif isinstance(self.layout, Sequences):
                part = collate.sequences(member.store, rows, self.spec)
            else:
                part = collate.table(member.store, rows, self.layout, self.spec)
            part.tags.update(source=indices.source[own], key=indices.key[own])
            for tag, names in (("embodiment", self.spec.embodiments), ("mode", self.spec.modes)):
                ids = np.array([names.index(label) if label else -1 for label in member.labels(tag)])
                codes = member.store.arrays.get(f"#{tag}")
                part.tags.setdefault(tag, np.full(len(rows), ids[0]) if codes is None else ids[codes[rows]])
            parts.append(part)
            order.append(own)
        return parts[0] if len(parts) == 1 else Batch.join(parts).take(np.argsort(np.concatenate(order)))

    def _sequence_columns(self) -> dict[str, Column]:
        longest: dict[str, int] = {}
        for store in (member.store for member in self.sources):
            for name in (name for name in store.columns if name.endswith(RAGGED) and name[0] != "#"):
                longest[name] = max(longest.get(name, 1), store.highest(f"#length {name}"))
        return {name.removesuffix(RAGGED): Column(shape=(length,), dtype="int64") for name, length in longest.items()}

    def _common_columns(self, layout: Table) -> dict[str, Column]:
        first = self.sources[0]
        names = sorted({name for member in self.sources for name in member.store.columns if name[0] != "#"})
        columns = {}
        for name in names:
            own = {member.name: member.store.columns.get(name) for member in self.sources}
            shapes = {source: f"shape {list(column.shape)}" if column else "absent" for source, column in own.items()}
            if len(set(shapes.values())) > 1:
                found = format_list(f"{shape} in {source}" for source, shape in shapes.items())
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


def _chunk_columns(layout: Chunks, robots: Sequence[Robot]) -> dict[str, Column]:
    state, action = (max(getattr(robot, vector).width for robot in robots) for vector in ("state", "action"))
    shapes = {"state": (state,), "action": (layout.horizon, action), "history": (layout.history, state)}
    shapes["next_states"] = (layout.horizon * layout.has_states, state)
    shapes["images"] = (max(len(robot.cameras) for robot in robots), 3, layout.image_size, layout.image_size)
    kinds = {name: "uint8" if name == "images" else "float32" for name in shapes}
    return {name: Column(shape=shape, dtype=kinds[name]) for name, shape in shapes.items() if shape[0]}
