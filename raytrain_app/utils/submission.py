"""Handles paths under `ray job submit`, which runs a job in a copy of its folder and deletes that copy afterwards."""

import os
from contextlib import suppress
from pathlib import Path

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# Ray sets this environment variable in the driver of a submitted job.
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
# Ray unpacks each submitted folder below a folder of this name.
_WORKING_FOLDERS = "working_dir_files"


def is_submitted() -> bool:
    """Returns whether `ray job submit` started this process."""
    return JOB_CONFIG_VARIABLE in os.environ


def reenter_folder() -> None:
    """Enters the working folder again if it has been deleted and replaced.

    When several nodes run on one machine, each unpacks the working folder over the previous copy. That leaves the
    driver in a folder that no longer exists.
    """
    try:
        os.getcwd()
    except FileNotFoundError:
        with suppress(OSError, KeyError):
            os.chdir(os.environ["PWD"])


def is_in_job_folder(location: Location) -> bool:
    """Returns whether the location is inside Ray's temporary copy of a submitted folder."""
    return location.is_local and f"/{_WORKING_FOLDERS}/" in f"{location.path}/"


def durable_path(path: str, key: str) -> str:
    """Returns the full path or URI of an output folder. Raises JobError if Ray would delete that folder."""
    location = Location.of(path)
    if is_in_job_folder(location):
        raise JobError(
            f"{key} is {path}, inside the job's working folder, which other nodes do not share and Ray deletes. "
            f"Add {key}=s3://BUCKET/FOLDER, or the full path of a folder that every node mounts."
        )
    return str(location)


def portable_path(location: Location) -> str:
    """Returns the path or URI by which a later run finds the same input.

    An input inside the submitted folder keeps a relative path, because each submission gets a new copy of that folder.
    """
    if is_in_job_folder(location) and Path(location.path).is_relative_to(Path.cwd()):
        return os.path.relpath(location.path)
    return str(location)


def hint_for_missing(location: Location) -> str:
    """Returns text to append to an error, which says why a submitted job may not find a local path. It may be empty."""
    if not is_submitted() or not location.is_local:
        return ""
    if is_in_job_folder(location):
        return " `ray job submit` does not upload what .gitignore lists. Put large data in object storage."
    return " This path is on the cluster's head, not the machine that submitted. Put the data in object storage."
