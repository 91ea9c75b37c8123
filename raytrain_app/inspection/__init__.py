"""Implements `raytrain inspect`: what a dataset holds, what is wrong with it, and how to name it in a job.

Start at `inspect` below, which hands a dataset to `robot` if it is a LeRobot folder, and otherwise to `table`.
`robot` reads the data files through `scan`, in the columns that `vector_choice` picks. It checks their values with
`columns` and `dimensions`, and each camera with `camera`. All of them print what they find straight to the console.

`table` picks a task with `task_choice`, and reads the files through `parts`. `summary` describes their columns,
`mapped_rows` gives them the task's names, `trial` runs training's converters on them, and `chats` checks rows of
messages. What they find is gathered in `faults`.
"""

import yaml

from raytrain_app import demo
from raytrain_app.data.formats.files import is_glob
from raytrain_app.data.formats.hub_repositories import is_on_hub, pinned
from raytrain_app.demo.dataset import demo_dataset
from raytrain_app.errors import JobError
from raytrain_app.inspection.robot import inspect_robot
from raytrain_app.inspection.table import inspect_table
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location

# This width keeps YAML from wrapping the entry, which is printed on one line.
_UNLIMITED_WIDTH = 2**30


def inspect(path: str, console: Console) -> None:
    """Describes a dataset, and prints an entry for `data.sources` that names it.

    A fault in the data is a warning, and no entry is printed if no job could use the data. Only a dataset that cannot
    be opened at all raises `JobError`.
    """
    try:
        location = _locate_dataset(path)
        if _is_lerobot(location):
            robot_keys = inspect_robot(location, console)
            if robot_keys is None:
                console.info("\nThere is no entry for data.sources, because the state or the action is unclear.")
                return
            entries = [robot_keys]
        elif not (entries := inspect_table(location, console)):
            console.info("\nNo job can use this dataset as it is. Mend the faults above, and inspect it again.")
            return
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error}. Check your access to it.") from None
    console.info("\nFor data.sources:", style="bold")
    for keys in entries:
        # A dataset on the Hub is named with the commit that was inspected.
        entry = {"path": str(location) if is_on_hub(location) else path, **keys}
        entry_yaml = yaml.safe_dump(entry, default_flow_style=True, sort_keys=False, width=_UNLIMITED_WIDTH)
        console.info(f"- {entry_yaml.strip()}")


def _is_lerobot(location: Location) -> bool:
    """A robot's dataset may have lost its info.json, and a folder of images may have a `meta` of its own."""
    if location.is_file() or not (location / "meta").exists():
        return False
    return any((location / name).exists() for name in ("meta/info.json", "data", "videos"))


def _locate_dataset(path: str) -> Location:
    if path.startswith(demo.PREFIX):
        return demo_dataset(path, cache=Location.of("runs/.cache"))
    location = pinned(Location.of(path))
    if not location.exists() and not is_glob(location):
        raise JobError(f"{location} does not exist. Give a LeRobot folder, or a table's file or folder.")
    return location
