"""Chooses whether a source's tables or its images are read, and names the data files that are then passed over."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from raytrain_app.config.data import Source
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import files
from raytrain_app.data.formats.arrow_files import saved_data_files
from raytrain_app.data.formats.column_map import ColumnMap, names_images
from raytrain_app.data.formats.hub_repositories import is_on_hub, subset_faults
from raytrain_app.data.formats.images import ImageFolder, describe_files, group_images
from raytrain_app.data.formats.labelled_images import are_paired, label_images, split_folder, unlisted_findings
from raytrain_app.data.formats.parquet import is_string
from raytrain_app.data.formats.records import RowReader
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.formats.splits import files_of_split, pooled_part_findings, pooled_split_findings
from raytrain_app.data.formats.suffixes import (
    ARROW_SUFFIXES,
    COMMON_IMAGE_SUFFIXES,
    IMAGE_SUFFIXES,
    JSON_SUFFIXES,
    SHARD_SUFFIXES,
)
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".exr", ".hdr", ".dcm", ".nii", ".nii.gz", ".dng", ".cr2", ".nef")
_TABLE_NAME = re.compile(
    r".*\.(parquet|pq|jsonl|ndjson|npz|npy|csv|tsv|xlsx|arrow|feather|orc|avro|h5|hdf5|mat|pt|pkl|tfrecords?|tar)"
    r"(\.(gz|zst|bz2|xz|snappy))?"
)
# Beside images, these hold labels or captions. Beside tables, they are only a description.
_ANNOTATION_SUFFIXES = (".json", ".json.gz", ".txt", ".xml", ".caption", ".cls")
_DOCUMENT_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|credits|requirements|info|dataset_infos?|state|"
    r"\w*sums?)\b.*"
)
_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


@dataclass(frozen=True)
class ChosenFiles:
    """The files that a source is read from. There may be none."""

    files: list[Location]
    # With this, the files are these images and their captions. Without it, they are tables.
    images: ImageFolder | None = None
    findings: list[Finding] = field(default_factory=list)
    # A job cannot use the source while it has any of these.
    faults: list[str] = field(default_factory=list)

    def row_readers(self) -> Iterator[RowReader]:
        if self.images is not None:
            yield self.images.reader()
            return
        for file in self.files:
            yield from files.file_row_readers(file)


def choose_files(location: Location, schema: RowSchema, source: Source) -> ChosenFiles:
    """Chooses for a task with this schema, and for the source's `columns` and `split`."""
    all_files = files.list_files(location)
    chosen = _Chooser(location, all_files, schema, source).choose()
    findings = [*chosen.findings, *_link_findings(files.broken_links(location, all_files), schema.reads_images)]
    if missed := files.missed_by_release(location, chosen.files):
        text = f"`**` matches any number of folders. This run began without {describe_files(missed)}."
        findings.append(Finding(text, is_correction=True))
    return replace(chosen, findings=findings)


