"""Prepared data in object storage: large columns are split, and a node downloads each store once."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raytrain_app.data import store_copies
from raytrain_app.data.store import Store
from raytrain_app.data.store_writer import write_store
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location

VALUES = np.random.default_rng(0).random((1000, 250), np.float32)


@pytest.fixture
def new_node(tmp_path, monkeypatch):
    def move(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))

    move("driver")
    return move


def write(s3):
    return write_store(Location.of(s3("cache")), [{"x": VALUES, "y": np.arange(1000)}]).location


@pytest.mark.parametrize("max_object_bytes", [300_000, 1 << 30])
def test_a_column_is_split_into_objects_without_changing_the_store(
    tmp_path, s3, new_node, monkeypatch, max_object_bytes
):
    local = write_store(Location.of(tmp_path / "local"), [{"x": VALUES, "y": np.arange(1000)}])
    monkeypatch.setattr(store_copies, "_MAX_OBJECT_BYTES", max_object_bytes)
    location = write(s3)
    assert location.name == local.location.name
    assert max(store_copies.file_sizes(location).values()) == min(max_object_bytes, VALUES.nbytes)

    # A column that an earlier release stored whole still opens, although it is over the limit.
    monkeypatch.setattr(store_copies, "_MAX_OBJECT_BYTES", 1000)
    new_node("worker")
    assert np.array_equal(Store(location).arrays["x"], VALUES)
    assert Store(location).is_complete()
    location.children()[0].delete()
    assert not Store(location).is_complete()


def test_eight_readers_on_a_node_download_each_column_once(s3, new_node):
    location = write(s3)
    new_node("worker")
    requests = []
    s3.fail_with = lambda environ: requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"][-5:]))
    with ThreadPoolExecutor(8) as pool:
        columns = list(pool.map(lambda _: Store(location).arrays["x"], range(8)))
    assert all(np.array_equal(column, VALUES) for column in columns)
    assert requests.count(("GET", "0.bin")) == requests.count(("GET", "1.bin")) == 1


def test_a_download_holds_only_a_few_requests_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(store_copies, "_REQUEST_BYTES", 10_000)
    store = write_store(Location.of(tmp_path / "cache"), [{"x": VALUES}])
    tracemalloc.start()
    store_copies.download(store.location, store._files, tmp_path / "node/copy", timeout_s=0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tmp_path / "node/copy/0.bin").read_bytes() == VALUES.tobytes()
    assert peak_bytes < VALUES.nbytes / 3


def test_a_download_outlasts_an_outage_and_keeps_its_finished_columns(s3, new_node):
    location = write(s3)
    new_node("worker")
    s3.fail_with = lambda environ: 403 if environ["PATH_INFO"].endswith("1.bin") else None
    with pytest.raises(RunFailed, match=r"Cannot read .*1\.bin.*run\.storage_timeout_s"):
        Store(location).download(timeout_s=0)

    paths = []

    def fail_once(environ):
        paths.append(environ["PATH_INFO"][-5:])
        return 403 if paths.count("1.bin") == 1 else None

    s3.fail_with = fail_once
    folder = Store(location).download(timeout_s=10)
    assert Store(Location.of(folder)).arrays["y"].tolist() == list(range(1000))
    assert "0.bin" not in paths


def test_a_damaged_object_is_never_trained_on(s3, new_node):
    location = write(s3)
    (location / "1.bin").write_bytes(bytes(8000))
    new_node("worker")
    with pytest.raises(JobError, match="is damaged"):
        Store(location).download(timeout_s=0)
