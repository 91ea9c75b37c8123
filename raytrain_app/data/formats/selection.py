"""Chooses whether a source's tables or its images are read, and names the data files that are then passed over."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import files
from raytrain_app.data.formats.images import COMMON_IMAGE_SUFFIXES, IMAGE_SUFFIXES, describe_files
from raytrain_app.errors import JobError, format_list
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
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")


@dataclass(frozen=True)
class ChosenFiles:
    """The files that a source is read from. There may be none."""

    files: list[Location]
    are_images: bool
    findings: list[Finding] = field(default_factory=list)
    # A job cannot use the source while it has any of these.
    faults: list[str] = field(default_factory=list)


def choose_files(location: Location, image_columns: Sequence[str] | None) -> ChosenFiles:
    """`image_columns` are the columns that the task requires. They are None if it cannot read images."""
    reads_images = image_columns is not None
    all_files = files.list_files(location)
    _refuse_saved_dataset(location, all_files)
    table_groups = [all_files] if location.is_file() else files.tables_by_format(all_files)
    tables = sorted((file for group in table_groups for file in group), key=str)
    images = files.with_suffix(all_files, IMAGE_SUFFIXES) if reads_images else []
    # A table beside many images is taken to be only their description.
    common_image_count = len(files.with_suffix(images, COMMON_IMAGE_SUFFIXES))
    are_images = common_image_count > len(tables)
    if images and not are_images:
        are_images = _are_annotations(tables, images) and not _has_columns(tables, image_columns or ())

    chosen = images if are_images else tables
    chosen_paths = {file.path for file in chosen}
    skipped = [file for file in all_files if file.path not in chosen_paths]
    findings = list(_skipped_findings(skipped, are_images, reads_images))
    findings += _link_findings(files.broken_links(location, all_files), reads_images)
    if not are_images:
        findings += _split_findings(location, tables)
    if missed := files.missed_by_release(location, chosen):
        text = f"`**` matches any number of folders. This run began without {describe_files(missed)}."
        findings.append(Finding(text, is_correction=True))
    faults = []
    if not are_images and len(table_groups) > 1 and not files.is_glob(location):
        examples = " and ".join(group[0].name for group in table_groups)
        faults.append(
            f"{location} has tables in several formats, such as {examples}. Choose with a glob, as in /*.parquet."
        )
    return ChosenFiles(chosen, are_images=are_images, findings=findings, faults=faults)


def _refuse_saved_dataset(location: Location, all_files: list[Location]) -> None:
    """Its JSON files would otherwise be taken for the tables."""
    names = {file.name for file in all_files}
    has_only_its_files = all(name.endswith((".arrow", ".json", ".md")) for name in names)
    if has_only_its_files and "state.json" in names and any(name.endswith(".arrow") for name in names):
        raise JobError(
            f"{location} was written by a Hugging Face dataset's save_to_disk, whose format is not read. Write it with "
            "to_parquet, or name a function that returns datasets.load_from_disk(...) as this source's `path`."
        )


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


def _has_columns(tables: list[Location], columns: Sequence[str]) -> bool:
    """Returns whether the first table has all these columns, and so is data whatever it is called."""
    if not tables:
        return False
    with suppress(JobError):
        for reader in files.file_row_readers(tables[0]):
            return set(columns) <= set(reader(lambda name: False, 1).all_column_names)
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
                "To read a table, name it in this source's `path`. To use both, put the images in its columns."
            )
        return
    if tables:
        yield Finding(
            f"Only Parquet, JSON Lines and .npz are read, and not {describe_files(tables)}. "
            "Convert them, or leave them out with a glob in this source's `path`."
        )
    if reads_images and (images := files.with_suffix(skipped, IMAGE_SUFFIXES) + unread_images):
        yield Finding(
            f"The tables are read, and not the images in {describe_files(images)}. "
            "Choose one or the other with a glob in this source's `path`."
        )


def _split_findings(location: Location, tables: list[Location]) -> Iterator[Finding]:
    """Names a folder that holds a dataset's training and test files together, as one from the Hub does."""
    folder = files.base_folder(location)
    splits = set()
    for file in tables:
        # The last word decides, because `train_test_data/test.parquet` is a test file.
        splits.update(_SPLIT_WORD.findall(file.path.removeprefix(folder.path).lower())[-1:])
    if "train" in splits and len(splits) > 1:
        yield Finding(
            f"The files are named after the splits {format_list(sorted(splits))}, and all are used alike. "
            "Choose the training files with a glob, and give held-out ones a source with `split: validation`."
        )