@dataclass(frozen=True)
class _Chooser:
    """Labels, captions and the fallback formats are used only where the rest of a folder is not enough for the task.

    That keeps the rows of a stored run, which may have begun when they were passed over.
    """

    location: Location
    all_files: list[Location]
    schema: RowSchema
    source: Source

    def choose(self) -> ChosenFiles:
        images = files.with_suffix(self.all_files, IMAGE_SUFFIXES) if self.schema.reads_images else []
        if self.location.is_file() and not images:
            return ChosenFiles(self.all_files)

        groups = files.tables_by_format(self.all_files)
        # A table beside many images is taken to be only their description.
        image_count = len(files.with_suffix(images, COMMON_IMAGE_SUFFIXES))
        are_images = image_count > len(_joined(groups))
        if images and not are_images:
            are_images = _are_annotations(_joined(groups), images) and not self._has_columns(groups, as_named=True)

        fallback_groups = files.fallback_tables_by_format(self.all_files)
        uses_fallback = bool(fallback_groups) and self._are_descriptions(groups)
        saved_files = saved_data_files(self.all_files) if uses_fallback else []
        if uses_fallback:
            groups = [saved_files] if saved_files else fallback_groups
        if are_images:
            chosen = self._images(images)
            # Beside shards, and in a repository of tables, a few images are previews.
            shard_count = len(files.with_suffix(_joined(groups), SHARD_SUFFIXES))
            may_be_previews = chosen.faults or is_on_hub(self.location) or shard_count >= image_count
            has_metadata = any(file.name in _METADATA_NAMES for file in _joined(groups))
            if not may_be_previews or has_metadata or not self._has_columns(groups, as_named=False):
                return chosen
        skipped = _without(self.all_files, _joined(groups))
        if saved_files:
            skipped = _without(skipped, files.with_suffix(skipped, ARROW_SUFFIXES))
        chosen = self._tables(groups, skipped, chooses_split=uses_fallback or is_on_hub(self.location))
        if (saved_files or is_on_hub(self.location)) and not files.is_glob(self.location):
            return replace(chosen, findings=[*chosen.findings, *pooled_part_findings(self.location, chosen.files)])
        return chosen

    def _tables(self, groups: list[list[Location]], skipped: list[Location], chooses_split: bool) -> ChosenFiles:
        location = self.location
        tables = _joined(groups)
        is_glob = files.is_glob(location)
        faults = []
        findings = []
        if len(groups) > 1 and not is_glob:
            examples = " and ".join(group[0].name for group in groups)
            faults.append(
                f"{location} has tables in several formats, such as {examples}. Choose with a glob, as in /*.parquet."
            )
        if chooses_split and not is_glob:
            tables, unnamed = files_of_split(location, tables, self.source.split)
            faults += subset_faults(location, tables)
            if unnamed:
                findings.append(
                    Finding(f"Files that are named after no split are left out: {describe_files(unnamed)}.")
                )
        passes_images = bool(files.with_suffix(skipped, IMAGE_SUFFIXES)) and self.schema.reads_images
        if passes_images and _has_image_paths(tables):
            skipped = _without(skipped, files.with_suffix(skipped, IMAGE_SUFFIXES))
        findings += _skipped_findings(skipped, are_images=False, reads_images=self.schema.reads_images)
        findings += pooled_split_findings(files.base_folder(location), tables)
        return ChosenFiles(tables, findings=findings, faults=faults)

    def _images(self, images: list[Location]) -> ChosenFiles:
        column_map = ColumnMap(self.schema, self.source.columns)
        required = column_map.required_sources
        folder = group_images(self.location, images, required, column_map.reads)
        used_files = images
        skipped = _without(self.all_files, images)
        is_enough = not folder.faults and not self.source.columns
        if not is_enough and not are_paired(self.location, images, required, column_map.reads):
            root = split_folder(self.location, images, self.source.split)
            own_files = [file for file in self.all_files if file.path.startswith(root.path + "/")]
            own_images = files.with_suffix(own_files, IMAGE_SUFFIXES)
            metadata = [file for file in own_files if file.name in _METADATA_NAMES]
            if metadata and (len(required) > 1 or self.source.columns):
                findings = list(unlisted_findings(metadata, own_images))
                return ChosenFiles(metadata, findings=findings, faults=_metadata_faults(metadata))
            folder = label_images(root, own_files, self.schema, self.source.columns, unlabelled=folder)
            captions = [value for row in folder.rows for value in row.values() if isinstance(value, Location)]
            used_files = list(dict.fromkeys([*own_images, *captions])) or images
            skipped = _without(own_files, used_files)
        findings = [*_skipped_findings(skipped, are_images=True, reads_images=True), *folder.findings]
        return ChosenFiles(used_files, images=folder, findings=findings, faults=folder.faults)

    def _are_descriptions(self, groups: list[list[Location]]) -> bool:
        """Returns whether these tables, if there are any, are only `.json` files with nothing for the task."""
        tables = _joined(groups)
        if len(files.with_suffix(tables, JSON_SUFFIXES)) < len(tables):
            return False
        column_map = ColumnMap(self.schema, self.source.columns)
        names = _column_names(tables)
        return not any(column_map.reads(name) for name in names) or bool(column_map.missing(names))

    def _has_columns(self, groups: list[list[Location]], as_named: bool) -> bool:
        """Returns whether the first table has the task's columns, and so is data whatever it is called."""
        names = _column_names(_joined(groups))
        columns = self.source.columns
        column_map = ColumnMap(self.schema) if as_named else ColumnMap.for_names(self.schema, columns, names)
        return bool(names) and set(column_map.required_sources) <= set(names)


