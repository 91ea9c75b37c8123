"""LeRobot folders with `cache: false`. Frame f of episode e has the number 100 e + f, in its state and in its image."""

import numpy as np
import pytest

from raytrain_app.data.streaming import episode_shards
from raytrain_app.job.resolver import resolve
from tests.data.robot.test_cameras import aligned, numbers_shown
from tests.data.support import training_samples, validation_samples
from tests.support import datasets, videos
from tests.support.jobs import policy_job

LENGTHS = (5, 7, 1, 11, 6, 4)
CAMERA = {"data__sources__0__cameras": ["top"], "task__image_size": 48}
ONE_EPOCH = {"train__steps": None, "train__epochs": 1, "train__batch_size": 1}
STREAMED = CAMERA | ONE_EPOCH | {"data__sources__0__cache": False, "data__sources__0__shuffle_shards": 2}


def in_order(batch):
    return batch.take(np.argsort(batch.tags["index"]))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_samples_and_the_normalisation_are_those_of_the_cached_source(tmp_path, monkeypatch, version):
    monkeypatch.setattr(episode_shards, "_SHARD_FRAMES", 6)
    monkeypatch.setattr(episode_shards, "_MIN_HEADERS_PER_SHARD", 0)
    root = videos.filmed(tmp_path / "bot", LENGTHS, version)
    streamed = resolve(policy_job(root, **STREAMED))
    cached = resolve(policy_job(root, **CAMERA, **ONE_EPOCH))
    assert len(streamed.mixture.sources[0].shuffle.start_positions) >= 4
    assert numbers_shown(streamed) == aligned(LENGTHS[:-1])
    assert streamed.mixture.spec == cached.mixture.spec
    for samples in (training_samples, validation_samples):
        expected = in_order(samples(cached)).to_columns()
        actual = in_order(samples(streamed)).to_columns()
        assert actual.keys() == expected.keys()
        for name in expected.keys() - {"tags/key"}:
            assert np.array_equal(actual[name], expected[name]), name


def test_whole_shards_are_held_out(tmp_path):
    root = videos.filmed(tmp_path / "bot", LENGTHS)
    resolved = resolve(policy_job(root, **STREAMED, data__validation=0.34))
    assert set(validation_samples(resolved).tags["episode"]) == {2, 5}
    assert numbers_shown(resolved) == aligned(LENGTHS, episodes=[0, 1, 3, 4])


def test_a_corrupt_video_costs_its_episode_and_a_missing_one_is_masked(tmp_path):
    root = videos.filmed(tmp_path / "bot", LENGTHS)
    videos.video_file(root, 1).write_bytes(b"no video" * 100)
    videos.video_file(root, 4).unlink()
    resolved = resolve(policy_job(root, **STREAMED, data__validation=0))
    assert any("Episodes 4 have no video" in warning for warning in resolved.warnings)
    batch = training_samples(resolved)
    episodes = batch.tags["episode"]
    assert (batch.tags["error"] != "").tolist() == (episodes == 1).tolist()
    assert "episode_000001.mp4 cannot be decoded" in batch.tags["error"][episodes == 1][0]
    assert batch.inputs["image_mask"][:, 0].tolist() == (~np.isin(episodes, [1, 4])).tolist()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_pictures_in_the_data_files_follow_their_rows_and_a_bad_one_costs_its_row(tmp_path, version):
    def embed_images(columns):
        numbers = [int(state[0]) for state in columns["observation.state"]]
        cells = [b"no picture" if number == 302 else videos.png(videos.numbered(number)) for number in numbers]
        return columns | {"observation.top": [{"bytes": cell, "path": ""} for cell in cells]}

    root = datasets.lerobot(tmp_path / "bot", LENGTHS, version, change=embed_images)
    videos.declare(root, "observation.top", "image")
    resolved = resolve(policy_job(root, **STREAMED, data__validation=0))
    assert numbers_shown(resolved) == aligned(LENGTHS) | {302: None}
    batch = training_samples(resolved)
    bad = batch.take(np.flatnonzero(batch.tags["error"]))
    assert (bad.tags["episode"].tolist(), bad.tags["frame"].tolist()) == ([3], [2])
