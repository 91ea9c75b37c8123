"""Tests how a policy is scored open-loop, in validation and in `raytrain eval`."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner

from raytrain_app.cli import main
from tests.support.jobs import lines
from tests.tasks.policy.robots import EPISODE_LENGTH, episode_columns, train_policy, write_robot

pytestmark = pytest.mark.slow

HORIZON = 4
EPISODES = 20
HELD_OUT_EPISODES = [9, 19]


class Episode(NamedTuple):
    states: np.ndarray
    actions: np.ndarray


class ScoredRun(NamedTuple):
    """A finished run, with each robot's episodes and the last row of its metrics."""

    folder: Path
    policy: Any
    episodes: dict[str, list[Episode]]
    metrics: dict[str, Any]


def write_random_walks(root, choose_actions):
    """Writes a robot that is named after its folder and whose state wanders at random. Returns its episodes."""
    episodes = []

    def random_walk_episode(rng, episode_index):
        states = 100 + np.cumsum(rng.normal(size=(EPISODE_LENGTH, 2)), axis=0) + 10 * rng.normal(size=2)
        actions = choose_actions(states, rng)
        episodes.append(Episode(states, actions))
        return episode_columns(states, actions)

    write_robot(root, random_walk_episode, episodes=EPISODES, robot=root.name)
    return episodes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains on two robots. The action of `bot` follows its state. That of `wheels` does not, so it cannot hold."""
    folder = tmp_path_factory.mktemp("scores")
    episodes = {
        "bot": write_random_walks(folder / "bot", lambda states, rng: states + 0.5),
        "wheels": write_random_walks(folder / "wheels", lambda states, rng: rng.normal(size=(EPISODE_LENGTH, 3))),
    }
    roots = [folder / name for name in episodes]
    policy = train_policy(folder, *roots, task__objective="regression", train__steps=30, task__scored_rows=None)
    return ScoredRun(folder, policy, episodes, metrics=lines(folder / "run/metrics.jsonl")[-1])


def held_out_error(episodes, predict_chunk):
    """Returns the mean absolute error of the chunks that start at each held-out frame."""
    errors = []
    for index in HELD_OUT_EPISODES:
        episode = episodes[index]
        for frame, state in enumerate(episode.states):
            true_chunk = episode.actions[frame : frame + HORIZON]
            predicted_chunk = predict_chunk(state)[: len(true_chunk)]
            errors.append(np.abs(predicted_chunk - true_chunk))
    return np.concatenate(errors).mean()


def expected_errors(policy, robot, episodes):
    training_actions = [episode.actions for index, episode in enumerate(episodes) if index not in HELD_OUT_EPISODES]
    mean_action = np.concatenate(training_actions).mean(axis=0)
    errors = {
        "action_error": held_out_error(episodes, lambda state: policy.predict(embodiment=robot, state=state)),
        "mean_action_error": held_out_error(episodes, lambda state: [mean_action] * HORIZON),
    }
    if robot == "bot":
        errors["hold_error"] = held_out_error(episodes, lambda state: [state] * HORIZON)
    return errors


def test_scores_are_what_a_user_would_work_out_with_predict(run):
    ratios = []
    for robot, episodes in run.episodes.items():
        errors = expected_errors(run.policy, robot, episodes)
        prefix = f"val_stats_metric/{robot}_"
        logged = {key.removeprefix(prefix): value for key, value in run.metrics.items() if key.startswith(prefix)}
        assert logged == pytest.approx(errors, rel=1e-4)
        policy_error = errors.pop("action_error")
        ratios.append(policy_error / min(errors.values()))
    assert run.metrics["val/action_error_ratio"] == pytest.approx(np.mean(ratios), rel=1e-4)


def test_eval_repeats_the_scores_of_a_moved_run_and_checks_its_overrides(run):
    moved = run.folder / "moved"
    shutil.move(run.folder / "run", moved)

    def run_eval(*overrides):
        return CliRunner().invoke(main, ["eval", str(moved), *overrides], catch_exceptions=False)

    def first_robots_scores(output):
        table_row = output.splitlines()[2]
        return table_row.split()[2:]

    output = run_eval().output
    eval_json = (moved / "eval.json").read_text()
    assert "open-loop" in output
    assert f"{run.metrics['val_stats_metric/bot_hold_error']:.4g}" in output
    validation_metrics = {key: value for key, value in run.metrics.items() if key.startswith("val")}
    assert json.loads(eval_json)["metrics"] == pytest.approx(validation_metrics, rel=1e-5)
    assert "Predicted chunks" in (moved / "report.html").read_text()

    # Naming the same episodes as a new source gives the same scores, which are only printed.
    source = f"{{path: {run.folder / 'bot'}, episodes: {HELD_OUT_EPISODES}, split: validation}}"
    output_for_source = run_eval(f"data.sources=[{source}]").output
    assert first_robots_scores(output_for_source) == first_robots_scores(output)
    assert "wheels" not in output_for_source
    assert (moved / "eval.json").read_text() == eval_json

    for override, message in [
        ("data.sources.0.embodiment=new", "does not know new"),
        ("task.horizon=2", "cannot change"),
        ("data.validation=0", "Nothing is held out"),
    ]:
        result = run_eval(override)
        assert result.exit_code == 2
        assert message in result.stderr
