"""Data that the release prepared is still found and read alike, and preparing it again gives the same."""

import shutil

import numpy as np
import pytest

from tests.released import release
from tests.released.compare import assert_kept
from tests.released.release import TASKS, read_json, recorded


def assert_recorded_batches(copy, task, brightness_tolerance):
    was = recorded()["batches"][task]
    now = release.batches(*copy.job(f"finished/{task}"))
    for split in ("training", "validation"):
        if images := was[split].get("inputs/images"):
            own = now[split]["inputs/images"]
            assert np.abs(np.array(own["brightness"]) - images["brightness"]).max() <= brightness_tolerance
            own["brightness"] = images["brightness"]
    assert_kept(was, now, 1e-5)


def stores(cache):
    """The manifests by their folders' names, for the stores of rows and for those of cameras."""
    rows, cameras = {}, {}
    for file in cache.glob("*/store.json"):
        manifest = read_json(file)
        is_camera = any(column["name"].startswith("jpeg") for column in manifest["columns"])
        (cameras if is_camera else rows)[file.parent.name] = manifest
    return rows, cameras


@pytest.mark.parametrize("task", TASKS)
def test_prepared_data_is_kept_and_gives_the_same_batches(copy, task):
    # The release's index is not trusted, because it also names the stores of sources that the release misread.
    stamps = {file: file.stat().st_ctime_ns for file in copy.cache.glob("*/*")}
    released_rows, _ = stores(copy.cache)
    assert_recorded_batches(copy, task, brightness_tolerance=4)
    assert {file: file.stat().st_ctime_ns for file in stamps} == stamps
    assert stores(copy.cache)[0] == released_rows


def test_preparing_the_sources_again_gives_the_same_stores(copy):
    released_rows, released_cameras = stores(copy.cache)
    assert (len(released_rows), len(released_cameras)) == (5, 1)
    shutil.rmtree(copy.cache)
    for task in TASKS:
        assert_recorded_batches(copy, task, brightness_tolerance=4)
    rows, cameras = stores(copy.cache)
    assert rows == released_rows
    assert [*map(without_bytes, cameras.values())] == [*map(without_bytes, released_cameras.values())]


def without_bytes(manifest):
    """The bytes of a JPEG depend on the codec's version, and so does the name of its store."""
    columns = [[column[key] for key in ("name", "dtype", "shape", "total")] for column in manifest["columns"]]
    return manifest | {"columns": columns}
