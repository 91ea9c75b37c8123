"""Condition dropout and classifier-free guidance."""

import numpy as np
import pytest
import torch
from torch import nn

import raytrain_app
from raytrain_app.core.contract import Noise, Samples
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import toys
from tests.support.jobs import exported, run_engine, table_job
from tests.tasks.diffusion.support import (
    CLASSES,
    CPU,
    SHAPE,
    draws,
    examine,
    first_batch,
    make_job,
    random_values,
    train,
)


class Recorder(nn.Linear):
    """Predicts a fixed function of its inputs, and keeps the last condition."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x_t, t, conditioned):
        self.condition = conditioned
        return 0.5 * x_t + conditioned.reshape(len(x_t), -1).float().mean(dim=1)[:, None, None, None]


class Lookup(nn.Embedding):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x_t, t, conditioned):
        return x_t * t[:, None, None, None] + super().forward(conditioned)[..., None, None]


RECORDER = {"model": f"{__name__}:Recorder", "condition_dropout": 0.5}


@pytest.mark.parametrize(
    ("x", "keys", "null"),
    [
        (CLASSES, {}, -1),
        (CLASSES.astype(np.uint8), {}, -1),
        (CLASSES > 0, {}, -1),
        (CLASSES, {"null_condition": 3}, 3),
        (random_values(5), {"objective": "flow"}, 0),
    ],
)
def test_dropout_follows_each_samples_key_and_spares_validation(tmp_path, x, keys, null):
    resolved = resolve(make_job(tmp_path, RECORDER | keys, x))
    task = resolved.build_task()
    batch = first_batch(resolved)
    samples, _, _, chance = draws(batch)
    assert 0 < (chance < 0.5).sum() < len(batch)
    expected = samples["x"].double()
    expected[chance < 0.5] = null

    model = Recorder()
    for rows in (slice(None), slice(3, 6)):
        task.losses(model, Samples(batch.take(rows), CPU))
        assert torch.equal(model.condition.double(), expected[rows])
    task.losses(model, Samples(batch, CPU, validating=True))
    assert torch.equal(model.condition.double(), samples["x"].double())


def test_guidance_extrapolates_from_the_null_condition(tmp_path):
    task = resolve(make_job(tmp_path, RECORDER | {"objective": "flow"}, CLASSES)).build_task()
    generated = task.predict(Recorder(), x=[0, 2], steps=1, seed=0, guidance_scale=3)
    noise = Noise.seeded(0, rows=2, device=CPU).normal(*SHAPE)
    guided_condition = -1 + 3 * (torch.tensor([0, 2]) + 1)
    np.testing.assert_allclose(generated, noise - (0.5 * noise + guided_condition[:, None, None, None]), atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "x", "inputs", "text"),
    [
        ({}, CLASSES, {"x": 0, "guidance_scale": 2}, "had no task.condition_dropout"),
        ({}, None, {"guidance_scale": 2}, "trained with a condition"),
        ({"condition_dropout": 0.1}, CLASSES, {"x": 0, "guidance_scale": float("nan")}, "Pass a number"),
        ({}, None, {"prompt": "a cat"}, "only to a Stable Diffusion pipeline"),
    ],
)
def test_guidance_that_cannot_work_is_refused(tmp_path, keys, x, inputs, text):
    task = resolve(make_job(tmp_path, keys, x)).build_task()
    with pytest.raises(JobError, match=text):
        task.predict(task.build_model(), **inputs)


def test_a_null_that_could_be_a_class_is_reported(tmp_path):
    with pytest.raises(JobError, match="A row has x = -1, which also stands for a dropped condition"):
        examine(make_job(tmp_path, RECORDER, CLASSES - 1))
    assert any("cannot tell" in text for text in examine(make_job(tmp_path, RECORDER, CLASSES.astype(float))))
    lookup = RECORDER | {"model": f"{__name__}:Lookup"}
    with pytest.raises(JobError, match="spare row"):
        examine(make_job(tmp_path, lookup, CLASSES))
    assert not examine(make_job(tmp_path, lookup | {"null_condition": 3}, CLASSES))


def test_the_default_model_tells_a_dropped_condition_from_a_zero(tmp_path):
    job = make_job(tmp_path, {"condition_dropout": 0.5}, CLASSES.astype(float))
    assert not examine(job)
    task = resolve(job).build_task()
    model = task.build_model()
    with torch.no_grad():
        given, dropped = (task.predict(model, x=0.0, steps=2, seed=0, guidance_scale=scale) for scale in (1, 0))
    assert not np.allclose(given, dropped, rtol=0.01)


def test_workers_and_micro_batches_change_nothing(tmp_path):
    task = {"condition_dropout": 0.5, "prediction_type": "v_prediction", "snr_gamma": 5, "model_args": {"width": 8}}
    train(make_job(tmp_path, task, CLASSES), tmp_path / "one")
    run_engine(make_job(tmp_path, task, CLASSES, overrides={"train.micro_batch_size": 1}), tmp_path / "three", 3)
    toys.assert_close(exported(tmp_path / "three"), exported(tmp_path / "one"))


@pytest.mark.slow
def test_guidance_makes_samples_truer_to_their_class(tmp_path):
    # The two classes overlap, so that 16% of the data itself lies on the other class's side of zero.
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=4000)
    np.savez(tmp_path / "points.npz", x=labels, target=(labels - 0.5 + rng.normal(0, 0.5, 4000))[:, None])
    task = {"use": "diffusion", "prediction_type": "v_prediction", "condition_dropout": 0.2, "model_args": {"depth": 1}}
    keys = {"task": task, "train.steps": 200, "train.batch_size": 128, "optim.lr": 1e-2, "data.validation": 0}
    train(table_job(tmp_path / "points.npz", keys), tmp_path / "run")

    model = raytrain_app.load(tmp_path / "run")
    wanted = np.arange(2000) % 2
    true_share = {}
    for scale in (0, 1, 3):
        points = model.predict(x=wanted, guidance_scale=scale, steps=20, seed=0)
        true_share[scale] = np.mean((points[:, 0] > 0) == wanted)
    assert true_share[0] == pytest.approx(0.5, abs=0.05)
    assert true_share[1] == pytest.approx(0.84, abs=0.05)
    assert true_share[3] > 0.97
