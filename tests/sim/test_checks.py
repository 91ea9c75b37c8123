"""What a job's `evaluate` section is refused or warned for, and the environments that need no configuration."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.demo.arms import ARMS
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.sim.episodes import score_plans
from raytrain_app.sim.process import EnvProcess
from raytrain_app.sweeps.preflight import require_metric
from tests.support import datasets, envs
from tests.support.jobs import policy_job, table_job

pytestmark = pytest.mark.slow


def resolve_with(demonstrations, env, **overrides):
    return resolve(policy_job(demonstrations, evaluate__envs=[{"use": envs.USE} | env], **overrides))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"args": {"form": "wide"}}, r"evaluate.envs.0 \(Slider\): slider has a state of 2 values.* shape \[3\]"),
        ({"args": {"from": "flat"}}, "Making the environment raised TypeError.*Check `use` and `args`"),
        ({"args": {"sign": "done"}}, "neither is_success nor success"),
        ({"use": "CartPole-v1"}, "an action of 1 continuous values, and the action space is Discrete"),
        ({"use": "nowhere/Thing-v0"}, "gymnasium has no nowhere/Thing-v0"),
        ({"embodiment": "slide"}, "Did you mean slider"),
        ({"use": "live:make"}, "Put the factory in a module"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused(demonstrations, env, message):
    with pytest.raises(JobError, match=message):
        resolve_with(demonstrations, env)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"checkpoint.monitor": "sim_success/slider"}, "Did you mean sim_success/Slider"),
        ({"checkpoint.monitor": "sim/success", "train.early_stopping": 2}, "would depend on timing"),
        ({"task.modes": {"forward_dynamics": 1}}, "needs a robot policy that chooses actions"),
    ],
)
def test_keys_that_cannot_work_with_it_are_refused(demonstrations, overrides, message):
    with pytest.raises(JobError, match=message):
        resolve_with(demonstrations, {}, **overrides)


def test_a_task_without_robots_is_refused(tmp_path):
    with pytest.raises(JobError, match="needs a robot policy"):
        resolve(table_job(datasets.table(tmp_path / "t.parquet"), {"evaluate.envs": [{"use": envs.USE}]}))


def test_doubts_are_warnings(demonstrations):
    args = {"seeded": False, "faults": {100_000: "crash"}}
    job = resolve_with(demonstrations, {"args": args}, evaluate__every=50, checkpoint__monitor="sim/success")
    warnings = "\n".join(job.warnings)
    assert "Two resets with one seed gave different states" in warnings
    assert "In a trial, the environment ended its process in `step`" in warnings
    assert "evaluate.every has no effect" in warnings
    assert "Set checkpoint.mode to max" in warnings


def test_a_sweep_may_rank_by_success_even_if_nothing_is_held_out(demonstrations):
    monitor = {"checkpoint.monitor": "sim/success", "checkpoint.mode": "max", "evaluate.every": 5}
    job = resolve_with(demonstrations, {"name": "slide"}, data__validation=0, **monitor)
    assert not [warning for warning in job.warnings if "evaluate" in warning or "checkpoint" in warning]
    for metric in ("sim/success", "sim_success/slide", "best/sim_success"):
        require_metric(metric, job)
    with pytest.raises(JobError, match="It has no simulator"):
        require_metric("sim/success", resolve(policy_job(demonstrations)))


def test_a_registered_environment_is_made_by_its_id_and_gets_actions_within_its_space(demonstrations):
    (plan,) = resolve_with(demonstrations, {"use": "tests.support.registered_envs:Slider-v0"}).environments()
    with closing(EnvProcess()) as process:
        process.make(plan, renders=True)
        (first,) = process.call("reset", [3])
        second = process.call("step", {0: np.array([5.0])})[0]
        assert process.call("render").shape == (16, 16, 3)
    assert plan.name == "Slider-v0"
    assert second.state - first.state == pytest.approx([0.125, 0])


def test_a_camera_gets_the_frame_that_is_rendered_when_the_policy_looks(demonstrations):
    (plan,) = resolve_with(demonstrations, {"episodes": 1, "max_steps": 3, "args": {"tolerance": 0}}).environments()
    plan = replace(plan, inputs=plan.inputs._replace(cameras=("observation.image",)))
    frames = []

    def act(state, images, text):
        frames.append(images["observation.image"][0])
        return np.array([[0.25]])

    score_plans(SimpleNamespace(controller=lambda **_: SimpleNamespace(act=act)), [plan])
    position, _ = envs.start_of(100_000)
    np.testing.assert_array_equal(frames, [envs.draw(position + 0.25 * step) for step in range(3)])


def test_the_demos_arms_pass_the_expert_and_fail_an_arm_that_stays_put(tmp_path):
    overrides = {"run.storage": str(tmp_path), "data.sources": [{"path": "demo:arm3"}]}
    plans = resolve(read_job(demo.JOB_FILE, overrides)).environments()
    first_states = []

    def success_rate(choose_action):
        def act(state, images, text):
            first_states.append(state)
            return np.stack([choose_action(row[:3], row[3:]) for row in state])

        policy = SimpleNamespace(controller=lambda **_: SimpleNamespace(act=act))
        return score_plans(policy, plans)["arm3"].success

    assert success_rate(ARMS["arm3"].expert) == 1
    assert success_rate(lambda angles, goal: angles) == 0
    # These are the first and the last goal that earlier releases used.
    assert first_states[0][[0, -1], 3:] == pytest.approx(np.array([[0.744, 0.386], [0.25, 0.759]]), abs=1e-3)
