"""Reads the data files of a LeRobot dataset, and gathers what the inspection needs to know about them."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from raytrain_app.data.formats.lerobot import BOOKKEEPING_COLUMNS, DataFile, LeRobotReader, read_file
from raytrain_app.data.formats.parquet import is_numeric, open_parquet
from raytrain_app.errors import JobError
from raytrain_app.inspection.columns import ColumnSummary

# The column that each of these keys of a source names by default.
DEFAULT_COLUMNS = {"state": "observation.state", "action": "action"}


class DatasetScan:
    """The result of going through every data file. A file that cannot be read costs only its own episodes."""

    def __init__(self, reader: LeRobotReader) -> None:
        # The number of frames in each episode that was read, by the episode's number.
        self.episode_lengths: dict[int, int] = {}
        self.columns: dict[str, ColumnSummary] = defaultdict(ColumnSummary)
        self.column_widths: dict[str, int] = {}
        # The bookkeeping columns, such as `timestamp`, that at least one file lacks.
        self.missing_columns: set[str] = set()
        self.instructions: set[str] = set()
        # The largest difference between a frame's timestamp and its frame number / fps.
        self.max_drift_s = 0.0
        # There is a message for each file that could not be read.
        self.errors: list[str] = []
        self._reader = reader
        for file in reader.data_files:
            try:
                self._scan_file(file)
            except JobError as error:
                self.errors.append(str(error))

    def _scan_file(self, file: DataFile) -> None:
        with open_parquet(file.location) as parquet:
            numeric_columns = [field.name for field in parquet.schema_arrow if is_numeric(field.type)]
        self.missing_columns |= set(BOOKKEEPING_COLUMNS) - set(numeric_columns)
        columns, tags = read_file(file, {"": _columns_to_read(file, numeric_columns)})
        episodes = tags["#episode"]
        frames = tags["#frame"]
        timestamps = columns.pop("timestamp", None)
        if not len(episodes):
            return

        self._check_widths(file, columns)
        for name, values in columns.items():
            self.columns[name].add(values, describe_row=lambda row: f"episode {episodes[row]} frame {frames[row]}")
        self.episode_lengths |= Counter(episodes.tolist())
        self.instructions |= {self._reader.texts[code] for code in np.unique(tags["#text"])}
        fps = self._reader.metadata.fps
        if timestamps is not None and fps:
            offsets_s = timestamps[:, 0] - frames / fps
            self.max_drift_s = max(self.max_drift_s, _max_drift_s(offsets_s, episodes))

    def _check_widths(self, file: DataFile, columns: Mapping[str, np.ndarray]) -> None:
        """Records each column's width, and raises if an earlier file had another."""
        for name, values in columns.items():
            width = values.shape[1]
            earlier_width = self.column_widths.setdefault(name, width)
            if width != earlier_width:
                raise JobError(
                    f"{file.location}: {name} has {width} values, and {earlier_width} in earlier "
                    "episodes. Make another source of such episodes."
                )


def _columns_to_read(file: DataFile, numeric_columns: list[str]) -> list[str]:
    """Returns the default state and action columns, or every candidate if the file lacks one, and the timestamps."""
    if all(name in numeric_columns for name in DEFAULT_COLUMNS.values()):
        names = list(DEFAULT_COLUMNS.values())
    else:
        names = [name for name in numeric_columns if name not in BOOKKEEPING_COLUMNS and _is_readable(file, name)]
    if "timestamp" in numeric_columns and _is_readable(file, "timestamp"):
        names.append("timestamp")
    return names


def _is_readable(file: DataFile, column: str) -> bool:
    """Returns False for a ragged or null column. Such a column is no fault unless a job asks for it."""
    try:
        read_file(file, {"": [column]})
    except JobError:
        return False
    return True


def _max_drift_s(offsets_s: np.ndarray, episodes: np.ndarray) -> float:
    """Returns the most by which a row's offset differs from that of its episode's first row.

    The first row is the reference because an episode's timestamps need not start from zero.
    """
    first_rows = np.searchsorted(episodes, episodes)
    drift_s = offsets_s - offsets_s[first_rows]
    finite_drift_s = drift_s[np.isfinite(drift_s)]
    return float(np.abs(finite_drift_s).max(initial=0))
