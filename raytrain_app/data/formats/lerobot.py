"""The reader for a LeRobot folder. It reads states and actions from the folder as it is, in their own units."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np

from raytrain_app.config.data import Source
from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats.lerobot_doubts import Instructions
from raytrain_app.data.formats.lerobot_index import EpisodeFinder, EpisodeIndex
from raytrain_app.data.formats.lerobot_meta import read_metadata
from raytrain_app.data.formats.lerobot_rows import DataFile, VectorColumns, read_each, read_file
from raytrain_app.data.formats.parquet import is_numeric, open_parquet
from raytrain_app.data.formats.reader import MAX_WIDTH, READ_TASK_BYTES, ReadTask
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

# LeRobot adds these columns to every dataset. They are neither states nor actions.
BOOKKEEPING_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_SCHEMA_CHECK_THREADS = 16
# Files are grouped into tasks by this estimate, because their size on disk may be mostly embedded images.
_ESTIMATED_ROW_BYTES = 512


class LeRobotReader:
    """The `Reader` for a LeRobot folder. `texts` has the distinct instructions.

    `index` and `data_files` open the data files, so a cached source does not touch them.
    """

    def __init__(self, root: Location, source: Source) -> None:
        metadata = read_metadata(root)
        self._finder = EpisodeFinder(metadata, source.episodes)
        self.metadata = metadata
        self.embodiment = metadata.robot_type
        episode_texts = [episode.text for episode in self._finder.listed_episodes]
        if self._finder.needs_unlisted_episodes:
            episode_texts.append("")
        self.texts = list(dict.fromkeys([*metadata.texts.values(), *episode_texts]))
        self._instructions = Instructions(
            code_by_text={text: code for code, text in enumerate(self.texts)},
            text_by_task_index=metadata.texts,
            taken_from=source.instructions,
        )
        self._vectors = {"state": source.state, "action": source.action}
        self.files = [*metadata.files, *self._finder.files]
        self.episode_numbers = None if source.episodes is None else sorted(set(source.episodes))
        self.settings = [self._vectors, self.episode_numbers, source.instructions]

    @cached_property
    def index(self) -> EpisodeIndex:
        return self._finder.find()

    @cached_property
    def data_files(self) -> list[DataFile]:
        """The files with the episodes that were found, in order of episode and frame. A file may come several times."""
        files: list[DataFile] = []
        for episode, pieces in self.index.found:
            earlier_rows = 0
            for piece in pieces:
                if files and files[-1].location == piece.file and not earlier_rows:
                    files[-1].episodes.append(episode)
                else:
                    files.append(DataFile(piece.file, [episode], piece.shares_file, self._instructions, earlier_rows))
                earlier_rows += piece.row_count
        return files

    @property
    def findings(self) -> list[Finding]:
        """What is doubtful about the metadata and about the places of the episodes."""
        return [*self.metadata.findings, *self.index.findings]

    def read_tasks(self) -> list[ReadTask]:
        self._check_episodes()
        with ThreadPoolExecutor(_SCHEMA_CHECK_THREADS) as pool:
            row_counts = list(pool.map(self._check_schema, self.data_files))
        widths = self._column_widths()

        files_by_task: dict[int, list[DataFile]] = {}
        total_bytes = 0
        for file, row_count in zip(self.data_files, row_counts, strict=True):
            total_bytes += row_count * _ESTIMATED_ROW_BYTES
            files_by_task.setdefault(total_bytes // READ_TASK_BYTES, []).append(file)
        tasks: list[ReadTask] = []
        for files in files_by_task.values():
            findings = [] if tasks else self.findings
            tasks.append(partial(_read_block, files, self._vectors, widths, fps=self.metadata.fps, findings=findings))
        return tasks

    def _check_episodes(self) -> None:
        errors = self.index.errors
        if errors:
            others = f" Episodes {format_list(errors, 8)} cannot be read." if len(errors) > 1 else ""
            raise JobError(next(iter(errors.values())) + others)
        if not self.index.found:
            raise JobError(f"{self.metadata.root} has no episodes, or only empty ones. Record or download them again.")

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

    def _column_widths(self) -> dict[str, int]:
        """Returns each column's width in the first file. The other files must have the same."""
        first_file = self.data_files[0]
        widths = {name: values.shape[1] for name, values in read_file(first_file, self._vectors).columns.items()}
        max_width = max(widths.values())
        if max_width > MAX_WIDTH:
            raise JobError(
                f"{first_file.location} has a column of {max_width:,} values, over {MAX_WIDTH:,}. "
                "If it is a picture, name it in `cameras`."
            )
        return widths


def _read_block(
    files: list[DataFile], vectors: VectorColumns, widths: dict[str, int], fps: float | None, findings: list[Finding]
) -> Arrays:
    """Reads some files into one block, with the columns of each vector concatenated. It also carries `findings`."""
    blocks = []
    findings = list(findings)
    for file, contents in zip(files, read_each(partial(read_file, vectors=vectors, fps=fps), files), strict=True):
        check_widths(file, contents.columns, widths)
        block = {}
        for vector, names in vectors.items():
            block[vector] = np.hstack([contents.columns[name] for name in names])
        blocks.append(block | contents.tags)
        findings += contents.findings
    return with_findings({name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}, findings)


def check_widths(file: DataFile, columns: Arrays, widths: dict[str, int]) -> None:
    for name, values in columns.items():
        if values.shape[1] != widths[name]:
            raise JobError(
                f"{file.location}: {name} has {values.shape[1]} values, and {widths[name]} in earlier episodes. "
                "Make two sources of this folder with `episodes`, each with its own `embodiment`."
            )
