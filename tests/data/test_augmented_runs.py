"""Whole runs on encoded images: the same model through faults, on any number of workers, and after an upgrade."""

import json
import os
import signal

import numpy as np
import pytest
from PIL import Image
from torch import nn

from raytrain_app.config.jobfile import read_job
from raytrain_app.errors import JobError
from tests.data.formats.sources import source_job
from tests.released.support import train_without_ray
from tests.support.images import encode, photo, write_files
from tests.support.jobs import SGD, exported, lines, run_engine
from tests.support.ranks import Killed

pytestmark = pytest.mark.slow
AUGMENTED = {"data.image_size": 12, "data.resize": "pad", "data.augment": {"crop": 0.6, "flip": True, "colour": 0.3}}


def segmenter(num_classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, num_classes, 1))


def segmentation_job(tmp_path, folder):
    return source_job(tmp_path, folder, "supervised", loss="cross_entropy", model=f"{__name__}:segmenter")


def test_workers_faults_and_a_kill_leave_an_augmented_run_as_it_is(tmp_path):
    files = {}
    for number in range(30):
        image = photo(number, (14 + number, 30))
        files |= {f"x/{number:02}.jpg": image, f"target/{number:02}.png": image.quantize(3)}
    files["x/07.jpg"] = encode(photo(size=(21, 30)), "JPEG")[:-200]
    job = segmentation_job(tmp_path, write_files(tmp_path / "set", files))
    faults = [{"kind": "nonfinite_loss", "step": 3}]
    settings = {"train.steps": 12, "train.batch_size": 7, "checkpoint.every": 4, "guard.max_drop_rate": None}
    settings |= SGD | AUGMENTED

    def train(name, world_size, faults=(), **options):
        results = run_engine(
            read_job(job, settings | {"guard.faults": list(faults)}), tmp_path / name, world_size, **options
        )
        return results if options else exported(tmp_path / name)

    def assert_close(weights, reference):
        gap = max(float((weights[name] - reference[name]).abs().max()) for name in reference)
        print(f"The weights differ by at most {gap:.1e}.")
        assert gap < 1e-5

    one = train("one", 1)
    assert_close(train("three", 3, faults=[{"kind": "oom", "step": 5, "rank": 1}]), one)
    dropped = [incident for incident in lines(tmp_path / "three/incidents.jsonl") if incident["kind"] == "unreadable"]
    assert dropped
    assert all("x (07.jpg) is not a readable image" in json.dumps(incident) for incident in dropped)

    def kill_in_step_7(trainer, io, rank):
        batches = io.batches

        def batches_until_killed(steps_taken):
            for step, batch in enumerate(batches(steps_taken), start=steps_taken + 1):
                if step == 8:
                    os.kill(os.getpid(), signal.SIGKILL)
                yield batch

        io.batches = batches_until_killed

    with_nan = train("nan", 1, faults)
    (result,) = train("killed", 1, faults, prepare=kill_in_step_7, may_fail=True)
    assert isinstance(result, Killed)
    resumed = train("killed", 1, faults)
    assert all(resumed[name].equal(with_nan[name]) for name in with_nan)
    assert not all(one[name].equal(with_nan[name]) for name in one)


def pairs(folder):
    """Every kind of column is here: grey and colour pictures, 16 bits, class ids and a mask of zeros and ones."""
    files = {}
    for number in range(6):
        levels = np.asarray(photo(number))[..., 0]
        pictures = [photo(number), photo(number).convert("L"), Image.fromarray(levels.astype(np.uint16) * 257)]
        files[f"x/{number}.png"] = pictures[number % 3]
        files[f"target/{number}.png"] = Image.fromarray(levels % 3)
        files[f"loss_mask/{number}.png"] = Image.fromarray(np.uint8(levels > 50))
    return write_files(folder, files)


# The last release that stored images decoded gave these words for `pairs`, in a run's identity.
DECODED_CONTENT = "6 rows with checksum ffa615f2db2d"


def test_a_run_that_began_on_decoded_images_resumes(tmp_path):
    job = segmentation_job(tmp_path, pairs(tmp_path / "set"))
    folder = train_without_ray(job, SGD | {"train.steps": 2})
    record = json.loads((folder / "run.json").read_text())
    assert record["identity"]["data.sources.0.content"] != DECODED_CONTENT
    record["identity"]["data.sources.0.content"] = DECODED_CONTENT
    (folder / "run.json").write_text(json.dumps(record))

    for overrides, key in (({"data.augment.flip": True}, "data.augment.flip"), ({"data.image_size": 4}, "image_size")):
        with pytest.raises(JobError, match=f"different job:\n.*{key}"):
            train_without_ray(job, SGD | {"train.steps": 3} | overrides)
    write_files(tmp_path / "set", {"x/0.png": photo(9)})
    with pytest.raises(JobError, match=r"different job:\n  data.sources.0.content"):
        train_without_ray(job, SGD | {"train.steps": 3})

    pairs(tmp_path / "set")
    warnings = []
    train_without_ray(job, SGD | {"train.steps": 3}, on_warning=warnings.append)
    assert warnings == []
    assert not json.loads((folder / "run.json").read_text())["has_corrected_data"]