def _joined(groups: list[list[Location]]) -> list[Location]:
    return sorted((file for group in groups for file in group), key=str)


def _without(all_files: list[Location], chosen: list[Location]) -> list[Location]:
    chosen_paths = {file.path for file in chosen}
    return [file for file in all_files if file.path not in chosen_paths]


def _metadata_faults(metadata: list[Location]) -> list[str]:
    """Two files in one folder would give each image twice."""
    counts = Counter(file.parent for file in metadata)
    return [f"{folder} has several metadata files. Keep one of them." for folder, count in counts.items() if count > 1]


def _link_findings(links: list[Location], reads_images: bool) -> Iterator[Finding]:
    images = files.with_suffix(links, IMAGE_SUFFIXES) if reads_images else []
    tables = [file for group in files.tables_by_format(links) for file in group]
    if missing := tables + images:
        yield Finding(f"Links that lead nowhere are left out: {describe_files(missing)}. Fetch or remove them.")


def _are_annotations(tables: list[Location], images: list[Location]) -> bool:
    """Returns whether the tables, if there are any, are just descriptions or one JSON file for each image."""
    image_stems = {image.path.rpartition(".")[0] for image in images}
    for table in tables:
        is_sidecar = table.path.endswith(".json") and table.path.removesuffix(".json") in image_stems
        if not is_sidecar and table.name not in ("metadata.jsonl", "dataset_info.json", "info.json"):
            return False
    return True


def _column_names(tables: list[Location]) -> Sequence[str]:
    """Returns the columns of the first table's first row, or none if that cannot be read."""
    with suppress(JobError):
        for reader in files.file_row_readers(tables[0]) if tables else ():
            return reader(lambda name: False, 1).all_column_names
    return []


def _has_image_paths(tables: list[Location]) -> bool:
    with suppress(JobError):
        for reader in files.file_row_readers(tables[0]) if tables else ():
            rows = reader(lambda name: True, 1)
            return any(is_string(field.type) and names_images(rows, field.name) for field in rows.table.schema)
    return False


def _skipped_findings(skipped: list[Location], are_images: bool, reads_images: bool) -> Iterator[Finding]:
    skipped = [file for file in skipped if not _DOCUMENT_NAME.fullmatch(file.name.lower())]
    tables = [file for file in skipped if _TABLE_NAME.fullmatch(file.name.lower())]
    unread_images = files.with_suffix(skipped, _UNREAD_IMAGE_SUFFIXES)
    if are_images:
        if unread_images:
            yield Finding(f"Pillow cannot read {describe_files(unread_images)}, so they are left out. Convert them.")
        if annotations := tables + files.with_suffix(skipped, _ANNOTATION_SUFFIXES):
            yield Finding(
                f"The images are read, and not {describe_files(annotations)}, so no labels or captions there are used. "
                "To read a table, name it in this source's `path`. Its columns may hold the images' paths."
            )
        return
    if tables:
        yield Finding(
            f"The other tables are read, and not {describe_files(tables)}. "
            "Give them a source of their own, in a format that is read, or leave them out with a glob in `path`."
        )
    if reads_images and (images := files.with_suffix(skipped, IMAGE_SUFFIXES) + unread_images):
        yield Finding(
            f"The tables are read, and not the images in {describe_files(images)}. "
            "Choose one or the other with a glob in this source's `path`."
        )
