"""Ray Data prepares and delivers exactly what one process does. The cluster has no CPU, since its tasks need none."""

import itertools
import os
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import ray

from raytrain_app.config.references import search_path
from raytrain_app.core.metrics import BATCHES_FROM_RAY_DATA, BATCHES_LOADED
from raytrain_app.data.plan import DataShard, TrainingPlan
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runtime.cluster.ray_data import run_with_ray_data
from raytrain_app.runtime.loading import feed, pool
from raytrain_app.runtime.loading.loaders import Loaders
from raytrain_app.runtime.loading.pace import Pace
from raytrain_app.runtime.loading.task import UserCode
from raytrain_app.runtime.worker.watchdog import Watchdog
from tests.support import datasets, videos
from tests.support.jobs import policy_job, table_job

pytestmark = pytest.mark.ray
# A worker loads this many batches itself, while Ray Data loads the next.
OWN_BATCHES = 3


@pytest.fixture(autouse=True)
def head_only(cluster):
    cluster.resize(0)


def resolve_with_ray_data(job, on_progress=lambda text: None):
    resolver = JobResolver(job)
    resolver.prepare(run_with_ray_data, on_progress)
    return resolver.resolve()


@contextmanager
def started_loaders(stream, loaders=2):
    """A worker loads its own batches until Ray Data has started, but a test waits for that."""
    code = UserCode(search_path(), cloudpickle.dumps({}))
    with closing(Loaders(stream, code, cpus=1, loaders=loaders)) as started:
        wait_for_loaders(started, loaders)
        yield started


def wait_for_loaders(loaders, count):
    deadline = time.monotonic() + 120
    while loaders.ready_loaders() < count:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def load_with_ray_data(stream):
    with started_loaders(stream) as loaders:
        batches = list(loaders.training_batches(stream))
    counts = loaders.take_counts()
    assert counts[BATCHES_LOADED] == len(batches)
    assert counts[BATCHES_FROM_RAY_DATA] == len(batches) - OWN_BATCHES
    return batches


def assert_same_batches(batches, expected_batches):
    for batch, expected in zip(batches, expected_batches, strict=True):
        assert batch.to_columns().keys() == expected.to_columns().keys()
        for name, values in batch.to_columns().items():
            np.testing.assert_array_equal(values, expected.to_columns()[name], strict=True)


def test_ray_data_delivers_the_planned_batches(tmp_path, monkeypatch):
    narrow = datasets.lerobot(tmp_path / "a")
    wide = datasets.lerobot(tmp_path / "b", robot="wide", action=4)
    first_step = 10**8
    job = policy_job(narrow, wide, train__steps=first_step + 40, train__batch_size=5)
    stream = resolve(job).training_batches(DataShard(1, 2), first_step)
    # With blocks this small, the stream needs several windows.
    monkeypatch.setattr(feed, "_MAX_BLOCK_BYTES", 2 * stream.batch_bytes)

    assert_same_batches(load_with_ray_data(stream), stream)


@dataclass(frozen=True)
class WatchedPlan:
    """Logs which process loads each batch. A loader meets `trouble` at batch 6, and the test's own process does not."""

    plan: TrainingPlan
    log: Path
    trouble: str = ""
    own_pid: int = field(default_factory=os.getpid)
    by_length: bool = False

    def global_batch_size(self, batch_number):
        return self.plan.global_batch_size(batch_number)

    def indices(self, start, stop, shard, shuffles):
        if start <= 6 < stop and os.getpid() != self.own_pid:
            if self.trouble == "death":
                os._exit(1)
            if self.trouble == "stall":
                time.sleep(60)
            if self.trouble:
                raise OSError("This node cannot see the data.")
        node_id = ray.get_runtime_context().get_node_id()
        with self.log.open("a") as file:
            file.writelines(f"{number} {node_id}\n" for number in range(start, stop))
        return self.plan.indices(start, stop, shard, shuffles)

    def logged(self):
        return [(int(number), node_id) for number, node_id in map(str.split, self.log.read_text().splitlines())]


