"""Tests what a policy learns from robots whose rules are known."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import raytrain_app
from raytrain_app.errors import JobError
from raytrain_app.tasks.policy import UnseenInputWarning
from tests.support import datasets, videos
from tests.support.jobs import lines, policy_job, run_engine
from tests.tasks.policy.robots import EPISODE_LENGTH, episode_columns, train_policy, write_robot

pytestmark = pytest.mark.slow

RESTING_STATES = [[0.0]] * EPISODE_LENGTH
CAMERA = {"data__sources__0__cameras": ["top"], "task__image_size": 32, "task__horizon": 1, "train__batch_size": 16}
ENCODER_SIZES = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
    "vit": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "patch_size": 8,
    },
}


@pytest.mark.parametrize("objective", ["flow", "ddpm", "regression"])
def test_samplers_give_both_actions_of_the_data_and_regression_only_one(tmp_path, objective):
    def bimodal_episode(rng, episode_index):
        action = 10.0 if episode_index % 3 == 0 else 20.0
        return episode_columns(RESTING_STATES, [[action]] * EPISODE_LENGTH)

    root = write_robot(tmp_path / "bot", bimodal_episode, episodes=60)
    policy = train_policy(
        tmp_path, root, task__objective=objective, train__steps=400, task__temperature=1, task__sampling_steps=16
    )
    first_actions = policy.predict(embodiment="bot", state=np.zeros((400, 1)), seed=0)[:, 0, 0]
    fractions = [np.mean(abs(first_actions - action) < 1.5) for action in (10, 20)]
    if objective == "regression":
        assert fractions == [0, 1]
    else:
        assert fractions == pytest.approx([1 / 3, 2 / 3], abs=0.12)


def test_one_model_learns_all_four_modes(tmp_path):
    def integrator_episode(rng, episode_index):
        """Each action moves the state by twice its value."""
        actions = rng.uniform(-1, 1, (EPISODE_LENGTH, 1))
        states = rng.uniform(-5, 5) + 2 * (np.cumsum(actions, axis=0) - actions)
        return episode_columns(states, actions)

    root = write_robot(tmp_path / "bot", integrator_episode, episodes=200)
    modes = {"policy": 1, "forward_dynamics": 2, "inverse_dynamics": 2, "wam": 3}
    policy = train_policy(tmp_path, root, task__modes=modes, task__horizon=2, train__steps=700, task__sampling_steps=16)
    predict = partial(policy.predict, embodiment="bot", state=[1.0], seed=0)

    states = predict(mode="forward_dynamics", actions=[[0.6], [-0.5]])
    assert states[:, 0] == pytest.approx([2.2, 1.2], abs=0.3)
    actions = predict(mode="inverse_dynamics", states=[[2.2], [1.2]])
    assert actions[0, 0] == pytest.approx(0.6, abs=0.15)
    actions, states = predict(mode="wam", state=np.ones((50, 1)))
    assert actions[:, 0].std() > 0.15
    assert np.abs(states[:, 0] - 1 - 2 * actions[:, 0]).mean() < 0.15
    assert predict().shape == (2, 1)
    with pytest.raises(JobError, match="takes actions="):
        predict(mode="forward_dynamics")

    metrics = lines(tmp_path / "run/metrics.jsonl")[-1]
    for mode, weight in modes.items():
        percentage = 100 * weight / sum(modes.values())
        assert metrics[f"train_stats_mode_requested/{mode}"] == percentage
        assert abs(metrics[f"train_stats_mode/{mode}"] - percentage) < 1
        assert f"train_stats_mode_loss/{mode}" in metrics
    assert metrics["val_stats_mode_loss/inverse_dynamics"] < metrics["val_stats_mode_loss/policy"] / 2


def test_the_instruction_and_the_history_decide_the_action(tmp_path):
    def instructed_episode(rng, episode_index):
        """The action holds the index of the instruction, and the speed, which only the history shows."""
        task_index = episode_index % 2
        speed = rng.choice([-1.0, 1.0])
        states = rng.uniform(-9, 9) + speed * np.arange(EPISODE_LENGTH)[:, None]
        actions = [[task_index, speed]] * EPISODE_LENGTH
        return episode_columns(states, actions) | {"task_index": [task_index] * EPISODE_LENGTH}

    root = write_robot(tmp_path / "bot", instructed_episode, episodes=100)
    texts = ["put red on blue", "put blue on red"]
    (root / "meta/tasks.jsonl").write_text("\n".join(json.dumps({"task": text}) for text in texts))
    policy = train_policy(tmp_path, root, task__history=2, task__objective="regression", train__steps=300)
    predict = partial(policy.predict, embodiment="bot")

    actions = predict(state=[[0], [0]], history=[[[9], [2], [1]], [[9], [-2], [-1]]], text=texts)
    np.testing.assert_allclose(actions[:, 0], [[0, -1], [1, 1]], atol=0.15)
    # A short history repeats its oldest state, and an instruction's case and punctuation do not matter.
    with_short_history = predict(state=[0], history=[[-1]], text="Put BLUE on red.")
    with_full_history = predict(state=[0], history=[[-1], [-1]], text="put blue on red")
    np.testing.assert_array_equal(with_short_history, with_full_history)
    with pytest.warns(UnseenInputWarning, match="text= is missing"):
        assert np.isfinite(predict(state=[0])).all()


def spot_image(x):
    """Returns a grey image with a red spot whose left edge is at `x`."""
    image = np.full((24, 24, 3), 60, np.uint8)
    image[8:14, x : x + 4] = (255, 0, 0)
    return image


def write_camera_robot(root):
    """Writes a robot whose action is the position of the spot that its camera sees."""

    def camera_episode(rng, episode_index):
        positions = rng.integers(20, size=EPISODE_LENGTH)
        frames = [videos.png(spot_image(x)) for x in positions]
        return episode_columns(RESTING_STATES, positions[:, None]) | {"observation.images.top": frames}

    write_robot(root, camera_episode, episodes=20)
    videos.declare(root, "observation.images.top", "image")
    return root


def test_a_camera_decides_the_action_and_wrong_images_are_refused(tmp_path):
    root = write_camera_robot(tmp_path / "bot")
    policy = train_policy(tmp_path, root, **CAMERA, task__objective="regression", train__steps=200)
    predict = partial(policy.predict, embodiment="bot")

    enlarged = np.stack([spot_image(3), spot_image(15)]).repeat(3, axis=1).repeat(3, axis=2)
    assert predict(state=[[0], [0]], images={"top": enlarged}).ravel() == pytest.approx([3, 15], abs=1.5)
    assert predict(state=[0], images=spot_image(9))[0, 0] == pytest.approx(9, abs=1.5)
    with pytest.warns(UnseenInputWarning, match="has None for"):
        assert np.isfinite(predict(state=[0], images={"top": None})).all()
    for images, message in [
        (None, "needs images="),
        ({"side": spot_image(1)}, "no one camera called side"),
        (spot_image(1) / 255, "Give uint8"),
        (spot_image(1).T, "Give uint8"),
    ]:
        with pytest.raises(JobError, match=message):
            predict(state=[0], images=images)


@pytest.mark.parametrize("model_type", ENCODER_SIZES)
def test_a_pretrained_encoder_stays_frozen_and_loads_without_its_origin(tmp_path, model_type):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **ENCODER_SIZES[model_type])
    encoder = transformers.AutoModel.from_config(config)
    encoder_folder = tmp_path / "encoder"
    encoder.save_pretrained(encoder_folder)
    (encoder_folder / "preprocessor_config.json").write_text('{"image_mean": [0.2, 0.2, 0.2], "image_std": [1, 1, 1]}')
    root = write_camera_robot(tmp_path / "bot")
    policy = train_policy(tmp_path, root, **CAMERA, task__model_args__encoder=str(encoder_folder))

    shutil.rmtree(encoder_folder)
    reloaded = raytrain_app.load(tmp_path / "run")
    torch.testing.assert_close(reloaded.model.vision.backbone.state_dict(), encoder.state_dict(), rtol=0, atol=0)
    assert reloaded.model.vision.mean.flatten().tolist() == [51] * 3

    def action(policy, x):
        return policy.predict(embodiment="bot", state=[0], images=spot_image(x), seed=0)

    assert action(reloaded, x=2) == action(policy, x=2)
    assert action(reloaded, x=2) != action(reloaded, x=17)


def test_counting_steps_weighs_a_wide_robot_like_a_narrow_one(tmp_path):
    narrow = datasets.lerobot(tmp_path / "a")
    wide = datasets.lerobot(tmp_path / "b", lengths=(9, 3, 4), robot="wide", action=18)
    for token, fractions in (("value", [0.1, 0.9]), ("step", [0.5, 0.5])):
        run_engine(policy_job(narrow, wide, task__token=token, train__steps=1), tmp_path / token)
        metrics = lines(tmp_path / token / "metrics.jsonl")[-1]
        robot_losses = [metrics["val_stats_loss/bot"], metrics["val_stats_loss/wide"]]
        assert metrics["val/loss"] == pytest.approx(np.dot(fractions, robot_losses))
