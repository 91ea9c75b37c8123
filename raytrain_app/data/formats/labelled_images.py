"""Reads folders of images that bring labels or captions.

Each image is the column `image`. Its `label` is the subfolder that it is in, and its `text` is the `.txt` file of the
same name. A folder with a metadata file is instead read as that table.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.column_map import ColumnMap, Columns, sorted_class_names
from raytrain_app.data.formats.files import base_folder, file_row_readers, with_suffix
from raytrain_app.data.formats.images import ImageFolder, describe_files, files_by_subfolder
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.formats.splits import SPLIT_WORD, choose_split
from raytrain_app.data.formats.suffixes import IMAGE_SUFFIXES
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

# Subfolders that all have names like these hold the parts of each sample, and not classes.
_COLUMN_FOLDER = re.compile(
    r"((train|test|val|valid)[_-]?)?(x|y|images?|imgs?|jpegimages|inputs?|sources?|targets?|outputs?|masks?|labels?"
    r"|annotations?|segmentation\w*|gt|ground_?truth|depth|rgb|lr|hr|noisy|clean)",
    re.IGNORECASE,
)
# A class may happen to be called `x`. It is taken for one if there are more other subfolders than this.
_MAX_OTHER_FOLDERS = 2
_MAX_LISTED_CLASSES = 5


def are_paired(location: Location, images: list[Location], required: Sequence[str], reads: ColumnFilter) -> bool:
    """Returns whether the folder has a subfolder for each column, or is meant to."""
    subfolders = set(files_by_subfolder(base_folder(location), images)) - {""}
    columns = {name for name in subfolders if reads(name) and name not in LABEL_COLUMNS}
    return bool(columns) and (columns >= set(required) or len(subfolders - columns) <= _MAX_OTHER_FOLDERS)


def split_folder(location: Location, images: list[Location], split: str) -> Location:
    """Returns the subfolder for a source's `split` if the images are divided so, and otherwise the folder itself."""
    root = base_folder(location)
    names = sorted(files_by_subfolder(_only_branch(root, images), images).keys() - {""})
    splits = [name for name in names if SPLIT_WORD.fullmatch(name.lower())]
    # One class among many may well be called `train`.
    if len(splits) < 2 or len(splits) <= len(names) / 2:
        return root
    chosen = choose_split(splits, split)
    if chosen is None:
        raise JobError(f"{root} has the splits {format_list(splits)}, and none is for `split: {split}`. Name one.")
    return _only_branch(root, images) / chosen


def label_images(
    root: Location, files: list[Location], schema: RowSchema, columns: Columns, unlabelled: ImageFolder
) -> ImageFolder:
    """Gives the images below `root` their labels and captions. `unlabelled` has the faults if there are none."""
    images = with_suffix(files, IMAGE_SUFFIXES)
    if not images:
        return unlabelled
    class_root = _only_branch(root, images)
    subfolders = files_by_subfolder(class_root, images)
    folder_names = sorted_class_names(subfolders.keys() - {""})
    are_columns = len(folder_names) > 1 and all(_COLUMN_FOLDER.fullmatch(name) for name in folder_names)
    has_classes = bool(folder_names) and not are_columns
    captions = {_stem(file): file for file in with_suffix(files, (".txt",))}
    has_captions = any(_stem(image) in captions for image in images)

    available = ["image", *(["label"] if has_classes else []), *(["text"] if has_captions else [])]
    column_map = ColumnMap.for_names(schema, columns, available)
    missing = [name for name in column_map.required_sources if name not in available]
    if missing or not column_map.reads("image") or (are_columns and not columns):
        faults = unlabelled.faults or [f"{root} gives the columns {format_list(available)}. Name those in `columns`."]
        if schema.text_role(missing[0] if missing else "") == "text":
            faults = [f"{root} is a folder of images without captions."]
        advice = _advice(schema, missing, has_classes=has_classes and len(folder_names) > 1)
        return replace(unlabelled, rows=[], faults=[f"{faults[0]}{advice}"])

    rows: dict[Location, dict[str, Any]] = {image: {"image": image} for image in images}
    findings = []
    faults = []
    if has_classes and column_map.reads("label"):
        for class_id, name in enumerate(folder_names):
            for image in subfolders[name]:
                rows[image]["label"] = class_id
        if loose := subfolders.get(""):
            findings.append(Finding(f"Images outside the class folders are left out: {describe_files(loose)}."))
            rows = {image: row for image, row in rows.items() if "label" in row}
    elif has_classes and len(folder_names) > 1 and not column_map.reads("text"):
        names = format_list(folder_names, _MAX_LISTED_CLASSES)
        text = (
            f"The images of the folders {names} are used alike. To condition on those as classes, give this source "
            f"`columns: {{x: label}}`. If you mean to pool them, give the path as {root / '**/*'}."
        )
        findings.append(Finding(text))
    if has_captions and column_map.reads("text"):
        for image, row in rows.items():
            row["text"] = captions.get(_stem(image))
            if row["text"] is None:
                faults.append(f"{image} has no caption. Add a .txt file of the same name, which may be empty.")
    complete_rows = [row for row in rows.values() if None not in row.values()]
    class_names = [unicodedata.normalize("NFC", name) for name in folder_names]
    return ImageFolder(root, complete_rows, findings=findings, faults=faults, class_names=class_names)


def unlisted_findings(metadata: list[Location], images: list[Location]) -> Iterator[Finding]:
    """Names the images that no row of the metadata names. A fault in the metadata is named when its rows are read."""
    with suppress(JobError):
        listed = set()
        for file in metadata:
            for reader in file_row_readers(file):
                rows = reader(lambda name: name.endswith("file_name"), None)
                paths = [path for name in rows.table.column_names for path in rows.python_values(name)]
                listed |= {
                    os.path.normpath((file.parent / str(path).strip().replace("\\", "/")).path) for path in paths
                }
        if listed and (unlisted := [image for image in images if image.path not in listed]):
            yield Finding(f"Images that {metadata[0].name} does not list are left out: {describe_files(unlisted)}.")


def _advice(schema: RowSchema, missing: list[str], has_classes: bool) -> str:
    roles = {schema.text_role(name) for name in missing}
    if "text" in roles:
        return (
            " Put a .txt file of the same name beside each image, or list the images in a metadata.jsonl or "
            "metadata.csv with the columns file_name and text."
        )
    if "quantity" in roles and has_classes:
        return " If the subfolders are classes, set task.loss to cross_entropy."
    return " For classes, give each a subfolder of its own." if "class" in roles else ""


def _only_branch(root: Location, images: list[Location]) -> Location:
    """Passes through folders such as `images/`, which hold nothing but further folders."""
    while len(subfolders := files_by_subfolder(root, images)) == 1 and "" not in subfolders:
        inner = root / next(iter(subfolders))
        if "" in files_by_subfolder(inner, images):
            break
        root = inner
    return root


def _stem(file: Location) -> str:
    return file.path.rpartition(".")[0]
