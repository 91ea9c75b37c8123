"""Understands a dataset's repository on the Hugging Face Hub, whose address is `hf://datasets/ID@REVISION/PATH`."""

import re
from contextlib import suppress

import yaml

from raytrain_app.errors import format_list
from raytrain_app.integrations.hub_files import HUB_ROOT, HUB_SCHEME, HubPath, current_commit
from raytrain_app.utils.storage import Location

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def is_on_hub(location: Location) -> bool:
    return location.root == HUB_ROOT


def pinned(location: Location) -> Location:
    """Returns an address on the Hub with the commit at which its revision is now."""
    if not str(location).startswith(HUB_SCHEME):
        return location
    path = HubPath.parse(location.path)
    if path.is_pinned:
        return location
    return Location(location.root, str(path._replace(revision=current_commit(path))))


def without_revision(location: Location) -> Location:
    if not is_on_hub(location):
        return location
    return Location(location.root, str(HubPath.parse(location.path)._replace(revision=None)))


def subset_faults(location: Location, tables: list[Location]) -> list[str]:
    """Refuses to pool a repository's subsets, which are datasets of their own with a folder each."""
    if not is_on_hub(location) or HubPath.parse(location.path).path or not (location / "README.md").is_file():
        return []
    subsets = []
    front_matter = _FRONT_MATTER.match((location / "README.md").read_bytes().decode(errors="replace"))
    with suppress(yaml.YAMLError, KeyError, TypeError):
        subsets = [
            config["config_name"] for config in yaml.safe_load(front_matter[1] if front_matter else "")["configs"]
        ]
    folders = sorted({file.parent.path.removeprefix(location.path) for file in tables})
    if len(subsets) < 2 or len(tables) < 2:
        return []
    return [
        f"{location} has the subsets {format_list(subsets)}. Add the folder of one to this source's `path`, or a glob "
        f"for its files. The folders are: {format_list(folder or '/' for folder in folders)}."
    ]
