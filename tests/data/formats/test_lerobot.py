"""LeRobot folders, from files to stores."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app.data.plan import DataShard
from raytrain_app.demo.arms import ARMS
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.data.support import prepare_store
from tests.support import datasets
from tests.support.jobs import policy_job

# Each of these changes how an episode's columns are written, but not what they mean.
QUIRKS = {
    "no bookkeeping": lambda columns: {name: columns[name] for name in ("observation.state", "action")},
    "fixed-size floats": lambda columns: columns | {"action": pa.array(columns["action"], pa.list_(pa.float32(), 2))},
    "large lists": lambda columns: columns | {"action": pa.array(columns["action"], pa.large_list(pa.float64()))},
    "nested": lambda columns: columns | {"action": [[row] for row in columns["action"]]},
    "pickles beside": lambda columns: columns | {"extra": [pickle.dumps(print)] * len(columns["action"])},
    "frames out of order": lambda columns: {name: values[::-1] for name, values in columns.items()},
}


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirks_give_the_same_rows(tmp_path, quirk):
    odd = datasets.lerobot(tmp_path / "odd", change=QUIRKS[quirk])
    plain = datasets.lerobot(tmp_path / "plain")
    assert prepare_store(odd).manifest == prepare_store(plain).manifest


def test_stray_files_other_placeholders_and_windows_metadata(tmp_path):
    odd = datasets.lerobot(tmp_path / "odd")
    (odd / "data/chunk-000/stray.parquet").write_bytes(b"junk")
    edit_info(odd, data_path="data/chunk-{chunk_index:03d}/episode_{file_index:06d}.parquet", robot_type=None)
    episode_list = odd / "meta/episodes.jsonl"
    windows_text = episode_list.read_text().replace("\n", "\r\n") + "\r\n"
    episode_list.write_text(windows_text, encoding="utf-8-sig", newline="")
    plain = datasets.lerobot(tmp_path / "plain")
    assert prepare_store(odd).manifest == prepare_store(plain).manifest
    assert resolve(policy_job(odd)).mixture.spec.embodiments == ["odd"]


def test_vectors_from_several_columns_and_chosen_episodes(tmp_path):
    def add_gripper(columns):
        return columns | {"grip": [True] * len(columns["action"])}

    root = datasets.lerobot(tmp_path / "a", version="v3.0", change=add_gripper)
    store = prepare_store(root, data__sources__0__action=["grip", "action"], data__sources__0__episodes=[2, 1])
    assert store.arrays["#episode"].tolist() == [1] * 7 + [2] * 4
    assert store.arrays["#index"][0] == 5
    np.testing.assert_allclose(store.arrays["action"][1], [1, -101, -101.1])


def shorten_one_action(root):
    columns = datasets.frames(episode=1, length=7)
    columns["action"][2] = [1.0]
    datasets.write_parquet(datasets.episode_file(root, 1), columns)


def widen_one_episodes_actions(root):
    datasets.write_parquet(datasets.episode_file(root, 1), datasets.frames(episode=1, length=7, action=5))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: datasets.episode_file(root, 1).unlink(), "episode_000001.parquet is missing"),
        (lambda root: (root / "meta/info.json").unlink(), "no meta/info.json"),
        (lambda root: (root / "meta/info.json").write_text("{"), "not valid JSON"),
        (lambda root: (root / "meta/episodes.jsonl").write_text("{}"), "episode_index"),
        (lambda root: edit_info(root, codebase_version="v1.6"), "Convert it"),
        (lambda root: edit_info(root, data_path="../{episode_index}.parquet"), "no path inside"),
        (lambda root: edit_info(root, data_path="{episode_index.__class__}"), "no path inside"),
        (shorten_one_action, "row 2: action has 1"),
        (widen_one_episodes_actions, "has 5 values"),
    ],
)
def test_broken_datasets(tmp_path, damage, message):
    root = datasets.lerobot(tmp_path / "a")
    damage(root)
    with pytest.raises(JobError, match=message):
        prepare_store(root)


@pytest.mark.parametrize("name", ["g1_inspire", "dobot_cr5", "gr1_arms", "koch_screwdriver", "rebot_devarm"])
@pytest.mark.slow
def test_real_datasets_read_as_pyarrow_reads_them(robots, tmp_path, name):
    resolved = resolve(policy_job(robots / name, run__storage=str(tmp_path), train__batch_size=256))
    (source,) = resolved.mixture.sources
    expected_actions = []
    for file in sorted((robots / name).glob("data/*/*.parquet")):
        expected_actions += pq.read_table(file, columns=["action"])["action"].to_pylist()
    np.testing.assert_array_equal(source.store.arrays["action"], np.float32(expected_actions))

    has_several_episodes = name != "rebot_devarm"
    assert (len(source.validation) > 0) == has_several_episodes
    first_batch = next(iter(resolved.training_batches(DataShard(), steps_taken=0)))
    assert np.abs(first_batch.inputs["action"]).max() <= 10


@pytest.mark.slow
def test_the_demo_expert_reaches_its_goals(tmp_path):
    for name, arm in ARMS.items():
        store = prepare_store(tmp_path / name, data__sources__0__path=f"demo:{name}")
        distances = []
        for final_state in store.arrays["state"][store.episode_starts[1:] - 1]:
            joint_angles = final_state[:-2]
            goal = final_state[-2:]
            tip = arm.link_ends(joint_angles)[-1]
            distances.append(np.linalg.norm(tip - goal))
        assert store.columns["action"].shape == (arm.joints,)
        assert np.quantile(distances, 0.95) < 0.01
