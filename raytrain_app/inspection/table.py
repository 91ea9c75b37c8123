"""Inspects a dataset that is not a robot's: tables in any format that training reads, or folders of images.

It chooses the built-in task that suits the columns, and then runs training's own readers and converters for that task.
What they accept here, `raytrain check` accepts too.
"""

from typing import Any

from raytrain_app.config.data import Source
from raytrain_app.data.formats.files import base_folder, is_glob, with_suffix
from raytrain_app.data.formats.images import files_by_subfolder, image_reader
from raytrain_app.data.formats.memory import explain_memory_errors
from raytrain_app.data.formats.selection import ChosenFiles, choose_files
from raytrain_app.data.formats.suffixes import IMAGE_SUFFIXES
from raytrain_app.errors import JobError, format_list
from raytrain_app.inspection.faults import FaultList
from raytrain_app.inspection.mapped_rows import MappedRows, with_typed_cells
from raytrain_app.inspection.parts import first_column_names, first_rows, read_parts
from raytrain_app.inspection.summary import TableSummary
from raytrain_app.inspection.task_choice import NO_TASK, TaskChoice, captioned, choose_task, classification
from raytrain_app.inspection.trial import Trial
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location


def inspect_table(location: Location, console: Console) -> list[dict[str, Any]]:
    """Prints the columns and the faults of the tables or images at `location`.

    Returns the keys, beside `path`, of a source for each split. There are none if no job can use the data.
    """
    task = _choose_task(location)
    chosen_by_split = {split: _choose_files(location, task, split) for split in ("train", "validation")}
    if chosen_by_split["train"].files == chosen_by_split["validation"].files:
        del chosen_by_split["validation"]

    faults = FaultList()
    trials = []
    for split, chosen in chosen_by_split.items():
        if len(chosen_by_split) > 1:
            console.info(f"split: {split}", style="bold")
        faults.add_all("files", chosen.faults)
        faults.add_findings(chosen.findings)
        inspect_files = _inspect_tables if chosen.images is None else _inspect_images
        trials.append(inspect_files(location, chosen, task, faults, console))
    faults.show(console)
    if faults:
        return []

    console.info(f"\n{trials[0].advice()} {task.remark}".rstrip())
    keys = {"columns": dict(task.columns)} if task.columns else {}
    if len(chosen_by_split) == 1:
        return [keys]
    return [{"name": "train", **keys}, {"name": "validation", "split": "validation", **keys}]


def _choose_files(location: Location, task: TaskChoice, split: str = "train") -> ChosenFiles:
    source = Source.model_validate({"path": str(location), "columns": task.columns, "split": split})
    # Without a task, the files are those that the one with the fewest columns would read.
    schema = choose_task(["target"]).schema if task.name is None else task.schema
    return choose_files(location, schema, source)


def _choose_task(location: Location) -> TaskChoice:
    """Sees what a classifier would read, because it uses a folder's labels and metadata where diffusion would not."""
    classifier = classification({})
    chosen = _choose_files(location, classifier)
    if not chosen.files:
        hints = "".join(f"\n{finding.text}" for finding in chosen.findings)
        raise JobError(f"{location} has no meta/info.json, tables or images. Give the folder that holds them.{hints}")
    if chosen.images is None:
        return choose_task(first_column_names(chosen.files), first_rows(chosen.files))

    has_classes = len(chosen.images.class_names) > 1 and not is_glob(location)
    subfolders = files_by_subfolder(base_folder(location), chosen.files).keys() - {""}
    if "x" in subfolders and not has_classes:
        return choose_task(["x", "target"])
    with_captions = _choose_files(location, captioned({})).images
    if with_captions is not None and with_captions.rows:
        return captioned({"target": "image"})
    if has_classes:
        return classification({"x": "image", "target": "label"})
    are_pairs = len(subfolders) > 1 and "target" not in subfolders and not is_glob(location)
    task = choose_task(["target"])
    return choose_task(["x", "target"]) if are_pairs and _choose_files(location, task).faults else task


def _inspect_tables(
    location: Location, chosen: ChosenFiles, task: TaskChoice, faults: FaultList, console: Console
) -> Trial:
    summary = TableSummary()
    trial = Trial(task, faults)
    mapped = MappedRows(task, faults)
    for file in chosen.files:
        for part in read_parts(file, mapped.reads, faults):
            with explain_memory_errors(file):
                summary.add(with_typed_cells(part))
            for rows in mapped.of(part):
                trial.add(rows)
    if not summary.column_names and faults:
        raise JobError(f"{location} cannot be opened:\n{faults}")

    noun = "files" if len(chosen.files) > 1 else "file"
    console.info(f"{location}: {summary.row_count:,} rows in {len(chosen.files):,} {noun}")
    for line in summary.describe_columns():
        console.info(f"  {line}")
    for line in mapped.describe_classes():
        console.info(line)
    faults.add_findings(summary.findings(mapped.reads))
    if not summary.row_count:
        faults.add("files", f"{location} has no rows. Write some.")
    elif task.name is None:
        faults.add("columns", f"{NO_TASK} The columns are: {format_list(summary.column_names)}.")
    trial.finish()
    return trial


def _inspect_images(
    location: Location, chosen: ChosenFiles, task: TaskChoice, faults: FaultList, console: Console
) -> Trial:
    folder = chosen.images
    assert folder is not None, "the files are images"
    root = base_folder(folder.root)
    images = with_suffix(chosen.files, IMAGE_SUFFIXES)
    subfolders = files_by_subfolder(root, images)
    folder_lines = [f"{root / name if name else root}: {len(files):,} images" for name, files in subfolders.items()]
    for line in FaultList.capped(folder_lines, total=len(folder_lines), noun="folders"):
        console.info(line)

    trial = Trial(task, faults)
    mapped = MappedRows(task, faults)
    if folder.rows:
        try:
            # The rows hold only the images' names, and those are decoded one at a time.
            for rows in mapped.of(folder.reader()(mapped.reads, None)):
                trial.add(rows)
        except JobError as error:
            faults.add("files", str(error))
    trial.finish()

    if folder.faults:
        # Images that belong to no row are decoded too, so that mending the folder uncovers no further fault.
        files_in_rows = {file for row in folder.rows for file in row.values()}
        loose_rows = [{"target": file} for file in images if file not in files_in_rows]
        if loose_rows:
            subject = "the unpaired images" if folder.rows else "the images"
            loose_trial = Trial(choose_task(["target"]), faults, subject=subject)
            loose_trial.add_images(image_reader(root, loose_rows))
            loose_trial.finish()
    return trial
