"""What a policy learns, on robots whose rules are known, and how it is scored."""

import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import raytrain_app
from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from raytrain_app.demo.arms import ARMS
from raytrain_app.demo.closed_loop import run_closed_loop
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import datasets, videos
from tests.support.jobs import lines, policy_job, run_engine

pytestmark = pytest.mark.slow
FAST = {"train__batch_size": 64, "optim__lr": 0.01, "train__validate_every": 10_000}


def robot(root, rule, episodes=40, length=8, **options):
    """`rule(random, episode)` gives an episode's states and actions, and any other columns."""
    random = np.random.default_rng(0)

    def change(columns):
        state, action, *more = rule(random, columns["episode_index"][0])
        return columns | {
            "observation.state": np.array(state).tolist(),
            "action": np.array(action).tolist(),
            **dict(more),
        }

    return datasets.lerobot(root, [length] * episodes, change=change, **options)


def trained(folder, *roots, **settings):
    job = policy_job(*roots, **FAST | settings)
    run_engine(job, folder / "run")
    (folder / "run/config.yaml").write_text(dump_job(resolve(job).job))
    (folder / "run/run.json").write_text("{}")
    return raytrain_app.load(folder / "run")


@pytest.mark.parametrize("objective", ["flow", "ddpm", "regression"])
def test_samplers_take_either_way_round_and_regression_only_one(tmp_path, objective):
    root = robot(tmp_path / "bot", lambda random, episode: ([[0.0]] * 8, [[20.0 if episode % 3 else 10.0]] * 8), 60)
    policy = trained(
        tmp_path, root, task__objective=objective, train__steps=400, task__temperature=1, task__sampling_steps=16
    )
    first = policy.predict(embodiment="bot", state=np.zeros((400, 1)), seed=0)[:, 0, 0]
    low, high = np.mean(abs(first - 10) < 1.5), np.mean(abs(first - 20) < 1.5)
    assert (low, high) == ((0, 1) if objective == "regression" else pytest.approx((1 / 3, 2 / 3), abs=0.12))


def test_one_model_learns_all_four_modes(tmp_path):
    def integrator(random, episode):
        action = random.uniform(-1, 1, (8, 1))
        return random.uniform(-5, 5) + 2 * (np.cumsum(action, 0) - action), action

    modes = {"policy": 1, "forward_dynamics": 2, "inverse_dynamics": 2, "wam": 3}
    policy = trained(
        tmp_path,
        robot(tmp_path / "bot", integrator, 200),
        task__modes=modes,
        task__horizon=2,
        train__steps=700,
        task__sampling_steps=16,
    )
    ask = {"embodiment": "bot", "state": [1.0], "seed": 0}
    assert policy.predict(**ask, mode="forward_dynamics", actions=[[0.6], [-0.5]])[:, 0] == pytest.approx(
        [2.2, 1.2], abs=0.3
    )
    assert policy.predict(**ask, mode="inverse_dynamics", states=[[2.2], [1.2]])[0, 0] == pytest.approx(0.6, abs=0.15)
    actions, states = policy.predict(embodiment="bot", state=np.ones((50, 1)), mode="wam", seed=0)
    assert actions[:, 0].std() > 0.15 and np.abs(states[:, 0] - 1 - 2 * actions[:, 0]).mean() < 0.15
    assert policy.predict(**ask).shape == (2, 1)
    with pytest.raises(JobError, match="takes actions="):
        policy.predict(**ask, mode="forward_dynamics")
    row = lines(tmp_path / "run/metrics.jsonl")[-1]
    for mode, weight in modes.items():
        assert row[f"train_stats_mode_requested/{mode}"] == 12.5 * weight
        assert abs(row[f"train_stats_mode/{mode}"] - 12.5 * weight) < 1 and f"train_stats_mode_loss/{mode}" in row
    assert row["val_stats_mode_loss/inverse_dynamics"] < row["val_stats_mode_loss/policy"] / 2


