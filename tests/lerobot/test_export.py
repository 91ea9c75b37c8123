"""What `raytrain export` writes, opened and run by LeRobot alone."""

import json
import sys

import numpy as np
import pytest
import torch

import raytrain_app
from raytrain_app.errors import JobError
from tests.lerobot.support import ENVIRONMENT, ROBOTS, STATE, observations, open_in_lerobot, run_export
from tests.support.commands import Command
from tests.support.jobs import run_engine


def own_run(jobs, folder, robots, **task):
    """Trains a `policy` task that sees earlier states."""
    task = {"use": "policy", "horizon": 4, "history": 2, "image_size": 32, "model_args": {"width": 32}} | task
    run_engine(jobs.job("act", robots, {"task": task, "train.steps": 5}), folder)
    return folder


@pytest.mark.parametrize("name", ROBOTS)
@pytest.mark.parametrize("kind", ["act", "diffusion", "smolvla"])
def test_lerobot_gives_each_robot_the_actions_of_predict(jobs, tmp_path, kind, name):
    run = jobs.run(kind, *ROBOTS)
    if (kind, name) == ("smolvla", "blind"):
        with pytest.raises(JobError, match=r"no camera\. Add --plugin"):
            run_export(run, tmp_path / "out", embodiment=name)
        return
    output = run_export(run, tmp_path / "out", embodiment=name)
    assert ("give it the state as both" in output) == (name == "blind")
    policy, act = open_in_lerobot(tmp_path / "out")
    trained = raytrain_app.load(run)

    # Two chunks are played, so that the second one has a real history.
    chunk_length = policy.config.n_action_steps
    steps = observations(name, 2 * chunk_length)
    for frame, (inputs, batch) in enumerate(steps):
        if frame % chunk_length == 0:
            earlier, _ = steps[max(0, frame - 1)]
            past = {"history": earlier["state"][:, None], "image_history": [earlier["images"]]}
            chunk = trained.predict(embodiment=name, **inputs, **past, seed=frame)
        if kind == "smolvla" and ENVIRONMENT in batch:
            batch[STATE] = torch.tensor(inputs["state"])
        torch.manual_seed(frame)
        action = act({ENVIRONMENT: batch[STATE]} | batch)
        # The actions are near 200, and vary by about 25.
        np.testing.assert_allclose(action, chunk[:, frame % chunk_length], atol=2e-3)


def test_the_controller_drives_diffusion_as_lerobot_does(jobs, tmp_path):
    run = jobs.run("diffusion", *ROBOTS)
    run_export(run, tmp_path / "out", embodiment="push")
    policy, act = open_in_lerobot(tmp_path / "out")
    controller = raytrain_app.load(run).controller("push", replan=policy.config.n_action_steps, seed=0)
    for frame, (inputs, batch) in enumerate(observations("push", 7)):
        torch.manual_seed(frame)
        np.testing.assert_allclose(act(batch), controller.act(**inputs), atol=2e-3)


def test_each_seed_of_the_controller_has_its_own_noise(jobs):
    trained = raytrain_app.load(jobs.run("diffusion", *ROBOTS))
    ((inputs, _),) = observations("blind", 1)
    first, again, other = (trained.controller("blind", seed=seed).act(**inputs) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_what_lerobot_cannot_express_goes_through_the_plugin(jobs, tmp_path):
    run_engine(jobs.job("act", ["blind"], {"data.sources.0.relative": [0, 1]}), tmp_path / "run")
    with pytest.raises(JobError, match=r"`relative` actions\. Add --plugin"):
        run_export(tmp_path / "run", tmp_path / "out")
    run_export(tmp_path / "run", tmp_path / "out", plugin=True)
    import lerobot_policy_raytrain  # noqa: F401

    _, act = open_in_lerobot(tmp_path / "out")
    ((inputs, batch),) = observations("blind", 1)
    expected = raytrain_app.load(tmp_path / "run").predict(embodiment="blind", **inputs)
    np.testing.assert_array_equal(act(batch), expected[:, 0])


def test_the_plugin_gives_the_controllers_actions(jobs, tmp_path):
    import lerobot_policy_raytrain  # noqa: F401

    run = own_run(jobs, tmp_path / "run", ["wide", "push"], temperature=0)
    run_export(run, tmp_path / "out", embodiment="wide")
    policy, act = open_in_lerobot(tmp_path / "out")
    controller = raytrain_app.load(run).controller("wide")
    steps = observations("wide", 6, batch_size=2)
    for _ in range(2):
        policy.reset()
        controller.reset()
        for inputs, batch in steps:
            np.testing.assert_array_equal(act(batch), controller.act(**inputs))
    assert policy.predict_action_chunk(batch).shape == (2, 4, 4)
    del batch[ENVIRONMENT]
    with pytest.raises(ValueError, match=f"needs {ENVIRONMENT}"):
        act(batch)


@pytest.mark.parametrize("kind", ["act", "policy"])
@pytest.mark.timeout(900)
def test_lerobot_eval_drives_the_export(jobs, tmp_path, kind):
    if kind == "act":
        run_engine(jobs.job("act", ["push", "blind"], vision_backbone="resnet18"), tmp_path / "run")
    else:
        own_run(jobs, tmp_path / "run", ["push"])
    run_export(tmp_path / "run", tmp_path / "out", embodiment="push")
    arguments = ["--policy.path=out", "--env.type=pusht", "--env.episode_length=10", "--output_dir=scores"]
    arguments += ["--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false"]
    program = (sys.executable, "-m", "lerobot.scripts.lerobot_eval")
    with Command(tmp_path, *arguments, program=program, SDL_VIDEODRIVER="dummy") as command:
        assert command.process.wait(800) == 0, command.output
    assert json.loads((tmp_path / "scores/eval_info.json").read_text())["overall"]["n_episodes"] == 2
