"""`hf://datasets/ID`, through huggingface_hub and against a stand-in for the Hub."""

import numpy as np
import pytest
import yaml
from huggingface_hub import constants

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.utils import storage
from raytrain_app.utils.storage import Location
from tests.data.formats.reading import CLASSIFY, DIFFUSE, job_for, read_all
from tests.data.support import training_samples
from tests.inspection.test_inspect import run_inspect
from tests.support import videos
from tests.support.datasets import write_parquet
from tests.support.hub import Hub
from tests.support.images import photo, unit_range, write_files
from tests.support.jobs import policy_job
from tests.support.shards import write_shard

ADDRESS = "hf://datasets/me/set"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    # The library reads HF_ENDPOINT when it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # The stand-in must not be sent the token of whoever runs the tests.
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    storage._filesystem.cache_clear()
    yield server
    server.close()


def tables(folder, value=1.0):
    for split, rows in (("train", 3), ("test", 2)):
        (folder / "data").mkdir(parents=True, exist_ok=True)
        write_parquet(folder / f"data/{split}-00000-of-00001.parquet", {"target": [[value * rows]] * rows})
    return write_files(folder, {"README.md": b"A card", ".gitattributes": b""})


def test_each_source_takes_its_split_and_previews_are_not_data(tmp_path, hub):
    previews = {f"assets/{number}.png": photo() for number in range(3)}
    commit = hub.publish("me/set", write_files(tables(tmp_path / "set"), previews))
    reading = read_all(tmp_path, ADDRESS, {"path": ADDRESS, "name": "val", "split": "validation"}, task=DIFFUSE)
    assert reading.inputs["target"].tolist() == [[3]] * 3
    assert reading.held_out["target"].tolist() == [[2]] * 2
    assert reading.resolved.mixture.spec.sources == ["set", "val"]
    assert reading.resolved.stored_config.data.sources[0].path == f"{ADDRESS}@{commit}"


def start_run(job):
    """Does what the driver does before the first step."""
    resolver = JobResolver(job)
    resolver.prepare(run_in_process)
    record = RunRecord(Location.of(job.run.storage) / job.run.name)
    resolved = resolver.resolve_run(record)
    record.write_start(resolved.stored_config, resolver.identity(), resolved.mixture.spec)
    return resolved


def test_a_run_resumes_on_its_commit_after_the_branch_has_moved(tmp_path, hub):
    first_commit = hub.publish("me/set", tables(tmp_path / "set"))
    job = job_for(tmp_path, [f"{ADDRESS}/data/train-*"], DIFFUSE, run__name="run")
    start_run(job)
    hub.publish("me/set", tables(tmp_path / "set", value=2.0))
    Location.of(tmp_path / "runs/.cache").delete()

    resumed = start_run(job)
    assert training_samples(resumed).inputs["target"].tolist() == [[3]] * 3
    (warning,) = resumed.warnings
    assert f"no longer at commit {first_commit[:12]}" in warning
    new_run = start_run(read_job(job.model_dump(), {"run.name": "new"}))
    assert training_samples(new_run).inputs["target"].tolist() == [[6]] * 3


