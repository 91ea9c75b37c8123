"""The reader for a LeRobot folder. It reads states and actions from the folder as it is, in their own units."""

import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raytrain_app.config.schema import Source
from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.lerobot_meta import Episode, Metadata, read_metadata
from raytrain_app.data.formats.parquet import as_float32, is_numeric, open_parquet, to_dense
from raytrain_app.data.formats.reader import MAX_WIDTH, READ_TASK_BYTES, ReadTask
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

# LeRobot adds these columns to every dataset. They are neither states nor actions.
BOOKKEEPING_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_INDEX_COLUMNS = ("episode_index", "frame_index", "task_index")
_SCHEMA_CHECK_THREADS = 16
# Files are grouped into tasks by this estimate, because their size on disk may be mostly embedded images.
_ESTIMATED_ROW_BYTES = 512

# For each vector, such as `state`, the columns that are concatenated to form it.
VectorColumns = dict[str, list[str]]


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a dataset, and those of its episodes that the source uses."""

    location: Location
    episodes: list[Episode]
    # In v3.0 a file holds many episodes, and the source may use only some of them.
    may_hold_other_episodes: bool
    # The position in the reader's `texts` of each instruction, by its text and also by its `task_index`.
    text_codes: Mapping[int | str, int]

    def used_rows(self) -> np.ndarray:
        """Returns the numbers of the file's rows that the source uses, in order of episode and frame."""
        return np.concatenate(_rows_by_episode(self, _read_table(self, names=[])))


class FileContents(NamedTuple):
    """The rows that a source uses of one file."""

    # Each column is float32, with the shape `[rows, width]`.
    columns: Arrays
    tags: Arrays


