"""What differs under `ray job submit`, which runs a job in a copy of its folder and deletes that afterwards."""

import os
from contextlib import suppress
from pathlib import Path

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def is_submitted() -> bool:
    return JOB_CONFIG in os.environ


def reenter_folder() -> None:
    """Nodes on one machine unpack the working folder over each other's, which leaves the driver in a deleted one."""
    try:
        os.getcwd()
    except FileNotFoundError:
        with suppress(OSError, KeyError):
            os.chdir(os.environ["PWD"])


def is_in_job_folder(location: Location) -> bool:
    return location.is_local and "/working_dir_files/" in location.path + "/"


def durable_path(path: str, key: str) -> str:
    """The full address of a place to write to."""
    location = Location.of(path)
    if is_in_job_folder(location):
        raise JobError(
            f"{key} is {path}, inside the job's working folder, which other nodes do not share and Ray deletes. "
            f"Add {key}=s3://BUCKET/FOLDER, or the full path of a folder that every node mounts."
        )
    return str(location)


def portable_path(location: Location) -> str:
    """The address by which a later run finds the same input. Each submission has a working folder of its own."""
    if is_in_job_folder(location) and Path(location.path).is_relative_to(Path.cwd()):
        return os.path.relpath(location.path)
    return str(location)


def hint_for_missing(location: Location) -> str:
    if not is_submitted() or not location.is_local:
        return ""
    if is_in_job_folder(location):
        return " `ray job submit` does not upload what .gitignore lists. Put large data in object storage."
    return " This path is on the cluster's head, not the machine that submitted. Put the data in object storage."
