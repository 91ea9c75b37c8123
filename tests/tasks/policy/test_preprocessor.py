"""`predict` gives the network, bit for bit, what training gives it for the same recorded frame."""

import numpy as np
import pytest
import torch

from raytrain_app.core.contract import Samples
from raytrain_app.inference import Trained
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.policy import PolicyNetwork, UnseenInputWarning
from tests.data.support import training_samples
from tests.support import videos
from tests.support.jobs import policy_job
from tests.tasks.policy.robots import EPISODE_LENGTH, episode_columns, write_robot

HORIZON = 3
STRIDE = 2
SEEN_FIELDS = ("state", "history", "images", "image_mask", "image_history", "image_history_mask", "embodiment")


def write_noisy_robot(root, width, cameras):
    """Returns the raw values of each episode. The actions follow the states, so they are learnt as relative."""
    episodes = []

    def make_episode(rng, episode_index):
        states = (50 * rng.normal(size=width) + rng.normal(size=(EPISODE_LENGTH, width))).astype(np.float32)
        actions = (states + rng.normal(size=states.shape)).astype(np.float32)
        frames = {camera: rng.integers(256, size=(EPISODE_LENGTH, 30, 44, 3), dtype=np.uint8) for camera in cameras}
        episodes.append((states, actions, frames))
        pictures = {f"observation.images.{camera}": list(map(videos.png, frames[camera])) for camera in cameras}
        return episode_columns(states, actions) | pictures

    write_robot(root, make_episode, episodes=3, robot=root.name)
    for camera in cameras:
        videos.declare(root, f"observation.images.{camera}", "image")
    return episodes


class Spy(PolicyNetwork):
    def forward(self, observation, actions, time, states=None):
        self.inputs = {name: getattr(observation, name) for name in SEEN_FIELDS} | {"actions": actions, "later": states}
        return super().forward(observation, actions, time, states)


@pytest.mark.parametrize(("resize", "mode"), [("squeeze", "forward_dynamics"), ("pad", "inverse_dynamics")])
def test_training_and_predict_give_the_network_the_same_inputs(tmp_path, resize, mode):
    cameras = {"narrow": ["top"], "wide": ["wrist", "top"]}
    recorded = {
        name: write_noisy_robot(tmp_path / name, width, cameras[name]) for name, width in (("narrow", 2), ("wide", 5))
    }
    sources = [{"path": str(tmp_path / name), "cameras": cameras[name], "stride": STRIDE} for name in cameras]
    settings = {"horizon": HORIZON, "history": 2, "image_history": 2, "image_size": 16, "modes": {mode: 1}}
    settings |= {"use": "policy", "model": f"{__name__}:Spy", "context_dropout": 0, "model_args": {"width": 8}}
    resolved = resolve(policy_job(tmp_path / "narrow", task=settings, data={"sources": sources, "resize": resize}))
    task = resolved.build_task()
    policy = Trained(task, task.build_model(), meta={})
    batch = training_samples(resolved)
    with torch.no_grad():
        task.losses(policy.model, Samples(batch, torch.device("cpu")))
    trained_inputs = policy.model.inputs
    assert set(batch.tags["embodiment"]) == {0, 1}
    assert task.data.robots["wide"].relative

    for row, (robot, episode, frame) in enumerate(
        zip(*map(batch.tags.get, ("embodiment", "episode", "frame")), strict=True)
    ):
        embodiment = task.data.embodiments[robot]
        states, actions, frames = recorded[embodiment][episode]
        # Near the start of an episode the caller has a short history, or none.
        earlier = sorted({max(0, frame - back * STRIDE) for back in (1, 2)})
        chunk = frame + STRIDE * np.arange(HORIZON)
        shown = {"actions": actions[chunk.clip(max=EPISODE_LENGTH - 1)]}
        if mode == "inverse_dynamics":
            shown = {"states": states[(chunk + STRIDE).clip(max=EPISODE_LENGTH - 1)]}
        policy.predict(
            embodiment=embodiment,
            state=states[frame],
            history=states[earlier],
            images={camera: frames[camera][frame] for camera in frames},
            image_history=[{camera: frames[camera][step] for camera in frames} for step in earlier],
            mode=mode,
            **shown,
        )
        for name in (*SEEN_FIELDS, "actions" if "actions" in shown else "later"):
            torch.testing.assert_close(
                policy.model.inputs[name][0], trained_inputs[name][row], rtol=0, atol=0, msg=name
            )


def test_a_dropped_history_of_frames_is_what_predict_makes_of_none(tmp_path):
    recorded = write_noisy_robot(tmp_path / "bot", 2, ["top"])
    keys = {"task__image_history": 1, "task__image_size": 16, "data__sources__0__cameras": ["top"]}
    resolved = resolve(policy_job(tmp_path / "bot", task__model=f"{__name__}:Spy", task__context_dropout=0.5, **keys))
    task = resolved.build_task()
    policy = Trained(task, task.build_model(), meta={})
    batch = training_samples(resolved)
    task.losses(policy.model, Samples(batch, torch.device("cpu")))

    def is_still():
        return (policy.model.inputs["image_history"][:, 0] == policy.model.inputs["images"]).flatten(1).all(dim=1)

    assert 0.3 < is_still()[batch.tags["frame"] > 0].float().mean() < 0.7
    states, _, frames = recorded[0]
    inputs = {"embodiment": "bot", "state": states[1], "images": frames["top"][1]}
    policy.predict(**inputs)
    assert is_still().all()

    for changes, history, message in [
        ({"task__context_dropout": 0}, None, "image_history= is missing"),
        ({"task__image_history": 0}, [frames["top"][0]], "image_history= is ignored"),
    ]:
        task = resolve(policy_job(tmp_path / "bot", **keys | changes)).build_task()
        with pytest.warns(UnseenInputWarning, match=message):
            Trained(task, task.build_model(), meta={}).predict(**inputs, image_history=history)
