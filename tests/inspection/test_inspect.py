"""Tests `raytrain inspect`."""

import numpy as np
import yaml
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import read_job
from raytrain_app.job.resolver import resolve
from tests.support import datasets, videos


def run_inspect(path, exit_code=0):
    result = CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def resolve_printed_entry(output, storage):
    """Pastes the entry that the command printed into a policy's job, and resolves that job."""
    _, _, entry_yaml = output.partition("For data.sources:")
    job = {"run": {"storage": storage}, "task": {"use": "policy"}, "data": {"sources": yaml.safe_load(entry_yaml)}}
    return resolve(read_job(job))


def add_faulty_values(columns):
    """Gives an episode a constant dimension and drifting timestamps. Episode 1 also gets a NaN and an outlier."""
    state = np.array(columns["observation.state"])
    action = np.array(columns["action"])
    state[:, 2] = 4
    if columns["episode_index"][0] == 1:
        state[3, 0] = np.nan
        action[5, 1] = 1e9
    timestamps = 50 + 0.15 * np.arange(len(state))
    return columns | {"observation.state": state.tolist(), "action": action.tolist(), "timestamp": timestamps}


def write_faulty_dataset(folder):
    """Writes four episodes of 11 frames, with faults in their values, their files and their cameras."""
    root = videos.filmed(folder, (11,) * 4, change=add_faulty_values)
    datasets.episode_file(root, 3).unlink()
    datasets.write_parquet(root / "data/old.parquet", {"a": [1]})
    # The camera `top` has no video of episode 0, and only three frames of episode 2.
    videos.video_file(root, 0).unlink()
    videos.write_video(videos.video_file(root, 2), [videos.numbered(0)] * 3)
    black_frame = np.zeros((64, 64, 3), np.uint8)
    videos.write_video(videos.video_file(root, 0, "dark"), [black_frame] * 11)
    videos.declare(root, "dark")
    videos.declare(root, "absent")
    return root


def test_every_fault_is_named_and_the_printed_entry_avoids_them(tmp_path):
    # The folder's name must be quoted in YAML.
    output = run_inspect(write_faulty_dataset(tmp_path / "my: bot"))
    for expected in [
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
        assert expected in output
    (source,) = resolve_printed_entry(output, storage=tmp_path).mixture.sources
    assert source.store.rows == 33
    assert list(source.cameras) == ["observation.images.top"]


def test_a_table_has_its_columns_and_faults_listed(tmp_path):
    uneven_ids = [[1] * (row % 3) for row in range(96)]
    output = run_inspect(datasets.table(tmp_path / "t.parquet", codes={7: 1, 9: 1}, ids=uneven_ids))
    assert "96 rows" in output
    assert "x: float64 [5]" in output
    assert "in 2 rows, first in row 7" in output
    assert "ids: uneven" in output


def test_a_path_that_does_not_exist_is_refused(tmp_path):
    assert "does not exist" in run_inspect(tmp_path / "none", exit_code=2)
