"""States and actions from a LeRobot folder, unconverted."""

import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from raytrain_app.config.schema import Source
from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.lerobot_meta import Episode, read_metadata
from raytrain_app.data.formats.parquet import as_float32, dense, is_numeric, open_parquet
from raytrain_app.data.formats.reader import MAX_WIDTH, PIECE_BYTES, ReadTask
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


@dataclass(frozen=True)
class SourceFile:
    location: Location
    episodes: list[Episode]
    shared: bool  # other episodes may be in it too
    codes: Mapping[int | str, int]  # of each task_index and each text, in the reader's `texts`

    def rows(self) -> np.ndarray:
        """The file's rows that the source uses, in their order."""
        return np.concatenate(_rows_of_episodes(self, _table(self, [])))


class LeRobotReader:
    def __init__(self, root: Location, source: Source) -> None:
        self.metadata = metadata = read_metadata(root)
        wanted = set(source.episodes or (episode.number for episode in metadata.episodes))
        if absent := sorted(wanted - {episode.number for episode in metadata.episodes}):
            first, last = metadata.episodes[0].number, metadata.episodes[-1].number
            raise JobError(
                f"{root} has no episode {format_list(absent, 5)}. Set `episodes` to numbers from {first} to {last}."
            )
        chosen = [episode for episode in metadata.episodes if episode.number in wanted]
        self.texts = list(dict.fromkeys([*metadata.texts.values(), *(episode.text for episode in chosen)]))
        codes: dict[int | str, int] = {text: code for code, text in enumerate(self.texts)}
        codes |= {number: codes[text] for number, text in metadata.texts.items() if text}
        self.parts = [
            SourceFile(file, list(episodes), metadata.version == "v3.0", codes)
            for file, episodes in itertools.groupby(chosen, lambda episode: episode.file)
        ]
        self._vectors = {"state": source.state, "action": source.action}
        self.files = [*metadata.files, *(file.location for file in self.parts)]
        self.settings = [self._vectors, source.episodes and sorted(wanted)]
        self.embodiment = metadata.robot_type

    def pieces(self) -> list[ReadTask]:
        with ThreadPoolExecutor(16) as pool:
            sizes = list(pool.map(self._check, self.parts))
        first = next((file for file, size in zip(self.parts, sizes, strict=True) if size), None)
        if first is None:
            raise JobError(f"{self.parts[0].location} and the other episodes are empty. Record or download them again.")
        widths = {name: values.shape[1] for name, values in read_file(first, self._vectors)[0].items()}
        if (widest := max(widths.values())) > MAX_WIDTH:
            raise JobError(
                f"{first.location} has a column of {widest:,} values, over {MAX_WIDTH:,}. "
                "If it is a picture, name it in `cameras`."
            )
        groups = itertools.groupby(zip(self.parts, np.cumsum(sizes) // PIECE_BYTES, strict=True), lambda pair: pair[1])
        return [partial(_read, [file for file, _ in pairs], self._vectors, widths) for _, pairs in groups]

    def _check(self, file: SourceFile) -> int:
        """Returns a rough size once read."""
        with open_parquet(file.location) as parquet:
            numeric = [field.name for field in parquet.schema_arrow if is_numeric(field.type)]
            for key, names in self._vectors.items():
                for name in names:
                    if name not in numeric:
                        candidates = format_list((each for each in numeric if each not in BOOKKEEPING), 40)
                        raise JobError(
                            f"{file.location} has no numeric column {name}. "
                            f"Set this source's `{key}` to a list of columns from: {candidates}."
                        )
            return parquet.metadata.num_rows * 512


def _read(files: list[SourceFile], vectors: dict[str, list[str]], widths: dict[str, int]) -> Arrays:
    parts = []
    for file in files:
        columns, tags = read_file(file, vectors)
        if not len(tags["#index"]):
            continue
        for name, values in columns.items():
            if values.shape[1] != widths[name]:
                raise JobError(
                    f"{file.location}: {name} has {values.shape[1]} values, and {widths[name]} in earlier episodes. "
                    "Make two sources of this folder with `episodes`, each with its own `embodiment`."
                )
        parts.append({key: np.hstack([columns[name] for name in names]) for key, names in vectors.items()} | tags)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}


def read_file(file: SourceFile, vectors: dict[str, list[str]]) -> tuple[Arrays, Arrays]:
    """Only the columns needed are read: others may hold images or pickles."""
    names = list(dict.fromkeys(name for each in vectors.values() for name in each))
    table = _table(file, names)
    per_episode = _rows_of_episodes(file, table)
    rows = np.concatenate(per_episode)
    table = table.take(rows)
    shape = (len(rows), -1 if len(rows) else 0)
    columns = {name: as_float32(dense(table, name, file.location, rows)).reshape(shape) for name in names}
    pairs = list(zip(file.episodes, map(len, per_episode), strict=True))
    frame = np.concatenate([np.arange(length) for _, length in pairs])
    text = np.concatenate([np.full(length, file.codes[episode.text], np.int32) for episode, length in pairs])
    if (
        len(rows)
        and "task_index" in table.column_names
        and is_numeric(table["task_index"].type)
        and not table["task_index"].null_count
    ):
        numbers, inverse = np.unique(
            dense(table, "task_index", file.location, rows).reshape(len(rows), -1)[:, 0], return_inverse=True
        )
        own = np.array([file.codes.get(number, -1) for number in numbers.tolist()], np.int32)[inverse]
        text = np.where(own >= 0, own, text)
    if "frame_index" in table.column_names:
        numbered = dense(table, "frame_index", file.location, rows).reshape(-1).astype(np.int64)
        if ((np.diff(numbered, prepend=-1) > 0) | (frame == 0)).all() and (numbered >= 0).all():
            frame = numbered
    return columns, {
        "#frame": frame,
        "#text": text,
        "#episode": np.concatenate([np.full(length, episode.number) for episode, length in pairs]),
        "#index": np.concatenate([episode.first_index + np.arange(length) for episode, length in pairs]),
    }


def _table(file: SourceFile, names: list[str]) -> pa.Table:
    with open_parquet(file.location) as parquet:
        present = [
            name for name in ("episode_index", "frame_index", "task_index") if name in parquet.schema_arrow.names
        ]
        return parquet.read(list(dict.fromkeys(names + present)))


def _rows_of_episodes(file: SourceFile, table: pa.Table) -> list[np.ndarray]:
    rows = np.arange(len(table))

    def column(name: str) -> np.ndarray:
        return dense(table, name, file.location, range(len(table))).reshape(-1)

    if "frame_index" in table.column_names:
        rows = np.argsort(column("frame_index"), kind="stable")
    if not file.shared:
        return [rows]
    if "episode_index" not in table.column_names:
        raise JobError(f"{file.location} has no episode_index column to tell its episodes apart. Write it again.")
    numbers = column("episode_index")[rows]
    order = np.argsort(numbers, kind="stable")
    rows, numbers = rows[order], numbers[order]
    found = [rows[slice(*np.searchsorted(numbers, [each.number, each.number + 1]))] for each in file.episodes]
    for episode, own in zip(file.episodes, found, strict=True):
        if episode.declared_length and not len(own):
            raise JobError(f"{file.location} lacks episode {episode.number}. Download it again, or set `episodes`.")
    return found
