"""A policy's samples, from files to batches: chunks, strides, histories, modes and instructions."""

import json

import numpy as np
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.data.support import training_samples, validation_samples
from tests.support import datasets
from tests.support.jobs import policy_job

# This is the horizon of `policy_job`.
HORIZON = 4


def assert_sample_matches_its_episode(batch, row, spec, lengths):
    robot = spec.robots[spec.embodiments[batch.tags["embodiment"][row]]]
    episode = batch.tags["episode"][row]
    frame = batch.tags["frame"][row]
    width = robot.action.width
    raw = datasets.frames(episode, lengths[episode], state=robot.state.width, action=width)
    assert batch.tags["index"][row] == sum(lengths[:episode]) + frame

    state = robot.state.restore(batch.inputs["state"][row, : robot.state.width])
    np.testing.assert_allclose(state, raw["observation.state"][frame], atol=1e-4)

    expected_chunk = np.array(raw["action"][frame : frame + HORIZON])
    steps = len(expected_chunk)
    chunk = batch.inputs["action"][row]
    np.testing.assert_allclose(robot.action.restore(chunk[:steps, :width]), expected_chunk, atol=1e-4)
    assert not chunk[:, width:].any()

    expected_mask = np.zeros((HORIZON, 4), bool)
    expected_mask[:steps, :width] = True
    assert (batch.masks["action"][row] == expected_mask).all()
    assert batch.tokens["action"][row] == expected_chunk.size


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_chunks_stop_at_the_episodes_end_and_padding_is_masked(tmp_path, version):
    lengths = (5, 2, 4)
    narrow = datasets.lerobot(tmp_path / "narrow", lengths, version)
    wide = datasets.lerobot(tmp_path / "wide", lengths, version, robot="wide", state=5, action=4)
    resolved = resolve(policy_job(narrow, wide))
    spec = resolved.mixture.spec
    training = training_samples(resolved)
    validation = validation_samples(resolved)
    assert set(training.tags["episode"]) == {0, 1}
    assert set(validation.tags["episode"]) == {2}
    assert len(validation) == 8
    for batch in (training, validation):
        for row in range(len(batch)):
            assert_sample_matches_its_episode(batch, row, spec, lengths)

    training_actions = np.concatenate([datasets.frames(episode, lengths[episode])["action"] for episode in (0, 1)])
    np.testing.assert_allclose(spec.robots["bot"].action.mean, training_actions.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(spec.robots["bot"].action.scale, training_actions.std(axis=0), rtol=1e-6)


def test_a_stride_spaces_history_actions_and_later_states_within_the_episode(tmp_path):
    lengths = (11, 9, 3)
    root = datasets.lerobot(tmp_path / "bot", lengths)
    job = policy_job(
        root, data__sources__0__stride=3, task__history=2, task__modes={"wam": 1}, data__sources__0__relative=[1]
    )
    resolved = resolve(job)
    robot = resolved.mixture.spec.robots["bot"]
    assert robot.relative == [1]
    assert robot.hz == 3.33

    batch = training_samples(resolved)
    state = robot.state.restore(batch.inputs["state"])
    chunks = {
        "action": robot.restore_actions(batch.inputs["action"], state),
        "state": robot.restore_states(batch.inputs["next_states"], state),
    }
    for row, (episode, frame) in enumerate(zip(batch.tags["episode"], batch.tags["frame"], strict=True)):
        raw = datasets.frames(episode, lengths[episode])
        expected_chunks = {
            "action": raw["action"][frame::3][:HORIZON],
            "state": raw["observation.state"][frame + 3 :: 3][:HORIZON],
        }
        for kind, expected in expected_chunks.items():
            mask = batch.masks[kind][row]
            np.testing.assert_allclose(chunks[kind][row][mask], np.ravel(expected), atol=1e-3)
            assert batch.tokens[kind][row] == np.size(expected)
        history = batch.inputs["history"][row, :, 0] * robot.change.scale[0]
        np.testing.assert_allclose(history, [-min(frame, 6), -min(frame, 3)], atol=1e-4)


def test_modes_are_mixed_by_weight_and_ask_for_their_own_tokens(tmp_path):
    root = datasets.lerobot(tmp_path / "bot", lengths=(50, 50))
    weights = {"policy": 4, "forward_dynamics": 3, "inverse_dynamics": 2, "wam": 1}
    resolved = resolve(policy_job(root, task__modes=weights, train__steps=100, train__batch_size=200))
    batch = training_samples(resolved)
    assert np.bincount(batch.tags["mode"]) / len(batch) == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.01)

    # These samples are far from their episode's end, so their chunks are whole.
    early = batch.take(np.flatnonzero(batch.tags["frame"] < 40))
    modes = [resolved.mixture.spec.modes[position] for position in early.tags["mode"]]
    has_next_states = early.inputs["next_states"].any(axis=(1, 2))
    combinations = set(zip(modes, early.tokens["action"], early.tokens["state"], has_next_states, strict=True))
    assert combinations == {
        ("policy", 8, 0, False),
        ("forward_dynamics", 0, 12, True),
        ("inverse_dynamics", 8, 0, True),
        ("wam", 8, 12, True),
    }

    one_rank = Batch.join(list(resolved.training_batches(DataShard(rank=1, world_size=4), steps_taken=0)))
    np.testing.assert_array_equal(one_rank.tags["mode"], batch.tags["mode"][1::4])


def test_instructions_come_from_each_frame_or_else_from_its_episode(tmp_path):
    def add_task_index(columns):
        return columns | {"task_index": [7 if frame > 1 else 0 for frame in columns["frame_index"]]}

    by_frame = datasets.lerobot(tmp_path / "a", change=add_task_index)
    tasks = [{"task_index": 7, "task": "lift"}, {"task_index": 0, "task": "reach"}]
    (by_frame / "meta/tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    by_episode = datasets.lerobot(tmp_path / "b", lengths=(3, 3), robot="b")
    episodes = [{"episode_index": number, "tasks": ["wave"]} for number in (0, 1)]
    (by_episode / "meta/episodes.jsonl").write_text("\n".join(json.dumps(episode) for episode in episodes))

    resolved = resolve(policy_job(by_frame, by_episode))
    spec = resolved.mixture.spec
    batch = training_samples(resolved)
    text_by_frame = np.where(batch.tags["frame"] > 1, "lift", "reach")
    expected_texts = np.where(batch.tags["source"] == 0, text_by_frame, "wave")
    assert [spec.texts[position] for position in batch.tags["text"]] == expected_texts.tolist()
    assert spec.robots["bot"].text is None
    assert spec.robots["b"].text == "wave"
