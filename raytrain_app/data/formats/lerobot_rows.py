"""Reads the rows of some episodes from one Parquet file of a LeRobot dataset."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.lerobot_doubts import Instructions, timing_findings
from raytrain_app.data.formats.lerobot_meta import Episode
from raytrain_app.data.formats.parquet import as_float32, is_numeric, open_parquet, to_dense
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

T = TypeVar("T")

_REMOTE_THREADS = 16
_INDEX_COLUMNS = ("episode_index", "frame_index", "task_index", "timestamp")
_REPEATS_DROPPED = (
    "An episode is written more than once in its file. Only the last copy that has the listed length is used, or else "
    "the last. Remove the wrong copies, or leave the episode out with `episodes`."
)
_REPEATS_KEPT = (
    "frame_index repeats within an episode, so its rows are taken in the order of the file. If they are not one "
    "recording, leave the episode out with `episodes`."
)

# For each vector, such as `state`, the columns that are concatenated to form it.
VectorColumns = dict[str, list[str]]


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a dataset, and those of its episodes that the source uses."""

    location: Location
    episodes: list[Episode]
    # If this is false, the whole file is one episode, whatever its `episode_index` column says.
    may_hold_other_episodes: bool
    instructions: Instructions
    # The first episode has this many rows in earlier files.
    earlier_rows: int = 0


class EpisodeRows(NamedTuple):
    """The rows that an episode has in one file, in order of frame."""

    episode: Episode
    # Their numbers in the file.
    rows: np.ndarray
    # Their positions in the episode.
    positions: np.ndarray
    # Their `frame_index` where that is usable, since it shows where rows were cut, and else their positions.
    frames: np.ndarray
    # They are NaN if the file has none that can be read.
    timestamps: np.ndarray
    findings: list[Finding]


class FileContents(NamedTuple):
    """The rows that a source uses of one file."""

    # Each column is float32, with the shape `[rows, width]`.
    columns: Arrays
    tags: Arrays
    episodes: list[EpisodeRows]
    findings: list[Finding]


def read_each(read: Callable[[DataFile], T], files: Sequence[DataFile]) -> Iterator[T]:
    """Yields the results in order. Files in object storage are read side by side, since each takes several requests."""
    if files[0].location.is_local:
        yield from map(read, files)
        return
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        yield from pool.map(read, files)


def read_file(file: DataFile, vectors: VectorColumns, fps: float | None = None) -> FileContents:
    """Reads the columns of the vectors, in order of episode and frame. Other columns may hold images or pickles."""
    names = list(dict.fromkeys(itertools.chain.from_iterable(vectors.values())))
    table = read_table(file.location, [*names, *_INDEX_COLUMNS])
    episodes = _episode_rows(file, table)
    rows = np.concatenate([each.rows for each in episodes])
    task_indices = _first_values(table, "task_index")
    table = table.take(rows)

    # NumPy cannot infer the width of an array that has no rows.
    width = -1 if len(rows) else 0
    columns = {}
    for name in names:
        values = to_dense(table, name, origin=file.location, row_names=rows)
        columns[name] = as_float32(values).reshape(len(rows), width)

    findings = []
    text_codes = []
    for each in episodes:
        codes, text_findings = file.instructions.codes(each.episode, task_indices[each.rows])
        text_codes.append(codes)
        findings += each.findings + text_findings
        findings += timing_findings(each.episode.number, frames=each.frames, timestamps=each.timestamps, fps=fps)
    tags = {
        "#text": np.concatenate(text_codes),
        "#frame": np.concatenate([each.frames for each in episodes]),
        "#episode": np.concatenate([np.full(len(each.rows), each.episode.number) for each in episodes]),
        "#index": np.concatenate([each.episode.first_index + each.positions for each in episodes]),
    }
    return FileContents(columns=columns, tags=tags, episodes=episodes, findings=findings)


def read_episode_rows(file: DataFile) -> list[EpisodeRows]:
    """Returns the rows of each of `file.episodes`, as `read_file` orders them."""
    return _episode_rows(file, read_table(file.location, _INDEX_COLUMNS))