def test_the_instruction_and_the_history_decide_the_action(tmp_path):
    def told(random, episode):
        speed = random.choice([-1.0, 1.0])
        return (
            random.uniform(-9, 9) + speed * np.arange(8)[:, None],
            [[episode % 2, speed]] * 8,
            ("task_index", [episode % 2] * 8),
        )

    root = robot(tmp_path / "bot", told, 100)
    texts = ["put red on blue", "put blue on red"]
    (root / "meta/tasks.jsonl").write_text("\n".join(json.dumps({"task": text}) for text in texts))
    policy = trained(tmp_path, root, task__history=2, task__objective="regression", train__steps=300)
    actions = policy.predict(
        embodiment="bot", state=[[0], [0]], history=[[[9], [2], [1]], [[9], [-2], [-1]]], text=texts
    )
    np.testing.assert_allclose(actions[:, 0], [[0, -1], [1, 1]], atol=0.15)
    short, padded = (
        policy.predict(embodiment="bot", state=[0], history=[[-1]] * n, text=t)
        for n, t in ((1, "Put BLUE on red."), (2, texts[1]))
    )
    np.testing.assert_array_equal(short, padded)
    assert np.isfinite(policy.predict(embodiment="bot", state=[0])).all()


def spot(x):
    image = np.full((24, 24, 3), 60, np.uint8)
    image[8:14, x : x + 4] = (255, 0, 0)
    return image


def spotted(root):
    def rule(random, episode):
        places = random.integers(20, size=8)
        return [[0.0]] * 8, places[:, None], ("observation.images.top", [videos.png(spot(x)) for x in places])

    videos.declare(robot(root, rule, 20), "observation.images.top", "image")
    return root


CAMERA = {"data__sources__0__cameras": ["top"], "task__image_size": 32, "task__horizon": 1, "train__batch_size": 16}


def test_a_camera_decides_the_action_and_wrong_pictures_are_refused(tmp_path):
    policy = trained(tmp_path, spotted(tmp_path / "bot"), **CAMERA, task__objective="regression", train__steps=200)
    larger = np.stack([spot(x).repeat(3, 0).repeat(3, 1) for x in (3, 15)])
    assert policy.predict(embodiment="bot", state=[[0], [0]], images={"top": larger}).ravel() == pytest.approx(
        [3, 15], abs=1.5
    )
    assert policy.predict(embodiment="bot", state=[0], images=spot(9))[0, 0] == pytest.approx(9, abs=1.5)
    assert np.isfinite(policy.predict(embodiment="bot", state=[0], images={"top": None})).all()
    for images, words in [
        (None, "needs images="),
        ({"side": spot(1)}, "no one camera called side"),
        (spot(1) / 255, "Give uint8"),
        (spot(1).T, "Give uint8"),
    ]:
        with pytest.raises(JobError, match=words):
            policy.predict(embodiment="bot", state=[0], images=images)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_pretrained_encoder_stays_frozen_and_loads_without_its_origin(tmp_path, kind):
    import transformers

    sizes = {
        "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        "vit": {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 16,
            "patch_size": 8,
        },
    }
    origin = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes[kind]))
    origin.save_pretrained(tmp_path / "encoder")
    (tmp_path / "encoder/preprocessor_config.json").write_text(
        '{"image_mean": [0.2, 0.2, 0.2], "image_std": [1, 1, 1]}'
    )
    policy = trained(tmp_path, spotted(tmp_path / "bot"), **CAMERA, task__model_args__encoder=str(tmp_path / "encoder"))
    shutil.rmtree(tmp_path / "encoder")
    again = raytrain_app.load(tmp_path / "run")
    torch.testing.assert_close(again.model.vision.backbone.state_dict(), origin.state_dict(), rtol=0, atol=0)
    assert again.model.vision.mean.flatten().tolist() == [51] * 3
    answers = [
        each.predict(embodiment="bot", state=[0], images=spot(x), seed=0)
        for each, x in ((policy, 2), (again, 2), (again, 17))
    ]
    assert answers[0] == answers[1] != answers[2]


