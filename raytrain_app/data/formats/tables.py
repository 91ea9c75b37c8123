"""The reader for any source of rows: a file, a folder or a glob of tables or of images, or a Python dataset."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from raytrain_app.config.data import Source
from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats.blocks import BlockReader
from raytrain_app.data.formats.hub_datasets import dataset_classes, split_of
from raytrain_app.data.formats.objects import dataset_row_readers
from raytrain_app.data.formats.reader import ReadTask
from raytrain_app.data.formats.records import RowReader
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.formats.selection import choose_files
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location


class TableReader:
    """The `Reader` for a file, a folder or a glob of tables or of images."""

    embodiment = None

    def __init__(self, location: Location, schema: RowSchema, source: Source) -> None:
        if (location / "meta/info.json").is_file():
            raise JobError(f"{location} is a LeRobot dataset, and this task reads tables. Set task.use to policy.")
        self._location = location
        self._schema = schema
        self._columns = source.columns
        self.chosen = choose_files(location, schema, source)
        self.files = self.chosen.files
        self.findings = self.chosen.findings
        if not self.files:
            raise JobError(
                f"{location} has no Parquet, JSON Lines, .npz or image files, and no CSV files, shards or saved "
                "dataset. Correct this source's `path`."
            )
        if faults := self.chosen.faults:
            others = f" `raytrain inspect` lists all {len(faults):,} faults." if len(faults) > 1 else ""
            raise self._with_doubts(faults[0] + others)
        # The findings are cached with the rows, and depend on files that are not read. Images are paired by their path.
        findings = [asdict(finding) for finding in self.findings]
        self.settings = schema.settings | {"source": [location.path, source.columns, *findings]}

    def block_reader(self) -> BlockReader:
        """Reads and checks the source's first rows."""
        block_reader, _ = self._open()
        return block_reader

    def read_tasks(self) -> list[ReadTask]:
        block_reader, row_readers = self._open()
        tasks = [task for row_reader in row_readers for task in block_reader.tasks(row_reader)]
        return [partial(_run_with_findings, tasks[0], self.findings), *tasks[1:]]

    def _open(self) -> tuple[BlockReader, Iterator[RowReader]]:
        try:
            return BlockReader.from_head(self.chosen.row_readers(), self._schema, self._columns, self._location)
        except JobError as error:
            raise self._with_doubts(str(error)) from None

    def _with_doubts(self, message: str) -> JobError:
        """The files that were passed over may be the ones that the user meant."""
        doubts = [finding.text for finding in self.findings if not finding.is_correction]
        return JobError("\n".join([message, *doubts]))


def _run_with_findings(task: ReadTask, findings: list[Finding]) -> Arrays:
    return with_findings(task(), findings)


def open_dataset(dataset: Any, source: Source, schema: RowSchema) -> tuple[BlockReader, Iterator[RowReader]]:
    """Checks a Python dataset's first rows. The readers come lazily, so that a Ray dataset is never all in memory."""
    name = source.name or source.path
    dataset = split_of(dataset, name, source.split)
    row_readers = dataset_row_readers(dataset, name, schema.positional, schema.decodes_images)
    return BlockReader.from_head(row_readers, schema, source.columns, name, class_names=dataset_classes(dataset))
