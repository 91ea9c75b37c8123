"""Samples that reach back in time: earlier frames, earlier actions, and LeRobot's conventions.

Frame f of episode e has the number 100 e + f. Its state holds that number, its action the negative, and its image
shows it.
"""

import json
from types import MappingProxyType

import numpy as np

from raytrain_app import Chunks, Task, Term
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.policy.controller import Controller
from raytrain_app.tasks.policy.request import PredictRequest
from tests.data.support import training_samples
from tests.support import datasets, videos
from tests.support.jobs import policy_job
from tests.support.toys import TableNet

LAYOUT = Chunks(3, history=2, image_size=48, image_history=2, earlier_actions=2, as_lerobot=True)
LENGTHS = (5, 7, 4)


class Reader(Task):
    default_model = TableNet
    terms = (Term("action", "action"),)

    @classmethod
    def layout(cls, settings):
        return LAYOUT

    def losses(self, model, samples):
        raise NotImplementedError


def resolved_job(root, **source):
    source = {f"data__sources__0__{key}": value for key, value in source.items()}
    return resolve(policy_job(root, task={"use": f"{__name__}:Reader"}, data__validation=0, **source))


def test_earlier_steps_come_from_the_samples_own_episode(tmp_path):
    resolved = resolved_job(videos.filmed(tmp_path / "bot", LENGTHS), cameras=["top"], stride=2)
    batch = training_samples(resolved)
    robot = resolved.mixture.spec.robots["bot"]
    assert len(set(batch.tags["index"])) == sum(LENGTHS)
    for row, (episode, frame) in enumerate(zip(batch.tags["episode"], batch.tags["frame"], strict=True)):
        wanted = frame + 2 * np.arange(-2, 3)
        is_inside = (wanted >= 0) & (wanted < LENGTHS[episode])
        numbers = 100 * episode + wanted.clip(0, LENGTHS[episode] - 1)
        assert [videos.number_in(image) for image in batch.inputs["image_history"][row, :, 0]] == list(numbers[:2])
        np.testing.assert_allclose(robot.state.restore(batch.inputs["history"][row])[:, 0], numbers[:2], atol=1e-3)
        np.testing.assert_allclose(robot.action.restore(batch.inputs["action"][row])[:, 0], -numbers, atol=1e-3)
        assert batch.masks["action"][row, :, 0].tolist() == is_inside.tolist()
    assert batch.inputs["image_history_mask"].all()
    assert (batch.tokens["sample"] == 1).all()


def test_the_controller_shows_the_frames_that_training_did(tmp_path):
    resolved = resolved_job(videos.filmed(tmp_path / "bot", LENGTHS), cameras=["top"], stride=2)
    task = resolved.build_task()
    shown = []

    def predict(*, embodiment, state, text, **inputs):
        batch = PredictRequest(task.data, embodiment, state).to_batch(LAYOUT, actions=None, states=None, **inputs)
        frames = [*batch.inputs["image_history"][0, :, 0], batch.inputs["images"][0, 0]]
        shown.append([videos.number_in(frame) for frame in frames])
        return np.zeros((3, 2))

    controller = Controller(task, predict, embodiment=None, replan=1, seed=0, stride=None)
    buffer = videos.numbered(0)
    for frame in range(6):
        # A camera's driver may write each frame into the same array, and its mapping may not allow a copy.
        buffer[:] = videos.numbered(frame)
        controller.act(np.full(3, frame), images=MappingProxyType({"top": buffer}))
    assert shown == [[0, 0, 0], [0, 0, 1], [0, 0, 2], [0, 1, 3], [0, 2, 4], [1, 3, 5]]


def test_a_robot_records_the_columns_of_its_state(tmp_path):
    def add_goal(columns):
        return columns | {"goal": [[frame, 1.0] for frame in columns["frame_index"]]}

    root = datasets.lerobot(tmp_path / "bot", change=add_goal)
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"features": {"goal": {"shape": [2]}}}))
    robot = resolved_job(root, state=["goal", "observation.state"]).mixture.spec.robots["bot"]
    assert robot.state_columns == [("goal", 2), ("observation.state", 3)]
