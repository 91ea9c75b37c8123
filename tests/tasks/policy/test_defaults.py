"""What a new policy gets by default, and that weights which exist already keep what they had."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.prepare import run_in_process
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.preflight import job_as_begun
from raytrain_app.tasks.policy.objectives import weigh_by_uncertainty
from raytrain_app.utils.storage import Location
from tests.released.support import train_without_ray
from tests.support import datasets
from tests.support.jobs import exported, lines, policy_job, run_engine
from tests.tasks.policy.robots import train_policy

FIRST_RELEASE = {"time_power": 1, "loss_weighting": "uniform", "sampling_steps": 4, "history": 0}
NEW = {"time_power": 3, "loss_weighting": "uncertainty", "sampling_steps": 8, "history": 0}
STEPS_PAST_OBSTACLE = 16
OBSTACLE_RADIUS = 0.2


def chosen(job):
    task = resolve(job).stored_config.task
    return {key: task[key] for key in NEW}


def write_paths_around_an_obstacle(root):
    """Each path goes from (0, -1) to (0, 1), and passes the origin on the left or on the right."""
    rng = np.random.default_rng(0)
    progress = np.linspace(0, 1, STEPS_PAST_OBSTACLE + 1)
    paths = []
    for episode in range(63):
        # The first steps are straight ahead, so the state does not yet show the side.
        swerve = np.sin(np.pi * np.clip((progress - 0.125) / 0.75, 0, 1))
        paths.append(np.stack([(-1) ** episode * rng.uniform(0.45, 0.55) * swerve, 2 * progress - 1], axis=1))
    paths = np.array(paths)
    return datasets.recorded_robot(root, paths[:, :-1], paths[:, 1:])


@pytest.mark.slow
def test_the_default_passes_an_obstacle_on_either_side_where_the_mean_hits_it(tmp_path):
    root = write_paths_around_an_obstacle(tmp_path / "bot")
    policy = train_policy(tmp_path, root, task__horizon=8, task__model_args={"width": 64, "depth": 2}, train__steps=400)

    def drive(act):
        path = [np.tile([0.0, -1.0], (200, 1))]
        for _ in range(STEPS_PAST_OBSTACLE):
            path.append(act(path[-1]))
        return np.stack(path, axis=1)

    controller = policy.controller(replan=8, seed=0)
    paths = drive(lambda state: controller.act(state=state))
    is_clear = np.linalg.norm(paths, axis=2).min(axis=1) > OBSTACLE_RADIUS
    has_arrived = np.linalg.norm(paths[:, -1] - [0, 1], axis=1) < 0.2
    assert np.mean(is_clear & has_arrived) > 0.9
    assert 0.25 < np.mean(paths[:, STEPS_PAST_OBSTACLE // 2, 0] < 0) < 0.75

    # One step from pure noise gives the mean of the demonstrations, as regression with a squared error does.
    policy.task.settings.sampling_steps = 1
    mean_chunk = policy.predict(embodiment="bot", state=[0, -1], seed=0)
    assert np.linalg.norm(mean_chunk, axis=1).min() < OBSTACLE_RADIUS


def test_the_weighted_loss_finds_the_mean_and_the_error_and_reports_the_squared_error():
    targets = torch.tensor([0.0, 0.0, 0.0, 4.0])
    parameters = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([parameters], lr=0.5)
    for _ in range(200):
        prediction, uncertainty = parameters
        squared_error = (prediction - targets).square()
        losses = weigh_by_uncertainty(squared_error, uncertainty.expand(4))
        assert torch.equal(losses, squared_error)
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    assert parameters[0].item() == pytest.approx(1, abs=1e-3)
    assert functional.softplus(parameters[1]).item() == pytest.approx(3**0.5, abs=0.02)


def test_only_a_new_flow_policy_with_the_default_network_gets_every_new_default(tmp_path):
    root = datasets.lerobot(tmp_path / "bot")
    assert chosen(policy_job(root)) == NEW
    assert chosen(policy_job(root, task__model="raytrain_app.models.policy:PolicyNetwork")) == NEW
    assert chosen(policy_job(root, **{f"task__{key}": FIRST_RELEASE[key] for key in NEW})) == FIRST_RELEASE
    assert chosen(policy_job(root, task__objective="regression")) == FIRST_RELEASE
    own_network = policy_job(root, task__model="tests.tasks.policy.test_defaults:own_network", task__model_args={})
    assert chosen(own_network) == NEW | {"loss_weighting": "uniform"}
    idle = resolve(
        policy_job(root, task__objective="regression", task__time_power=2, task__loss_weighting="uncertainty")
    )
    for key in ("time_power", "loss_weighting"):
        assert any(f"task.{key} has no effect" in warning for warning in idle.warnings)


def test_a_stored_job_of_the_first_release_trains_as_it_did(tmp_path):
    stored = resolve(policy_job(datasets.lerobot(tmp_path / "bot"), task__sampling_steps=4)).stored_config.model_dump()
    assert chosen(read_job(stored)) == NEW | {"sampling_steps": 4}
    del stored["task"]["time_power"], stored["task"]["loss_weighting"]
    assert chosen(read_job(stored)) == FIRST_RELEASE


@pytest.mark.parametrize("stored_steps", [None, 1000, 2000])
def test_a_new_policy_trains_for_2000_steps_and_a_run_keeps_the_default_that_it_began_with(tmp_path, stored_steps):
    root = datasets.lerobot(tmp_path / "bot")
    if stored_steps:
        resolver = JobResolver(policy_job(root, run__name="run", train__steps=stored_steps))
        resolver.prepare(run_in_process)
        resolved = resolver.resolve()
        record = RunRecord(Location.of(tmp_path / "runs/run"))
        record.write_start(resolved.stored_config, resolver.identity(), resolved.mixture.spec)
    assert resolve(policy_job(root, run__name="run", train__steps=None)).config.train.steps == (stored_steps or 2000)


def own_network():
    return torch.nn.Linear(1, 1)


def write_swinging_robot(root, episodes=20):
    """Each joint swings about a centre of its own, so a position does not show which way it moves."""
    paths = datasets.joint_paths(episodes=episodes, length=60)
    return datasets.recorded_robot(root, paths[:, :-1], paths[:, 1:])


def test_few_episodes_get_a_history_only_if_one_state_does_not_show_the_motion(tmp_path):
    swinging = write_swinging_robot(tmp_path / "swinging")
    resolved = resolve(policy_job(swinging))
    assert resolved.stored_config.task["history"] == 4
    assert resolved.mixture.spec.columns["history"].shape == (4, 4)
    assert any("task.history is 4, because the episodes of bot" in warning for warning in resolved.warnings)
    assert chosen(policy_job(swinging, task__history=0)) == NEW
    assert chosen(policy_job(write_swinging_robot(tmp_path / "many", episodes=60))) == NEW

    starts = np.random.default_rng(0).uniform(-1, 1, (20, 1, 4))
    paths = starts * 0.97 ** np.arange(61)[:, None]
    assert chosen(policy_job(datasets.recorded_robot(tmp_path / "homing", paths[:, :-1], paths[:, 1:]))) == NEW


@pytest.mark.slow
def test_with_few_episodes_the_default_beats_holding_the_state(tmp_path):
    root = write_swinging_robot(tmp_path / "bot")
    ratios = {}
    for name, overrides in {"default": {}, "without": {"task__history": 0}}.items():
        (tmp_path / name).mkdir()
        train_policy(tmp_path / name, root, train__steps=150, **overrides)
        ratios[name] = lines(tmp_path / name / "run/metrics.jsonl")[-1]["val/action_error_ratio"]
    assert ratios["default"] < 0.6 < 0.9 < ratios["without"]


@pytest.mark.slow
@pytest.mark.parametrize("begun_with", [FIRST_RELEASE, NEW | {"history": 4}], ids=["first release", "new"])
def test_a_job_that_names_no_key_resumes_and_starts_from_a_run_with_that_runs_settings(tmp_path, begun_with):
    job = policy_job(write_swinging_robot(tmp_path / "bot"), optim__schedule="constant").model_dump(mode="json")
    named = {f"task.{key}": value for key, value in begun_with.items()}
    whole = train_without_ray(job, named | {"run.name": "whole", "train.steps": 6})
    run = train_without_ray(job, named | {"run.name": "run", "train.steps": 3})
    if begun_with == FIRST_RELEASE:
        record = json.loads((run / "run.json").read_text())
        del record["identity"]["task.time_power"], record["identity"]["task.loss_weighting"]
        (run / "run.json").write_text(json.dumps(record))

    train_without_ray(job, {"run.name": "run", "train.steps": 6})
    torch.testing.assert_close(exported(run), exported(whole), rtol=0, atol=0)
    assert chosen(read_job(job, {"run.init_from": str(run)})) == begun_with
    version = json.loads((run / "final/meta.json").read_text())["format_version"]
    assert version == (2 if begun_with == FIRST_RELEASE else 5)


def test_a_sweep_of_the_first_release_goes_on_with_its_settings(tmp_path):
    job = policy_job(write_swinging_robot(tmp_path / "bot"), train__steps=None).model_dump(mode="json")
    sweep = Sweep.model_validate({"job": "job.yaml", "name": "old", "space": {"optim.lr": {"grid": [0.1, 0.2]}}})
    assert job_as_begun(sweep, job) == job
    folder = tmp_path / "runs/old"
    folder.mkdir(parents=True)
    (folder / "sweep.json").write_text(json.dumps({"format_version": 2, "identity": {"task.use": "policy"}}))
    assert chosen(read_job(job_as_begun(sweep, job))) == FIRST_RELEASE
    assert job_as_begun(sweep, job)["train"]["steps"] == 1000


@pytest.mark.slow
def test_faults_and_the_number_of_workers_do_not_change_the_weighted_loss(tmp_path):
    root = datasets.lerobot(tmp_path / "bot", lengths=(9, 8, 7, 9))
    sgd = {"optim__name": "sgd", "optim__lr": 0.1}
    nan = {"kind": "nonfinite_input", "step": 3}
    run_engine(policy_job(root, guard__faults=[nan], **sgd), tmp_path / "one")
    faults = [nan, {"kind": "oom", "step": 5, "above": 2}]
    run_engine(policy_job(root, guard__faults=faults, **sgd), tmp_path / "two", world_size=2)
    weights = exported(tmp_path / "one")
    torch.testing.assert_close(exported(tmp_path / "two"), weights, rtol=1e-4, atol=1e-5)
    assert weights["model/heads.robot_bot.uncertainty.actions.weight"].any()
