"""`raytrain inspect` on faulty LeRobot folders agrees with preparation, and the entry that it prints works."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.data.robot.support import PATHS, SWAP, join, stored
from tests.inspection.test_inspect import resolve_printed_entry, run_inspect
from tests.support import datasets, faulty_robots, videos
from tests.support.faulty_robots import CAMERA

pytestmark = pytest.mark.slow

CASES = faulty_robots.STALE_INDEXES | faulty_robots.VIDEOS | faulty_robots.PICTURES


def assert_agrees_with_preparation(root, storage):
    """Returns the source that the printed entry gives, and the output."""
    output = run_inspect(root)
    (source,) = resolve_printed_entry(output, storage).mixture.sources
    for note in source.notes:
        assert note.is_correction or note.text in output
    assert f"frames: {source.store.rows:,} found" in output
    return source, output


@pytest.mark.parametrize("name", CASES)
def test_it_warns_as_preparation_does(tmp_path, name):
    source, output = assert_agrees_with_preparation(CASES[name].write(tmp_path / "odd"), tmp_path)
    assert list(source.cameras) == ([] if name in faulty_robots.STALE_INDEXES else [CAMERA])
    assert ("fewer frames than there are rows" in output) == (None in (CASES[name].frames or []))


@pytest.mark.parametrize("name", ["faster and joined", "inclusive end", "dropped frames", "edit list"])
def test_videos_that_it_does_not_decode_are_judged_in_the_same_way(tmp_path, monkeypatch, name):
    monkeypatch.setattr("raytrain_app.inspection.camera._MAX_FRAMES_DECODED", 1)
    _, output = assert_agrees_with_preparation(CASES[name].write(tmp_path / "odd"), tmp_path)
    assert "decoded in 1 of" in output
    assert ("has no frame at a row's time" in output) == (None in CASES[name].frames)


@pytest.mark.parametrize("name", faulty_robots.DEPTHS)
def test_it_does_not_recommend_depth(tmp_path, name):
    source, output = assert_agrees_with_preparation(faulty_robots.DEPTHS[name](tmp_path / "odd"), tmp_path)
    assert "holds depth" in output
    assert not source.cameras


def test_it_names_a_permuted_state_an_angle_and_a_velocity(tmp_path):
    paths = join(PATHS[..., :3], stored(np.pi + 0.2 * PATHS[..., 3]))
    actions = join(paths[:, 1:], np.diff(paths[..., 0]))
    output = run_inspect(datasets.recorded_robot(tmp_path / "bot", paths[:, :-1, SWAP], actions))
    assert "Action dimensions 0-3: close to state 2-3, 0-1 (not the same place), and learnt relative" in output
    assert "Action dimension 4: a velocity" in output
    assert "an angle wraps in state dimension 1 and action dimension 3" in output


def inspect_columns(folder, names):
    root = datasets.lerobot(folder / "bot", change=lambda columns: dict.fromkeys(names, columns["action"]))
    return run_inspect(root)


@pytest.mark.parametrize(
    ("state", "action"),
    [
        (["state"], ["actions"]),
        (["observation.qpos"], ["action"]),
        (["observation.state.left", "observation.state.right"], ["action.left", "action.right"]),
    ],
)
def test_other_column_names_are_used_if_they_are_clear(tmp_path, state, action):
    output = inspect_columns(tmp_path, [*state, *action, "next.reward"])
    (source,) = resolve_printed_entry(output, tmp_path).config.data.sources
    assert source.state == state
    assert source.action == action
    assert "Going by the names" in output


@pytest.mark.parametrize("names", [["joints", "ee"], ["state", "qpos", "action"], ["observation.state"]])
def test_there_is_no_entry_if_the_columns_are_unclear(tmp_path, names):
    output = inspect_columns(tmp_path, names)
    assert f"to a list of columns from: {', '.join(names)}." in output
    assert "There is no entry" in output
    assert "For data.sources:" not in output


def test_it_lists_every_bad_episode_of_a_shared_file(tmp_path):
    def spoil_two_episodes(columns):
        if columns["episode_index"][0] in (1, 2):
            columns["action"][1] = None
        return columns

    root = datasets.lerobot(tmp_path / "odd", faulty_robots.LENGTHS, "v3.0", change=spoil_two_episodes)
    last_file = faulty_robots.data_file(root, 2)
    pq.write_table(pq.read_table(last_file).drop_columns("action"), last_file)
    source, output = assert_agrees_with_preparation(root, tmp_path)
    assert "file-000.parquet, row 6: action is null" in output
    assert "file-001.parquet, row 1: action is null" in output
    assert "file-002.parquet has no numeric column action" in output
    assert set(source.store.arrays["#episode"]) == {0, 3}


def test_it_lists_every_bad_video_and_every_bad_image(tmp_path):
    filmed = videos.filmed(tmp_path / "filmed")
    for episode in (0, 2):
        videos.video_file(filmed, episode).write_bytes(b"not a video")
    source, output = assert_agrees_with_preparation(filmed, tmp_path)
    assert output.count("cannot be decoded") == 2
    assert not source.cameras

    write = faulty_robots.embedded(lambda root, number, pixels: videos.png(pixels)[: 60 if number < 100 else None])
    source, output = assert_agrees_with_preparation(write(tmp_path / "embedded"), tmp_path)
    assert output.count("is not an image") == 2
    assert not source.cameras


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("g1_inspire", "missing for 98 of 100"),
        ("dobot_cr5", "missing for 76 of 81"),
        ("gr1_arms", "action: dimensions 7-21, 34-43 are constant"),
        ("koch_screwdriver", "its video is missing"),
        ("rebot_devarm", "none can be held out"),
    ],
)
def test_real_datasets_raise_no_doubt_in_reading(robots, tmp_path, monkeypatch, name, expected):
    monkeypatch.setattr("raytrain_app.inspection.camera._MAX_FRAMES_DECODED", 1)
    source, output = assert_agrees_with_preparation(robots / name, tmp_path)
    assert expected in output
    assert "fewer frames" not in output
    assert not source.notes