def test_a_tag_a_token_and_a_failure_that_passes(tmp_path, hub, monkeypatch):
    hub.publish("me/set", tables(tmp_path / "set"), branch="refs/convert/parquet")
    hub.publish("me/set", tables(tmp_path / "set", value=2.0))
    hub.tokens["me/set"] = "hf_test"
    address = f"{ADDRESS}@refs/convert/parquet/data"
    with pytest.raises(JobError, match=r"data\.sources\.0: .* is private or gated.* set HF_TOKEN"):
        read_all(tmp_path, address, task=DIFFUSE)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    hub.failures.append(503)
    assert read_all(tmp_path, address, task=DIFFUSE).inputs["target"].tolist() == [[3]] * 3
    assert not hub.failures


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/me/other", "does not exist, or is private"),
        (f"{ADDRESS}@v9", "has no revision v9"),
        (f"{ADDRESS}/date", "does not exist.* Did you mean data"),
        ("hf://me/set", "Write it as hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_named(tmp_path, hub, address, message):
    hub.publish("me/set", tables(tmp_path / "set"))
    with pytest.raises(JobError, match=message):
        read_all(tmp_path, address, task=DIFFUSE)


def test_subsets_are_never_pooled(tmp_path, hub):
    tables(tmp_path / "set/small")
    tables(tmp_path / "set/large", value=2.0)
    card = b"---\nconfigs:\n- config_name: small\n- config_name: large\n---\nA card"
    hub.publish("me/set", write_files(tmp_path / "set", {"README.md": card}))
    with pytest.raises(JobError, match="has the subsets small, large"):
        read_all(tmp_path, ADDRESS, task=DIFFUSE)
    assert read_all(tmp_path, f"{ADDRESS}/large", task=DIFFUSE).inputs["target"].tolist() == [[6]] * 3


def test_class_folders_and_the_entry_that_inspect_prints(tmp_path, hub):
    files = {"train/cat/a b.png": photo(0), "train/dog/é#.png": photo(1), "test/dog/a.png": photo(2)}
    commit = hub.publish("me/set", write_files(tmp_path / "set", files))
    sources = yaml.safe_load(run_inspect(ADDRESS).partition("For data.sources:")[2])
    assert [source["path"] for source in sources] == [f"{ADDRESS}@{commit}"] * 2
    reading = read_all(tmp_path, *sources, task=CLASSIFY)
    np.testing.assert_array_equal(reading.inputs["x"], [unit_range(photo(0)), unit_range(photo(1))])
    assert reading.held_out["target"].tolist() == [1]


def test_a_robots_dataset_gives_the_batches_of_its_local_copy(tmp_path, hub):
    root = videos.filmed(tmp_path / "set", (6, 5))
    hub.publish("me/set", root)
    job = policy_job(root, data__sources__0__cameras=["top"], train__steps=2)
    expected = training_samples(resolve(job))
    actual = training_samples(resolve(read_job(job.model_dump(), {"data.sources.0.path": ADDRESS})))
    assert expected.inputs["images"].any()
    np.testing.assert_equal(actual.to_columns(), expected.to_columns())


def test_a_file_is_read_in_place_and_each_byte_once(tmp_path, hub):
    content = np.random.default_rng(0).bytes(1 << 20)
    commit = hub.publish("me/set", write_files(tmp_path / "set", {"a.bin": content}))
    file = Location.of(f"{ADDRESS}@{commit}/a.bin")
    with file.open() as stream:
        assert stream.read_at(10, 900_000) == content[900_000:900_010]
        assert hub.bytes_sent < 100_000
        hub.bytes_sent = 0
        stream.seek(0)
        assert b"".join(iter(lambda: stream.read(5000), b"")) == content
    assert hub.bytes_sent == len(content)
    hub.failures.append(400)
    with pytest.raises(ConnectionError):
        file.read_bytes()


def test_shards_are_streamed_from_the_hub_with_the_same_class_ids(tmp_path, hub):
    labels = ["dog", "cat", "cat", "dog", "bee", "dog"]
    for shard in range(3):
        rows = (2 * shard, 2 * shard + 1)
        members = [{f"{row}.x.npy": np.full(2, row, np.float32), f"{row}.cls": labels[row]} for row in rows]
        write_shard(tmp_path / f"set/s-{shard}.tar", members[0] | members[1])
    hub.publish("me/set", tmp_path / "set")
    source = {"path": ADDRESS + "/s-{0..2}.tar", "cache": False}
    reading = read_all(tmp_path, source, task=CLASSIFY, data__class_names=["cat", "dog", "bee"])
    assert reading.inputs["x"][:, 0].tolist() == list(range(6))
    assert reading.inputs["target"].tolist() == [1, 0, 0, 1, 2, 1]
