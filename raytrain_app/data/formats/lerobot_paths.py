"""Fills in the path templates of a LeRobot dataset, and finds the files on disk that fit a template.

Datasets use the placeholder names of either version, so a placeholder is recognised by a word in its name. A template
comes from the dataset and is not trusted, so it never reaches `str.format`.
"""

import posixpath
import re

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# This matches a placeholder in a path template, such as `{video_key}` or `{chunk_index:03d}`.
_PLACEHOLDER = re.compile(r"\{(?P<name>\w*)(?::(?P<width>0?\d?)d)?\}")


def path_in_dataset(
    root: Location, template: str, chunk_index: int = 0, file_index: int = 0, camera: str = ""
) -> Location:
    """Fills in a path template, and refuses a path that leads outside the dataset."""

    def fill(placeholder: re.Match[str]) -> str:
        if _is_camera(placeholder):
            return camera
        number = chunk_index if "chunk" in placeholder["name"] else file_index
        width = placeholder["width"] or ""
        return format(number, f"{width}d")

    path = posixpath.normpath(_PLACEHOLDER.sub(fill, template))
    leads_outside = (path + "/").startswith(("/", "../"))
    is_malformed = "{" in path or "\0" in path
    if leads_outside or is_malformed:
        raise JobError(f"{root}'s metadata names {path!r}, which is no path inside the dataset. Correct it.")
    return root / path


def files_fitting(root: Location, template: str, camera: str = "") -> dict[Location, int]:
    """Returns the files that the template gives for some numbers, in order of those, each with its file number."""
    # This raises for a template that leads outside the dataset.
    path_in_dataset(root, template, camera=camera)
    template = _PLACEHOLDER.sub(lambda placeholder: camera if _is_camera(placeholder) else placeholder[0], template)
    template = posixpath.normpath(template)
    # `split` also returns the two groups of each placeholder, so every third piece is literal text.
    literals = _PLACEHOLDER.split(template)[::3]
    pattern = re.compile(re.escape(root.path + "/") + r"(\d+)".join(map(re.escape, literals)))
    folder = posixpath.dirname(literals[0])

    numbers_by_file = {}
    for file in visible_files(root / folder if folder else root):
        match = pattern.fullmatch(file.path)
        if match:
            numbers_by_file[file] = [int(digits) for digits in match.groups()] or [0]
    return {file: numbers_by_file[file][-1] for file in sorted(numbers_by_file, key=numbers_by_file.__getitem__)}


def visible_files(folder: Location) -> list[Location]:
    """Returns the files at any depth below a folder, except those that are hidden or lie in a hidden folder."""
    if folder.is_file():
        return []
    return [file for file in folder.files() if "/." not in file.path.removeprefix(folder.path)]


def _is_camera(placeholder: re.Match[str]) -> bool:
    return "key" in placeholder["name"] or "cam" in placeholder["name"]
