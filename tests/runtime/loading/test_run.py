"""A whole run on Ray, whose loaders decode, augment and transform photographs, and which loses a worker."""

import os
import time

import numpy as np
import pytest
from PIL import Image
from torch import nn

import raytrain_app
from raytrain_app.config.jobfile import read_job
from tests.support import toys
from tests.support.jobs import exported, lines, run_engine

pytestmark = pytest.mark.ray


def classifier(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, num_classes))


def add_noise(sample, rng):
    return sample | {"x": sample["x"] + rng.normal(0, 0.1, sample["x"].shape).astype(np.float32)}


def test_loaders_take_over_and_the_weights_are_those_of_an_undisturbed_run(cluster, tmp_path):
    def add_noise_slowly_in_a_worker(sample, rng):
        """The run therefore cannot end before the loaders have started."""
        if "RANK" in os.environ:
            time.sleep(0.1)
        return add_noise(sample, rng)

    rng = np.random.default_rng(0)
    for number in range(40):
        file = tmp_path / "photographs" / ("cat", "dog")[number % 2] / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (12 + number, 20, 3), np.uint8)).save(file)
    file.write_bytes(file.read_bytes()[:700])
    job = {
        "run": {"name": "run", "storage": str(tmp_path)},
        "task": {"use": "supervised", "loss": "cross_entropy", "model": f"{__name__}:classifier"},
        "data": {
            "sources": [{"path": str(tmp_path / "photographs")}],
            "validation": 0,
            "image_size": 8,
            "augment": {"crop": 0.7, "flip": True, "colour": 0.2},
            "transform": f"{__name__}:add_noise",
        },
        "train": {"steps": 200, "batch_size": 4},
        "scaling": {"workers": 2},
    }
    cluster.resize(2)
    overrides = {
        "data.transform": add_noise_slowly_in_a_worker,
        "guard.faults": [{"kind": "kill", "step": 175, "rank": 1}],
    }

    result = raytrain_app.train(job, overrides)

    run_engine(read_job(job), tmp_path / "undisturbed", world_size=2)
    toys.assert_identical(exported(result.path), exported(tmp_path / "undisturbed"))
    # The broken file is met once in each of the 20 epochs.
    assert (result.summary["samples_dropped"], result.summary["restarts"]) == (20, 1)
    assert 100 in [row.get("data/ray_data_percent") for row in lines(result.path / "metrics.jsonl")]
    cluster.assert_nothing_is_left()
