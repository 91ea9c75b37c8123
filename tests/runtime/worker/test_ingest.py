"""Ray Data prepares and delivers exactly what one process does. The cluster has no CPU, since its tasks need none."""

import numpy as np
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runtime.cluster.ray_data import run_with_ray_data
from raytrain_app.runtime.worker import ingest
from tests.support import datasets, videos
from tests.support.jobs import policy_job, table_job

pytestmark = pytest.mark.ray
# A worker logs this when Ray Data has failed and it falls back on loading batches itself.
FALLBACK_WARNING = "its own batches"


@pytest.fixture(autouse=True)
def head_only(cluster):
    cluster.resize(0)


def resolve_with_ray_data(job, on_progress=lambda text: None):
    resolver = JobResolver(job)
    resolver.prepare(run_with_ray_data, on_progress)
    return resolver.resolve()


def load_with_ray_data(stream, tasks):
    """Returns the stream's batches. A worker loads them itself until Ray Data delivers, but here it waits."""
    assert len(list(stream.blocks())) > 1, "A worker loads a stream of one block without Ray Data."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ingest._BlockPrefetcher, "started", True)
        return list(ingest.batches(stream, tasks=tasks))


def test_ray_data_delivers_the_planned_batches(tmp_path, monkeypatch, caplog):
    narrow = datasets.lerobot(tmp_path / "a")
    wide = datasets.lerobot(tmp_path / "b", robot="wide", action=4)
    first_step = 10**8
    job = policy_job(narrow, wide, train__steps=first_step + 90, train__batch_size=5)
    stream = resolve(job).training_batches(DataShard(1, 2), first_step)
    expected = Batch.join(list(stream)).to_columns()
    # With blocks this small, the stream needs several Ray Datasets, one after another.
    monkeypatch.setattr("raytrain_app.data.stream._BLOCK_BYTES", 2 * stream.batch_bytes)

    batches = load_with_ray_data(stream, tasks=2)

    assert FALLBACK_WARNING not in caplog.text
    assert [len(batch) for batch in batches] == [2] * 90
    for name, values in Batch.join(batches).to_columns().items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_ray_data_prepares_the_same_store_and_names_a_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 1)
    columns = {"x": np.arange(80.0).reshape(20, 2, 2).tolist(), "target": [True, False] * 10, "mode": ["a", "é"] * 10}
    path = datasets.write_parquet(tmp_path / "t.parquet", columns, row_group_size=3)
    by_ray = resolve_with_ray_data(table_job(path, {"data.cache": str(tmp_path / "by ray")}))
    in_process = resolve(table_job(path))
    assert by_ray.mixture.sources[0].store.manifest == in_process.mixture.sources[0].store.manifest

    columns["x"][19] = None
    datasets.write_parquet(path, columns, row_group_size=3)
    with pytest.raises(JobError, match=r"^\S+t\.parquet, row 19: x is null"):
        resolve_with_ray_data(table_job(path))


def test_ray_data_decodes_and_delivers_the_same_frames(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.robot.cameras._FRAMES_PER_TASK", 4)
    root = videos.filmed(tmp_path / "bot", version="v3.0")
    settings = {"data__sources__0__cameras": ["top"]}
    progress = []
    by_ray = resolve_with_ray_data(policy_job(root, **settings, data__cache=str(tmp_path / "by ray")), progress.append)
    assert progress[-1].endswith("100%")

    stream = by_ray.training_batches(DataShard(), 0)
    monkeypatch.setattr("raytrain_app.data.stream._BLOCK_BYTES", 4 * stream.batch_bytes)
    batches = load_with_ray_data(stream, tasks=1)
    expected = list(resolve(policy_job(root, **settings)).training_batches(DataShard(), 0))
    np.testing.assert_equal(Batch.join(batches).to_columns(), Batch.join(expected).to_columns())


def test_ray_data_carries_ragged_rows(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 1)
    input_ids = [[7] * length for length in (3, 3, 0, 9, 1, 2)]
    path = datasets.write_parquet(tmp_path / "t.parquet", {"input_ids": input_ids}, row_group_size=2)
    settings = {"task": {"use": "causal_lm"}, "train.batch_size": 1, "data.validation": 0}
    by_ray = resolve_with_ray_data(table_job(path, settings | {"data.cache": str(tmp_path / "by ray")}))
    stream = by_ray.training_batches(DataShard(), 0)
    monkeypatch.setattr("raytrain_app.data.stream._BLOCK_BYTES", 3 * stream.batch_bytes)

    batches = load_with_ray_data(stream, tasks=1)

    expected_batches = resolve(table_job(path, settings)).training_batches(DataShard(), 0)
    for batch, expected in zip(batches, expected_batches, strict=True):
        np.testing.assert_equal(batch.to_columns(), expected.to_columns())
    assert FALLBACK_WARNING not in caplog.text