class LeRobotReader:
    """The `Reader` for a LeRobot folder. `data_files` has the data files, and `texts` the distinct instructions."""

    def __init__(self, root: Location, source: Source) -> None:
        metadata = read_metadata(root)
        episodes = _select_episodes(metadata, source.episodes)
        self.metadata = metadata
        self.embodiment = metadata.robot_type
        self.texts = list(dict.fromkeys([*metadata.texts.values(), *(episode.text for episode in episodes)]))
        text_codes = _text_codes(self.texts, metadata)
        self.data_files = [
            DataFile(location, list(group), may_hold_other_episodes=metadata.version == "v3.0", text_codes=text_codes)
            for location, group in itertools.groupby(episodes, key=lambda episode: episode.file)
        ]
        self._vectors = {"state": source.state, "action": source.action}
        self.files = [*metadata.files, *(file.location for file in self.data_files)]
        episode_numbers = None if source.episodes is None else sorted(set(source.episodes))
        self.settings = [self._vectors, episode_numbers]

    def read_tasks(self) -> list[ReadTask]:
        with ThreadPoolExecutor(_SCHEMA_CHECK_THREADS) as pool:
            row_counts = list(pool.map(self._check_schema, self.data_files))
        widths = self._column_widths(row_counts)

        files_by_task: dict[int, list[DataFile]] = {}
        total_bytes = 0
        for file, row_count in zip(self.data_files, row_counts, strict=True):
            total_bytes += row_count * _ESTIMATED_ROW_BYTES
            files_by_task.setdefault(total_bytes // READ_TASK_BYTES, []).append(file)
        return [partial(_read_block, files, self._vectors, widths) for files in files_by_task.values()]

    def _check_schema(self, file: DataFile) -> int:
        """Raises unless the file has every column of the state and the action. Returns its number of rows."""
        with open_parquet(file.location) as parquet:
            numeric_names = [field.name for field in parquet.schema_arrow if is_numeric(field.type)]
            row_count = parquet.metadata.num_rows
        for vector, names in self._vectors.items():
            for name in names:
                if name not in numeric_names:
                    candidates = [candidate for candidate in numeric_names if candidate not in BOOKKEEPING_COLUMNS]
                    raise JobError(
                        f"{file.location} has no numeric column {name}. "
                        f"Set this source's `{vector}` to a list of columns from: {format_list(candidates, 40)}."
                    )
        return row_count

    def _column_widths(self, row_counts: list[int]) -> dict[str, int]:
        """Returns each column's width in the first file that has rows. The other files must have the same."""
        nonempty_files = [file for file, row_count in zip(self.data_files, row_counts, strict=True) if row_count]
        if not nonempty_files:
            raise JobError(
                f"{self.data_files[0].location} and the other episodes are empty. Record or download them again."
            )
        first_file = nonempty_files[0]
        widths = {name: values.shape[1] for name, values in read_file(first_file, self._vectors).columns.items()}
        max_width = max(widths.values())
        if max_width > MAX_WIDTH:
            raise JobError(
                f"{first_file.location} has a column of {max_width:,} values, over {MAX_WIDTH:,}. "
                "If it is a picture, name it in `cameras`."
            )
        return widths


def _select_episodes(metadata: Metadata, numbers: list[int] | None) -> list[Episode]:
    """Returns the episodes with these numbers, in the dataset's order. None stands for all of them."""
    if not numbers:
        return metadata.episodes
    selected = set(numbers)
    absent = sorted(selected - {episode.number for episode in metadata.episodes})
    if absent:
        raise JobError(
            f"{metadata.root} has no episode {format_list(absent, 5)}. "
            f"Set `episodes` to numbers from {metadata.episodes[0].number} to {metadata.episodes[-1].number}."
        )
    return [episode for episode in metadata.episodes if episode.number in selected]


def _text_codes(texts: list[str], metadata: Metadata) -> dict[int | str, int]:
    codes: dict[int | str, int] = {text: code for code, text in enumerate(texts)}
    for task_index, text in metadata.texts.items():
        # A task without text gets no code, so that its frames fall back on their episode's instruction.
        if text:
            codes[task_index] = codes[text]
    return codes


def _read_block(files: list[DataFile], vectors: VectorColumns, widths: dict[str, int]) -> Arrays:
    """Reads some files into one block, with the columns of each vector concatenated."""
    blocks = []
    for file in files:
        columns, tags = read_file(file, vectors)
        if not len(tags["#index"]):
            continue
        _check_widths(file, columns, widths)
        block = {}
        for vector, names in vectors.items():
            block[vector] = np.hstack([columns[name] for name in names])
        blocks.append(block | tags)
    if not blocks:
        return {}
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _check_widths(file: DataFile, columns: Arrays, widths: dict[str, int]) -> None:
    for name, values in columns.items():
        if values.shape[1] != widths[name]:
            raise JobError(
                f"{file.location}: {name} has {values.shape[1]} values, and {widths[name]} in earlier episodes. "
                "Make two sources of this folder with `episodes`, each with its own `embodiment`."
            )


def read_file(file: DataFile, vectors: VectorColumns) -> FileContents:
    """Reads the columns of the vectors, in order of episode and frame. Other columns may hold images or pickles."""
    names = list(dict.fromkeys(itertools.chain.from_iterable(vectors.values())))
    table = _read_table(file, names)
    rows_by_episode = _rows_by_episode(file, table)
    rows = np.concatenate(rows_by_episode)
    table = table.take(rows)

    # NumPy cannot infer the width of an array that has no rows.
    width = -1 if len(rows) else 0
    columns = {}
    for name in names:
        values = to_dense(table, name, origin=file.location, row_names=rows)
        columns[name] = as_float32(values).reshape(len(rows), width)

    lengths = [len(episode_rows) for episode_rows in rows_by_episode]
    positions_in_episode = np.concatenate([np.arange(length) for length in lengths])
    episode_text_codes = np.array([file.text_codes[episode.text] for episode in file.episodes], np.int32)
    tags = {
        "#text": _frame_text_codes(file, table, rows, default=np.repeat(episode_text_codes, lengths)),
        "#frame": _frame_numbers(file, table, rows, positions_in_episode=positions_in_episode),
        "#episode": np.repeat([episode.number for episode in file.episodes], lengths),
        "#index": np.repeat([episode.first_index for episode in file.episodes], lengths) + positions_in_episode,
    }
    return FileContents(columns=columns, tags=tags)


def _frame_text_codes(file: DataFile, table: pa.Table, rows: np.ndarray, default: np.ndarray) -> np.ndarray:
    """Returns the code of each frame's instruction by its `task_index`, or from `default` where that gives none."""
    if not len(rows) or "task_index" not in table.column_names:
        return default
    if not is_numeric(table["task_index"].type) or table["task_index"].null_count:
        return default
    values = to_dense(table, "task_index", origin=file.location, row_names=rows)
    # If a frame lists several tasks, the first counts.
    task_indices = values.reshape(len(rows), -1)[:, 0]
    distinct_indices, inverse = np.unique(task_indices, return_inverse=True)
    distinct_codes = np.array([file.text_codes.get(index, -1) for index in distinct_indices.tolist()], np.int32)
    codes = distinct_codes[inverse]
    return np.where(codes >= 0, codes, default)


def _frame_numbers(file: DataFile, table: pa.Table, rows: np.ndarray, positions_in_episode: np.ndarray) -> np.ndarray:
    """Returns the file's own `frame_index` if it is usable, since it shows where rows were cut. Else it counts rows."""
    if "frame_index" not in table.column_names:
        return positions_in_episode
    numbers = to_dense(table, "frame_index", origin=file.location, row_names=rows).reshape(-1).astype(np.int64)
    is_rising = np.diff(numbers, prepend=-1) > 0
    starts_episode = positions_in_episode == 0
    is_usable = (is_rising | starts_episode).all() and (numbers >= 0).all()
    return numbers if is_usable else positions_in_episode


def _read_table(file: DataFile, names: list[str]) -> pa.Table:
    """Reads the named columns, and those of the index columns that the file has."""
    with open_parquet(file.location) as parquet:
        index_names = [name for name in _INDEX_COLUMNS if name in parquet.schema_arrow.names]
        return parquet.read(list(dict.fromkeys(names + index_names)))


def _rows_by_episode(file: DataFile, table: pa.Table) -> list[np.ndarray]:
    """Returns the table's rows for each of `file.episodes`, in order of frame."""
    if "frame_index" in table.column_names:
        rows = np.argsort(_index_column(file, table, "frame_index"), kind="stable")
    else:
        rows = np.arange(len(table))
    if not file.may_hold_other_episodes:
        return [rows]
    if "episode_index" not in table.column_names:
        raise JobError(f"{file.location} has no episode_index column to tell its episodes apart. Write it again.")

    # A stable sort by episode keeps each episode's rows in order of frame.
    episode_numbers = _index_column(file, table, "episode_index")[rows]
    order = np.argsort(episode_numbers, kind="stable")
    rows = rows[order]
    episode_numbers = episode_numbers[order]
    rows_by_episode = []
    for episode in file.episodes:
        start, stop = np.searchsorted(episode_numbers, [episode.number, episode.number + 1])
        if episode.declared_length and start == stop:
            raise JobError(f"{file.location} lacks episode {episode.number}. Download it again, or set `episodes`.")
        rows_by_episode.append(rows[start:stop])
    return rows_by_episode


def _index_column(file: DataFile, table: pa.Table, name: str) -> np.ndarray:
    return to_dense(table, name, origin=file.location, row_names=range(len(table))).reshape(-1)