def read_table(file: Location, names: Iterable[str]) -> pa.Table:
    """Reads those of the named columns that the file has."""
    with open_parquet(file) as parquet:
        present_names = parquet.schema_arrow.names
        wanted_names = [name for name in dict.fromkeys(names) if name in present_names]
        for name in wanted_names:
            if present_names.count(name) > 1:
                raise JobError(f"{file} has several columns called {name}. Write it again with one.")
        table = parquet.read(wanted_names)
    # pandas fills a column with NaN when it joins tables that lack it.
    frame_index = table["frame_index"] if "frame_index" in wanted_names else None
    if frame_index is not None and pa.types.is_floating(frame_index.type) and np.isnan(frame_index).all():
        return table.drop_columns("frame_index")
    return table


def index_column(file: Location, table: pa.Table, name: str) -> np.ndarray:
    """Returns a column such as `frame_index`, which must have one number in each row."""
    values = to_dense(table, name, origin=file, row_names=range(len(table)))
    try:
        numbers = values.astype(np.float64).reshape(len(table))
        if np.isfinite(numbers).all():
            return numbers.astype(np.int64)
    except (TypeError, ValueError):
        pass
    raise JobError(f"{file}: {name} does not hold one number in each row. Repair or remove that column.")


def group_rows(episode_numbers: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the rows that have each episode number, in the order of the file."""
    order = np.argsort(episode_numbers, kind="stable")
    numbers, starts = np.unique(episode_numbers[order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(order, starts)[1:], strict=True))


def order_by_frame(frames: np.ndarray, declared_length: int) -> np.ndarray:
    """Returns the positions of an episode's rows in order of their `frame_index`, without any that repeat others."""
    distinct_frames, first_positions = np.unique(frames, return_index=True)
    if len(distinct_frames) == len(frames):
        return first_positions
    positions = np.arange(len(frames))
    if len(frames) == declared_length:
        return positions
    copies = np.split(positions, np.flatnonzero(np.diff(frames) < 0) + 1)
    if len(copies) > 1 and all(frames[copy[0]] == frames[0] for copy in copies):
        whole_copies = [copy for copy in copies if len(copy) == declared_length]
        return (whole_copies or copies)[-1]
    return first_positions if len(distinct_frames) == declared_length else positions


def _episode_rows(file: DataFile, table: pa.Table) -> list[EpisodeRows]:
    rows_by_episode = {file.episodes[0].number: np.arange(len(table))}
    if file.may_hold_other_episodes:
        rows_by_episode = group_rows(index_column(file.location, table, "episode_index"))
    frame_index = index_column(file.location, table, "frame_index") if "frame_index" in table.column_names else None
    timestamps = _first_values(table, "timestamp")

    episodes: list[EpisodeRows] = []
    for episode in file.episodes:
        rows = rows_by_episode.get(episode.number, np.arange(0))
        findings = []
        if frame_index is not None:
            order = order_by_frame(frame_index[rows], episode.declared_length)
            findings = _repeat_findings(episode, frame_index[rows], order)
            rows = rows[order]
        positions = np.arange(len(rows)) + (0 if episodes else file.earlier_rows)
        frames = positions if frame_index is None else frame_index[rows]
        episodes.append(EpisodeRows(episode, rows, positions, frames, timestamps=timestamps[rows], findings=findings))

    if all((np.diff(each.frames, prepend=-1) > 0).all() for each in episodes):
        return episodes
    return [each._replace(frames=each.positions) for each in episodes]


def _repeat_findings(episode: Episode, frames: np.ndarray, order: np.ndarray) -> list[Finding]:
    # A constant frame_index is only a placeholder.
    if len(np.unique(frames)) in (1, len(frames)) and len(order) == len(frames):
        return []
    example = f"episode {episode.number}"
    findings = [Finding(_REPEATS_DROPPED if len(order) < len(frames) else _REPEATS_KEPT, len(order), example)]
    if not np.array_equal(order, np.argsort(frames, kind="stable")):
        text = "Rows of an episode that have the same frame_index are no longer interleaved."
        findings.append(Finding(text, len(order), example, is_correction=True))
    return findings


def _first_values(table: pa.Table, name: str) -> np.ndarray:
    """Returns the first number in each row of a column that training can do without. It is NaN where there is none."""
    missing = np.full(len(table), np.nan)
    if name not in table.column_names or not is_numeric(table[name].type) or table[name].null_count:
        return missing
    try:
        values = to_dense(table, name, origin="", row_names=range(len(table)))
    except JobError:
        return missing
    return values.reshape(len(table), -1)[:, 0].astype(np.float64) if values.size else missing