def test_counting_steps_weighs_a_wide_robot_like_a_narrow_one(tmp_path):
    roots = datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", (9, 3, 4), robot="wide", action=18)
    for token, shares in (("value", [0.1, 0.9]), ("step", [0.5, 0.5])):
        run_engine(policy_job(*roots, task__token=token, train__steps=1), tmp_path / token)
        row = lines(tmp_path / token / "metrics.jsonl")[-1]
        assert row["val/loss"] == pytest.approx(
            np.dot(shares, [row[f"val_stats_loss/{name}"] for name in ("bot", "wide")])
        )


def test_scores_are_what_a_user_would_work_out_with_predict(tmp_path):
    episodes = {"bot": [], "wheels": []}

    def recorded(name, action):
        def rule(random, episode):
            state = 100 + np.cumsum(random.normal(size=(8, 2)), 0) + 10 * random.normal(size=2)
            episodes[name].append((state, action(state, random)))
            return episodes[name][-1]

        return robot(tmp_path / name, rule, 20, robot=name)

    roots = (
        recorded("bot", lambda state, random: state + 0.5),
        recorded("wheels", lambda state, random: random.normal(size=(8, 3))),
    )
    policy = trained(tmp_path, *roots, task__objective="regression", train__steps=30, task__scored_rows=None)
    row, ratios = lines(tmp_path / "run/metrics.jsonl")[-1], []
    for name, own in episodes.items():
        mean = np.concatenate([action for number, (_, action) in enumerate(own) if number % 10 != 9]).mean(0)
        guesses = {
            "action": lambda state, name=name: policy.predict(embodiment=name, state=state),
            "mean_action": lambda _, mean=mean: [mean] * 4,
        }
        guesses |= {"hold": lambda state: [state] * 4} if name == "bot" else {}
        errors = {
            key: np.concatenate(
                [np.abs(guess(s[f])[: 8 - f] - a[f : f + 4]) for s, a in own[9::10] for f in range(8)]
            ).mean()
            for key, guess in guesses.items()
        }
        prefix = f"val_stats_metric/{name}_"
        assert {key: value for key, value in row.items() if key.startswith(prefix)} == pytest.approx(
            {f"{prefix}{k}_error": v for k, v in errors.items()}, 1e-4
        )
        ratios.append(errors.pop("action") / min(errors.values()))
    assert row["val/action_error_ratio"] == pytest.approx(np.mean(ratios), 1e-4)

    def run_eval(*arguments):
        return CliRunner().invoke(main, ["eval", str(tmp_path / "moved"), *arguments], catch_exceptions=False)

    shutil.move(tmp_path / "run", tmp_path / "moved")
    output, stored = run_eval().output, (tmp_path / "moved/eval.json").read_text()
    assert "open-loop" in output and f"{row['val_stats_metric/bot_hold_error']:.4g}" in output
    assert json.loads(stored)["metrics"] == pytest.approx(
        {key: value for key, value in row.items() if key.startswith("val")}, 1e-5
    )
    assert "Predicted chunks" in (tmp_path / "moved/report.html").read_text()
    other = run_eval(f"data.sources=[{{path: {roots[0]}, episodes: [9, 19], split: validation}}]").output
    assert other.splitlines()[2].split()[2:] == output.splitlines()[2].split()[2:] and "wheels" not in other
    assert (tmp_path / "moved/eval.json").read_text() == stored
    for override, words in [
        ("data.sources.0.embodiment=new", "does not know new"),
        ("task.horizon=2", "cannot change"),
        ("data.validation=0", "Nothing is held out"),
    ]:
        assert (run_eval(override).exit_code, words in run_eval(override).stderr) == (2, True)


def test_closed_loop_passes_the_expert_and_fails_an_arm_that_stays_put():
    arm = ARMS["arm3"]

    def expert(state, seed):
        return np.stack([arm.expert(each[:3], each[3:]) for each in state])[:, None]

    assert run_closed_loop(expert, arm, True, False, 0, 1)["success"] == 1
    assert run_closed_loop(lambda state, seed: state[:, None, :3], arm, True, False, 0, 1)["success"] == 0
