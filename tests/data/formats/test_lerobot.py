"""LeRobot folders, from files to batches."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from tests.support import datasets
from tests.support.jobs import policy_job


def stored(root, **overrides):
    return resolve(policy_job(root, **overrides)).mixture.sources[0].store


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_chunks_stop_at_the_episodes_end_and_padding_is_masked(tmp_path, version):
    lengths = (5, 2, 4)
    narrow = datasets.lerobot(tmp_path / "narrow", lengths, version)
    wide = datasets.lerobot(tmp_path / "wide", lengths, version, robot="wide", state=5, action=4)
    resolved = resolve(policy_job(narrow, wide))
    spec = resolved.mixture.spec
    training, held_out = (
        Batch.join(list(resolved.training_batches(DataShard(), 0))),
        Batch.join(list(resolved.validation_batches(DataShard()))),
    )
    assert ({*training.tags["episode"]}, {*held_out.tags["episode"]}, len(held_out)) == ({0, 1}, {2}, 8)
    for batch in (training, held_out):
        for row in range(len(batch)):
            robot = spec.robots[spec.embodiments[batch.tags["embodiment"][row]]]
            episode, frame, width = batch.tags["episode"][row], batch.tags["frame"][row], robot.action.width
            raw = datasets.frames(episode, lengths[episode], robot.state.width, width)
            chunk, action = np.array(raw["action"][frame : frame + 4]), batch.inputs["action"][row]
            mask = np.zeros((4, 4), bool)
            mask[: len(chunk), :width] = True
            np.testing.assert_allclose(robot.action.restore(action[: len(chunk), :width]), chunk, atol=1e-4)
            state = robot.state.restore(batch.inputs["state"][row, : robot.state.width])
            np.testing.assert_allclose(state, raw["observation.state"][frame], atol=1e-4)
            assert (batch.masks["action"][row] == mask).all() and batch.tokens["action"][row] == chunk.size
            assert not action[:, width:].any() and batch.tags["index"][row] == sum(lengths[:episode]) + frame
    trained_on = np.array([row for episode in (0, 1) for row in datasets.frames(episode, lengths[episode])["action"]])
    np.testing.assert_allclose(spec.robots["bot"].action.mean, trained_on.mean(0), 1e-6)
    np.testing.assert_allclose(spec.robots["bot"].action.scale, trained_on.std(0), 1e-6)


QUIRKS = {
    "no bookkeeping": lambda c: {key: c[key] for key in ("observation.state", "action")},
    "fixed-size floats": lambda c: c | {"action": pa.array(c["action"], pa.list_(pa.float32(), 2))},
    "large lists": lambda c: c | {"action": pa.array(c["action"], pa.large_list(pa.float64()))},
    "nested": lambda c: c | {"action": [[row] for row in c["action"]]},
    "pickles beside": lambda c: c | {"extra": [pickle.dumps(print)] * len(c["action"])},
    "frames out of order": lambda c: {key: values[::-1] for key, values in c.items()},
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirks_give_the_same_rows(tmp_path, quirk):
    odd = datasets.lerobot(tmp_path / "odd", change=QUIRKS[quirk])
    assert stored(odd).manifest == stored(datasets.lerobot(tmp_path / "plain")).manifest


def test_stray_files_other_placeholders_and_windows_metadata(tmp_path):
    root = datasets.lerobot(tmp_path / "odd")
    (root / "data/chunk-000/stray.parquet").write_bytes(b"junk")
    edit_info(root, data_path="data/chunk-{chunk_index:03d}/episode_{file_index:06d}.parquet", robot_type=None)
    episodes = root / "meta/episodes.jsonl"
    episodes.write_text(episodes.read_text().replace("\n", "\r\n") + "\r\n", encoding="utf-8-sig", newline="")
    assert stored(root).manifest == stored(datasets.lerobot(tmp_path / "plain")).manifest
    assert resolve(policy_job(root)).mixture.spec.embodiments == ["odd"]


def test_vectors_from_several_columns_and_chosen_episodes(tmp_path):
    root = datasets.lerobot(tmp_path / "a", version="v3.0", change=lambda c: c | {"grip": [True] * len(c["action"])})
    store = stored(root, data__sources__0__action=["grip", "action"], data__sources__0__episodes=[2, 1])
    assert store.arrays["#episode"].tolist() == [1] * 7 + [2] * 4 and store.arrays["#index"][0] == 5
    np.testing.assert_allclose(store.arrays["action"][1], [1, -101, -101.1])


def ragged(columns):
    columns["action"][2] = [1.0]
    return columns


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: datasets.episode_file(root, 1).unlink(), "episode_000001.parquet is missing"),
        (lambda root: (root / "meta/info.json").unlink(), "no meta/info.json"),
        (lambda root: (root / "meta/info.json").write_text("{"), "not valid JSON"),
        (lambda root: (root / "meta/episodes.jsonl").write_text("{}"), "episode_index"),
        (lambda root: edit_info(root, codebase_version="v1.6"), "Convert it"),
        (lambda root: edit_info(root, data_path="../{episode_index}.parquet"), "no path inside"),
        (lambda root: edit_info(root, data_path="{episode_index.__class__}"), "no path inside"),
        (
            lambda root: datasets.write_parquet(datasets.episode_file(root, 1), ragged(datasets.frames(1, 7))),
            "row 2: action has 1",
        ),
        (
            lambda root: datasets.write_parquet(datasets.episode_file(root, 1), datasets.frames(1, 7, action=5)),
            "has 5 values",
        ),
    ],
)
def test_broken_datasets(tmp_path, spoil, words):
    spoil(datasets.lerobot(tmp_path / "a"))
    with pytest.raises(JobError, match=words):
        stored(tmp_path / "a")


def test_one_robot_name_with_two_widths(tmp_path):
    roots = datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", state=4)
    with pytest.raises(JobError, match=r"3 in a, 4 in b\. Give each its own `embodiment`"):
        resolve(policy_job(*roots))


def test_the_cache_is_used_until_the_data_or_the_cache_changes(tmp_path):
    root = datasets.lerobot(tmp_path / "a")
    first = stored(root).location
    assert JobResolver(policy_job(root)).bytes_to_read == 0
    with open((first / "0.bin").path, "r+b") as file:
        file.truncate(3)
    assert JobResolver(policy_job(root)).bytes_to_read > 0 and stored(root).is_complete()
    datasets.write_parquet(datasets.episode_file(root, 0), datasets.frames(0, 6))
    assert stored(root).location != first and stored(root).rows == 17


def test_a_dataset_and_its_cache_in_object_storage(tmp_path, s3):
    root = datasets.lerobot(tmp_path / "a", version="v3.0")
    remote = stored(root, data__sources__0__path=s3.upload(root, "sets/a"), run__storage=s3("runs"))
    assert not remote.location.is_local
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(remote)).arrays["action"], stored(root).arrays["action"])


@pytest.mark.parametrize("name", ["g1_inspire", "dobot_cr5", "gr1_arms", "koch_screwdriver", "rebot_devarm"])
def test_real_datasets_read_as_pyarrow_reads_them(robots, tmp_path, name):
    resolved = resolve(policy_job(robots / name, run__storage=str(tmp_path), train__batch_size=256))
    member = resolved.mixture.sources[0]
    files = sorted((robots / name).glob("data/*/*.parquet"))
    expected = [row for file in files for row in pq.read_table(file, columns=["action"])["action"].to_pylist()]
    np.testing.assert_array_equal(member.store.arrays["action"], np.float32(expected))
    assert bool(len(member.validation)) == (name != "rebot_devarm")
    assert np.abs(next(iter(resolved.training_batches(DataShard(), 0))).inputs["action"]).max() <= 10


def test_the_demo_expert_reaches_its_goals(tmp_path):
    from raytrain_app.demo.arms import ARMS

    for name, arm in ARMS.items():
        store = stored(tmp_path / name, data__sources__0__path=f"demo:{name}")
        ends = store.arrays["state"][store.episode_starts[1:] - 1]
        misses = [np.linalg.norm(arm.points(end[:-2])[-1] - end[-2:]) for end in ends]
        assert store.columns["action"].shape == (arm.joints,) and np.quantile(misses, 0.95) < 0.01
