"""`raytrain inspect`."""

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import read_job
from raytrain_app.job.resolver import resolve
from tests.support import datasets, videos


def inspect(path, status=0):
    result = CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def pasted(output, folder):
    sources = yaml.safe_load(output.partition("For data.sources:")[2])
    return resolve(read_job({"run": {"storage": folder}, "task": {"use": "policy"}, "data": {"sources": sources}}))


def test_every_fault_is_named_and_the_entry_trains_around_them(tmp_path):
    def spoil(columns):
        state, action = np.array(columns["observation.state"]), np.array(columns["action"])
        state[:, 2] = 4
        if columns["episode_index"][0] == 1:
            state[3, 0], action[5, 1] = np.nan, 1e9
        return columns | {
            "observation.state": state.tolist(),
            "action": action.tolist(),
            "timestamp": 50 + 0.15 * np.arange(len(state)),
        }

    root = videos.filmed(tmp_path / "my: bot", (11,) * 4, change=spoil)
    datasets.episode_file(root, 3).unlink()
    datasets.write_parquet(root / "data/old.parquet", {"a": [1]})
    videos.video_file(root, 0).unlink()
    videos.write_video(videos.video_file(root, 2), [videos.numbered(0)] * 3)
    videos.write_video(videos.video_file(root, 0, "dark"), [np.zeros((64, 64, 3), np.uint8)] * 11)
    for camera in ("dark", "absent"):
        videos.declare(root, camera)
    output = inspect(root)
    for words in [
        "episodes: 3 found, 99 declared",
        "observation.state: 3 wide",
        "Episodes 3 are listed, but missing",
        "old.parquet",
        "observation.state: dimensions 2 are constant",
        "action: dimensions 1 have outliers",
        "NaN or infinity in 1 of 33 rows, first at episode 1 frame 3",
        "drift up to 0.5 s",
        "top: video is missing for 1 of 3 episodes: 0.",
        "top is declared as av1",
        "top has fewer frames than there are rows in 1 of 2 episodes looked at: 2.",
        "dark is black",
        "absent is declared, but its video is missing",
    ]:
        assert words in output
    (member,) = pasted(output, tmp_path).mixture.sources
    assert (member.store.rows, list(member.cameras)) == (33, ["observation.images.top"])


def test_other_column_names_are_listed_and_not_guessed(tmp_path):
    output = inspect(datasets.lerobot(tmp_path / "bot", change=lambda c: {"joints": c["action"], "ee": c["action"]}))
    assert "Fill in `state` and `action` from: joints, ee." in output and "state: [], action: []" in output


def test_a_table_and_what_is_no_dataset(tmp_path):
    output = inspect(datasets.table(tmp_path / "t.parquet", codes={7: 1, 9: 1}, ids=[[1] * (n % 3) for n in range(96)]))
    assert "96 rows" in output and "x: float64 [5]" in output and "in 2 rows, first in row 7" in output
    assert "ids: uneven" in output
    assert "does not exist" in inspect(tmp_path / "none", 2)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dobot_cr5", "missing for 76 of 81"),
        ("gr1_arms", "action: dimensions 7-21, 34-43 are constant"),
        ("rebot_devarm", "none can be held out"),
    ],
)
def test_real_datasets(robots, name, words):
    assert words in inspect(robots / name)
