"""Inspects a dataset that is not a robot's: tables in any format that training reads, or folders of images.

It chooses the built-in task that suits the columns, and then runs training's own readers and converters for that task.
What they accept here, `raytrain check` accepts too.
"""

from functools import partial

from raytrain_app.core.spec import Table
from raytrain_app.data.formats.files import base_folder
from raytrain_app.data.formats.images import files_by_subfolder, group_images, image_reader
from raytrain_app.data.formats.memory import explain_memory_errors
from raytrain_app.data.formats.selection import ChosenFiles, choose_files
from raytrain_app.data.formats.tables import is_used_column
from raytrain_app.errors import JobError, format_list
from raytrain_app.inspection.faults import FaultList
from raytrain_app.inspection.parts import first_column_names, read_parts
from raytrain_app.inspection.summary import TableSummary
from raytrain_app.inspection.task_choice import NO_TASK, choose_task
from raytrain_app.inspection.trial import Trial
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location


def inspect_table(location: Location, console: Console) -> bool:
    """Prints the columns and the faults of the tables or images at `location`. Returns whether a job can use them."""
    chosen = choose_files(location, image_columns=["target"])
    if not chosen.files:
        hints = "".join(f"\n{finding.text}" for finding in chosen.findings)
        raise JobError(f"{location} has no meta/info.json, tables or images. Give the folder that holds them.{hints}")
    faults = FaultList()
    faults.add_all("files", chosen.faults)
    faults.add_findings(chosen.findings)
    inspect_files = _inspect_images if chosen.are_images else _inspect_tables
    trial = inspect_files(location, chosen, faults, console)

    faults.show(console)
    if not faults:
        console.info(f"\n{trial.advice()}")
    return not faults


def _inspect_tables(location: Location, chosen: ChosenFiles, faults: FaultList, console: Console) -> Trial:
    task = choose_task(first_column_names(chosen.files))
    summary = TableSummary()
    trial = Trial(task, faults)
    for file in chosen.files:
        for part in read_parts(file, task.reads, faults):
            with explain_memory_errors(file):
                summary.add(part)
            trial.add(part)
    if not summary.column_names and faults:
        raise JobError(f"{location} cannot be opened:\n{faults}")

    noun = "files" if len(chosen.files) > 1 else "file"
    console.info(f"{location}: {summary.row_count:,} rows in {len(chosen.files):,} {noun}")
    for line in summary.describe_columns():
        console.info(f"  {line}")
    faults.add_findings(summary.findings(task.reads))
    if not summary.row_count:
        faults.add("files", f"{location} has no rows. Write some.")
    elif task.name is None:
        faults.add("columns", f"{NO_TASK} The columns are: {format_list(summary.column_names)}.")
    trial.finish()
    return trial


def _inspect_images(location: Location, chosen: ChosenFiles, faults: FaultList, console: Console) -> Trial:
    root = base_folder(location)
    subfolders = files_by_subfolder(root, chosen.files)
    folder_lines = [f"{root / name if name else root}: {len(files):,} images" for name, files in subfolders.items()]
    for line in FaultList.capped(folder_lines, total=len(folder_lines), noun="folders"):
        console.info(line)

    task = choose_task(["x", "target"] if "x" in subfolders else ["target"])
    assert isinstance(task.layout, Table), "both tasks read tables"
    folder = group_images(location, chosen.files, task.layout.columns, partial(is_used_column, task.layout))
    faults.add_all("files", folder.faults)
    faults.add_findings(folder.findings)
    trial = Trial(task, faults)
    if folder.rows:
        trial.add_images(folder.reader())
    trial.finish()

    if folder.faults:
        # Images that belong to no row are decoded too, so that mending the folder uncovers no further fault.
        files_in_rows = {file for row in folder.rows for file in row.values()}
        loose_rows = [{"target": file} for file in chosen.files if file not in files_in_rows]
        if loose_rows:
            loose_trial = Trial(
                choose_task(["target"]), faults, subject="the unpaired images" if folder.rows else "the images"
            )
            loose_trial.add_images(image_reader(root, loose_rows))
            loose_trial.finish()
    return trial
