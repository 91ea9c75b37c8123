"""Reads the data files of a LeRobot dataset, and gathers what the inspection needs to know about them."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.lerobot import BOOKKEEPING_COLUMNS, LeRobotReader, check_widths
from raytrain_app.data.formats.lerobot_doubts import in_seconds
from raytrain_app.data.formats.lerobot_rows import DataFile, EpisodeRows, read_file
from raytrain_app.data.formats.parquet import is_numeric, open_parquet
from raytrain_app.data.formats.reader import MAX_WIDTH
from raytrain_app.errors import JobError
from raytrain_app.inspection.columns import ColumnSummary
from raytrain_app.inspection.vector_choice import choose_columns
from raytrain_app.utils.storage import Location


class DatasetScan:
    """The result of going through every data file. A fault costs only the episodes that have it."""

    def __init__(self, reader: LeRobotReader) -> None:
        # The number of frames in each episode that was read, by the episode's number.
        self.episode_lengths: Counter[int] = Counter()
        # The files with just the episodes that were read.
        self.files: list[DataFile] = []
        self.columns: dict[str, ColumnSummary] = defaultdict(ColumnSummary)
        self.column_widths: dict[str, int] = {}
        # The bookkeeping columns, such as `timestamp`, that at least one file lacks.
        self.missing_columns: set[str] = set()
        self.instructions: set[str] = set()
        # The largest difference between a frame's timestamp and its frame number / fps.
        self.max_drift_s = 0.0
        # What preparation would warn of.
        self.findings: list[Finding] = list(reader.findings)
        # For each episode that cannot be read, a message that says why.
        self.errors = dict(reader.index.errors)
        self._reader = reader

        locations = dict.fromkeys(file.location for file in reader.data_files)
        self._numeric_columns = {location: _numeric_columns(location) for location in locations}
        all_names = dict.fromkeys(name for names in self._numeric_columns.values() for name in names)
        # The columns of the `state` and of the `action`. A vector has none if their names do not make it clear.
        self.vectors = choose_columns([name for name in all_names if name not in reader.metadata.cameras])
        self.has_vectors = all(self.vectors.values())
        for file in reader.data_files:
            self._scan_or_split(file)
        # An episode that is spread over several files may have failed in only one of them.
        for number in self.errors:
            del self.episode_lengths[number]
        self.files = [file for file in map(self._without_failed_episodes, self.files) if file.episodes]

    def _without_failed_episodes(self, file: DataFile) -> DataFile:
        episodes = [episode for episode in file.episodes if episode.number not in self.errors]
        earlier_rows = file.earlier_rows if episodes[:1] == file.episodes[:1] else 0
        return replace(file, episodes=episodes, earlier_rows=earlier_rows)

    def _scan_or_split(self, file: DataFile) -> None:
        """If the episodes cannot be read together, it tries each half of them, to find all that are at fault."""
        try:
            self._scan_file(file)
        except JobError as error:
            middle = len(file.episodes) // 2
            if not middle:
                self.errors[file.episodes[0].number] = str(error)
                return
            self._scan_or_split(replace(file, episodes=file.episodes[:middle]))
            self._scan_or_split(replace(file, episodes=file.episodes[middle:], earlier_rows=0))

    def _scan_file(self, file: DataFile) -> None:
        numeric_columns = self._numeric_columns[file.location]
        fps = self._reader.metadata.fps
        contents = read_file(file, {"": self._columns_to_read(file, numeric_columns)}, fps)
        widths = {name: values.shape[1] for name, values in contents.columns.items()} | self.column_widths
        check_widths(file, contents.columns, widths)
        if self.has_vectors and max(widths.values()) > MAX_WIDTH:
            raise JobError(f"{file.location} has a state or an action of over {MAX_WIDTH:,} values.")

        episodes = contents.tags["#episode"]
        frames = contents.tags["#frame"]
        for name, values in contents.columns.items():
            self.columns[name].add(values, describe_row=lambda row: f"episode {episodes[row]} frame {frames[row]}")
        self.files.append(file)
        self.column_widths = widths
        self.missing_columns |= set(BOOKKEEPING_COLUMNS) - set(numeric_columns)
        self.episode_lengths.update(episodes.tolist())
        self.instructions |= {self._reader.texts[code] for code in np.unique(contents.tags["#text"])}
        self.findings += contents.findings
        if fps:
            self.max_drift_s = max(self.max_drift_s, *(_max_drift_s(rows, fps) for rows in contents.episodes))

    def _columns_to_read(self, file: DataFile, numeric_columns: list[str]) -> list[str]:
        """Returns the columns of the state and the action, or every candidate if those are not known."""
        if not self.has_vectors:
            return [name for name in numeric_columns if name not in BOOKKEEPING_COLUMNS and _is_readable(file, name)]
        names = [*self.vectors["state"], *self.vectors["action"]]
        for name in names:
            if name not in numeric_columns:
                raise JobError(f"{file.location} has no numeric column {name}, which other files have.")
        return names


def _numeric_columns(file: Location) -> list[str]:
    with open_parquet(file) as parquet:
        return [field.name for field in parquet.schema_arrow if is_numeric(field.type)]


def _is_readable(file: DataFile, column: str) -> bool:
    """Returns False for a ragged or null column. Such a column is no fault unless a job asks for it."""
    try:
        read_file(file, {"": [column]})
    except JobError:
        return False
    return True


def _max_drift_s(rows: EpisodeRows, fps: float) -> float:
    """The episode's first row is the reference, because its timestamps need not start from zero."""
    seconds = in_seconds(rows.timestamps, expected_period=1 / fps)
    offsets_s = (rows.timestamps if seconds is None else seconds) - rows.frames / fps
    offsets_s = offsets_s[np.isfinite(offsets_s)]
    return float(np.abs(offsets_s - offsets_s[:1]).max(initial=0))
