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
def test_prepared_data_is_found_by_its_key_and_gives_the_same_batches(copy, task):
    # With the size and time of each file kept, only the cache can give these batches.
    for file in [*copy.root.glob("data/**/*.mp4"), *copy.root.glob("data/*/data/*/*"), *copy.root.glob("data/*.*")]:
        file.write_bytes(bytes(file.stat().st_size))
    release.set_times(copy.root / "data")
    before = set(copy.cache.rglob("*"))
    assert_recorded_batches(copy, task, brightness_tolerance=1)
    assert set(copy.cache.rglob("*")) == before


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