def watched_stream(tmp_path, monkeypatch, steps):
    """Returns a stream of blocks of one batch, and the same stream without the log."""
    stream = resolve(table_job(datasets.table(tmp_path / "t.parquet"), {"train.steps": steps})).training_batches(
        DataShard(), 0
    )
    monkeypatch.setattr(feed, "_MAX_BLOCK_BYTES", stream.batch_bytes)
    return replace(stream, plan=WatchedPlan(stream.plan, tmp_path / "log")), stream


def test_each_batch_is_loaded_once_and_not_far_ahead_and_a_spare_node_helps(tmp_path, monkeypatch, cluster):
    (spare_node,) = cluster.resize(1)
    watched, plain = watched_stream(tmp_path, monkeypatch, steps=40)
    with started_loaders(watched, loaders=3) as loaders:
        batches = loaders.training_batches(watched)
        first_batches = list(itertools.islice(batches, OWN_BATCHES + 1))
        time.sleep(1.5)
        assert max(number for number, _ in watched.plan.logged()) <= OWN_BATCHES + 6 * 3
        assert_same_batches([*first_batches, *batches], plain)
    assert sorted(number for number, _ in watched.plan.logged()) == list(range(40))
    assert spare_node.node_id in {node_id for _, node_id in watched.plan.logged()}


def test_the_worker_loads_what_a_loader_cannot_and_the_loaders_start_again(tmp_path, monkeypatch, caplog):
    watched, plain = watched_stream(tmp_path, monkeypatch, steps=12)
    monkeypatch.setattr(pool, "_FIRST_RETRY_S", 0)
    monkeypatch.setattr(Pace, "lead_batches", lambda self: 2)
    monkeypatch.setattr(Pace, "own_block_batches", lambda self: 1)
    with started_loaders(watched, loaders=1) as loaders:
        for trouble, warning in [("error", "cannot see the data"), ("death", "died"), ("stall", "took over 4 s")]:
            wait_for_loaders(loaders, 1)
            if trouble == "stall":
                monkeypatch.setattr(Pace, "patience_s", lambda self, batches: 4)
            troubled = replace(watched, plan=replace(watched.plan, trouble=trouble))
            assert_same_batches(loaders.training_batches(troubled), plain)
            assert warning in caplog.text


def test_a_worker_that_waits_for_a_stuck_loader_does_not_count_as_hung(tmp_path, monkeypatch, caplog):
    watched, plain = watched_stream(tmp_path, monkeypatch, steps=12)
    stalling = replace(watched, plan=replace(watched.plan, trouble="stall"))
    verdicts = []
    monkeypatch.setattr(Watchdog, "_exit_process", lambda self, stack: verdicts.append(stack[0].co_qualname))
    monkeypatch.setattr(Pace, "patience_s", lambda self, batches: 6)
    with started_loaders(watched, loaders=1) as loaders, closing(Watchdog(3, on_hang=print)) as dog:
        dog.begin_step()
        dog.begin_step()
        assert_same_batches(dog.track(loaders.training_batches(stalling)), plain)
    assert "took over 6 s" in caplog.text
    assert not verdicts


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

    batches = load_with_ray_data(by_ray.training_batches(DataShard(), 0))
    assert_same_batches(batches, resolve(policy_job(root, **settings)).training_batches(DataShard(), 0))


def test_ray_data_carries_ragged_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 1)
    input_ids = [[7] * length for length in (3, 3, 0, 9, 1, 2)]
    path = datasets.write_parquet(tmp_path / "t.parquet", {"input_ids": input_ids}, row_group_size=2)
    settings = {"task": {"use": "causal_lm"}, "train.batch_size": 1, "data.validation": 0}
    by_ray = resolve_with_ray_data(table_job(path, settings | {"data.cache": str(tmp_path / "by ray")}))

    batches = load_with_ray_data(by_ray.training_batches(DataShard(), 0))

    assert_same_batches(batches, resolve(table_job(path, settings)).training_batches(DataShard(), 0))
