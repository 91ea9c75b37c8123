"""A camera's frames are squeezed, cropped or padded, and augmented. `predict` prepares them as validation does."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from raytrain_app.export import format_version_for
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.policy.request import PredictRequest
from tests.data.support import training_samples, validation_samples
from tests.support import datasets, videos
from tests.support.images import photo
from tests.support.jobs import policy_job

FRAME = photo(size=(6, 3)).resize((64, 32), Image.Resampling.BILINEAR)
CAMERAS = ("observation.left", "observation.right")


def resolve_robot(tmp_path, **overrides):
    def add_frames(columns):
        return columns | {camera: [videos.png(np.asarray(FRAME))] * len(columns["frame_index"]) for camera in CAMERAS}

    root = tmp_path / "bot"
    if not root.exists():
        datasets.lerobot(root, change=add_frames)
        for camera in CAMERAS:
            videos.declare(root, camera, "image")
    return resolve(policy_job(root, data__sources__0__cameras=list(CAMERAS), task__image_size=32, **overrides))


def given_to_model(resolved, spec):
    request = PredictRequest(spec, "bot", state=np.zeros(3))
    arguments = {"history": None, "actions": None, "states": None, "seed": 0, "images": dict.fromkeys(CAMERAS, FRAME)}
    return request.to_batch(resolved.mixture.layout, **arguments).inputs["images"][0]


def test_validation_and_predict_fit_a_frame_alike(tmp_path):
    # One cache serves all three, so each must have its own key in it.
    for resize, reference in ((None, Image.Image.resize), ("crop", ImageOps.fit), ("pad", ImageOps.pad)):
        resolved = resolve_robot(tmp_path, data__resize=resize, data__augment={"crop": 0.8, "colour": 0.2})
        frames = validation_samples(resolved).inputs["images"][0]
        expected = np.asarray(reference(FRAME, (32, 32), Image.Resampling.BILINEAR), int).transpose(2, 0, 1)
        assert np.abs(frames - expected).mean() < 3
        np.testing.assert_array_equal(given_to_model(resolved, resolved.mixture.spec), frames)
        # A release that knows only version 2 would squeeze every frame.
        assert format_version_for({"data": resolved.mixture.spec.model_dump()}) == (3 if resize else 2)


def test_an_earlier_model_gets_its_frames_as_it_always_has(tmp_path):
    resolved = resolve_robot(tmp_path)
    earlier_spec = resolved.mixture.spec.model_copy(update={"resize": None})
    squeezed = np.asarray(FRAME.resize((32, 32), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_array_equal(given_to_model(resolved, earlier_spec), [squeezed] * 2)


@pytest.mark.parametrize("augment", [{"crop": 0.7}, {"colour": 0.3}])
def test_each_camera_of_each_read_gets_its_own_change(tmp_path, augment):
    plain = training_samples(resolve_robot(tmp_path))
    batch = training_samples(resolve_robot(tmp_path, data__augment=augment))
    frames = batch.inputs.pop("images").reshape(-1, 3, 32, 32)
    assert len({frame.tobytes() for frame in frames}) == len(frames)
    assert np.corrcoef(frames.mean(axis=0).ravel(), plain.inputs.pop("images")[0, 0].ravel())[0, 1] > 0.9
    np.testing.assert_equal(batch.to_columns(), plain.to_columns())


def test_a_frame_is_never_flipped(tmp_path):
    resolved = resolve_robot(tmp_path, data__augment={"flip": True}, data__image_size=8)
    warnings = "\n".join(resolved.warnings)
    assert "data.augment.flip has no effect, because a mirrored frame would contradict" in warnings
    assert "data.image_size has no effect, because task.image_size" in warnings
    np.testing.assert_equal(training_samples(resolved).inputs, training_samples(resolve_robot(tmp_path)).inputs)
