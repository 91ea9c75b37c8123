"""The cache of prepared data, on a local disk and in object storage."""

import os
import pickle

import numpy as np

from raytrain_app.job.resolver import JobResolver, resolve
from tests.data.support import prepare_store
from tests.support import datasets
from tests.support.jobs import policy_job, table_job


def test_the_cache_is_used_until_the_data_or_the_cache_changes(tmp_path):
    root = datasets.lerobot(tmp_path / "a")
    first_location = prepare_store(root).location
    assert JobResolver(policy_job(root)).bytes_to_read == 0

    with open((first_location / "0.bin").path, "r+b") as file:
        file.truncate(3)
    assert JobResolver(policy_job(root)).bytes_to_read > 0
    assert prepare_store(root).is_complete()

    datasets.write_parquet(datasets.episode_file(root, 0), datasets.frames(episode=0, length=6))
    assert prepare_store(root).location != first_location
    assert prepare_store(root).rows == 17


def test_a_dataset_and_its_cache_in_object_storage(tmp_path, s3):
    root = datasets.lerobot(tmp_path / "a", version="v3.0")
    remote_store = prepare_store(root, data__sources__0__path=s3.upload(root, "sets/a"), run__storage=s3("runs"))
    assert not remote_store.location.is_local
    store_on_worker = pickle.loads(pickle.dumps(remote_store))
    np.testing.assert_array_equal(store_on_worker.arrays["action"], prepare_store(root).arrays["action"])


def test_a_file_that_is_rewritten_with_its_size_and_time_kept_is_read_again(tmp_path):
    path = tmp_path / "t.jsonl"
    for target in (1, 2):
        path.write_text(f'{{"x": [0], "target": [{target}]}}')
        os.utime(path, (1_700_000_000, 1_700_000_000))
        (source,) = resolve(table_job(path)).mixture.sources
        assert source.store.arrays["target"].tolist() == [[target]]
