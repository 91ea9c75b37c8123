"""The controller, against a loop over `predict` that is written out here."""

import numpy as np
import pytest

from raytrain_app.errors import JobError
from raytrain_app.tasks.policy import UnseenInputWarning
from tests.support import datasets
from tests.tasks.policy.robots import train_policy

STRIDE = 2
STATES = np.array(datasets.frames(episode=1, length=12)["observation.state"], np.float32)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controller")
    root = datasets.lerobot(folder / "bot", lengths=[12] * 4)
    sources = [{"path": str(root), "stride": STRIDE}]
    return train_policy(folder, root, data__sources=sources, task__history=2, train__steps=30)


def chunk_at(policy, frame, states=STATES):
    history = np.stack([states[max(0, frame - 2 * STRIDE)], states[max(0, frame - STRIDE)]], axis=-2)
    return policy.predict(embodiment="bot", state=states[frame], history=history, seed=frame)


@pytest.mark.parametrize(("replan", "frames_per_chunk"), [(1, 1), (3, 3), (100, 8)])
def test_it_keeps_the_history_and_holds_each_action_for_the_stride(policy, replan, frames_per_chunk):
    controller = policy.controller(replan=replan, seed=0)
    expected = []
    for frame in range(len(STATES)):
        frames_into_chunk = frame % frames_per_chunk
        expected.append(chunk_at(policy, frame - frames_into_chunk)[frames_into_chunk // STRIDE])

    for _ in range(2):
        controller.reset()
        reading = np.empty(3, np.float32)
        actions = []
        for state in STATES:
            reading[:] = state
            actions.append(controller.act(state=reading))
        np.testing.assert_array_equal(actions, expected)


def test_a_batch_of_states_runs_episodes_side_by_side(policy):
    states = np.stack([STATES, STATES + 100], axis=1)
    controller = policy.controller("bot", replan=1, seed=0)
    actions = [controller.act(state=state) for state in states]
    np.testing.assert_array_equal(actions[5], chunk_at(policy, 5, states)[:, 0])


@pytest.mark.filterwarnings("ignore:bot was not trained on the instruction")
def test_a_new_instruction_ends_the_chunk(policy):
    controller = policy.controller(seed=0)
    controller.act(state=STATES[0])
    np.testing.assert_array_equal(controller.act(state=STATES[1], text="stop"), chunk_at(policy, 1)[0])


@pytest.mark.parametrize(("state", "message"), [([0, np.nan, 0], "NaN"), ([0, 0], "shape"), ("up", "numbers")])
def test_a_bad_reading_within_a_chunk_is_refused_and_forgotten(policy, state, message):
    controller = policy.controller(replan=2, seed=0)
    controller.act(state=STATES[0])
    with pytest.raises(JobError, match=message):
        controller.act(state=state)
    controller.act(state=STATES[1])
    np.testing.assert_array_equal(controller.act(state=STATES[2]), chunk_at(policy, 2)[0])


@pytest.mark.parametrize(("arguments", "message"), [({"replan": 0}, "replan"), ({"embodiment": "bat"}, "bot")])
def test_wrong_arguments_are_named(policy, arguments, message):
    with pytest.raises(JobError, match=message):
        policy.controller(**arguments)


def test_a_run_that_records_no_stride_says_so(policy, monkeypatch):
    robots = policy.task.data.robots
    monkeypatch.setitem(robots, "bot", robots["bot"].model_copy(update={"stride": None}))
    with pytest.warns(UnseenInputWarning, match="Pass stride="):
        policy.controller()
