"""A policy warns of settings that have no effect, and of inputs that it never saw."""

import warnings

import numpy as np
import pytest

from raytrain_app.inference import Trained
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.policy import PolicyTask, UnseenInputWarning
from raytrain_app.telemetry.scores import format_notes
from tests.data.robot.support import ACTIONS, JOINTS, STATES
from tests.support import datasets
from tests.support.jobs import policy_job

TEXTS = ["lift the cube", "push the cube", "wave"]
STATE = STATES[0, 0]
GOOD = {"embodiment": "bot", "state": STATE, "text": "wave"}


def untrained_policy(job, **robot_changes):
    task = resolve(job).build_task()
    robots = {name: robot.model_copy(update=robot_changes) for name, robot in task.data.robots.items()}
    task = PolicyTask(task.settings, task.data.model_copy(update={"robots": robots}))
    return Trained(task, task.build_model().eval(), meta={})


def doubts(policy, calls=1, **inputs):
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(calls):
            policy.predict(**inputs)
    assert all(each.category is UnseenInputWarning and each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return datasets.recorded_robot(tmp_path_factory.mktemp("doubts") / "bot", STATES, ACTIONS, JOINTS, texts=TEXTS)


@pytest.fixture(scope="module", params=[{}, {"state_summary": None, "texts": None}], ids=["version 2", "version 1"])
def policy(root, request):
    return untrained_policy(policy_job(root, task__history=2), **request.param)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": None}, "text= is missing"),
        ({"text": ""}, "text= is missing"),
        ({"text": "fold the towel"}, "not trained on the instruction 'fold the towel'"),
        ({"state": STATE * [1, 1000, 1, 1]}, "dimension 1 (left_b)"),
        ({"state": np.degrees(STATE)}, "state= is far outside"),
        ({"history": [STATE * 1000]}, "history= is far outside"),
    ],
)
def test_an_unseen_input_is_warned_of_once(policy, changes, message):
    (doubt,) = doubts(policy, calls=3, **GOOD | changes)
    assert message in doubt


def test_seen_inputs_are_not_warned_of(policy):
    assert doubts(policy, **GOOD | {"state": STATES[:, 2], "history": STATES[:, :2], "text": "Lift the cube."}) == []


def test_inputs_that_the_model_has_no_use_for_are_warned_of(tmp_path):
    policy = untrained_policy(policy_job(datasets.recorded_robot(tmp_path / "bot", STATES, ACTIONS, texts=["wave"])))
    assert doubts(policy, **GOOD | {"text": None}) == []
    assert "not trained on the instruction" in doubts(policy, **GOOD | {"text": "lift"})[0]
    assert "history= is ignored" in doubts(policy, **GOOD, history=[STATE])[0]


def test_only_the_instructions_that_this_robot_trains_on_are_known(tmp_path):
    def write(name, texts, robot="bot"):
        return datasets.recorded_robot(tmp_path / name, STATES[:3], ACTIONS[:3], texts=texts, robot=robot)

    roots = [write("main", ["lift", "push", "held out"]), write("other", ["other"], "arm"), write("extra", ["extra"])]
    policy = untrained_policy(policy_job(*roots, data__sources__2__weight=0))
    assert doubts(policy, **GOOD | {"text": "push"}) == []
    for text in ("held out", "other", "extra"):
        assert "not trained on the instruction" in doubts(policy, **GOOD | {"text": text})[0]
    validated = resolve(policy_job(*roots, data__sources__2__split="validation"))
    assert validated.mixture.spec.robots["bot"].texts == ["held out", "lift", "push"]


def test_a_camera_that_is_off_is_warned_of_unless_training_lacked_frames(root):
    resolved = resolve(policy_job(root))
    settings = resolved.build_task().settings
    spec = resolved.mixture.spec
    images = spec.columns["state"].model_copy(update={"shape": (2, 3, 96, 96), "dtype": "uint8"})
    robot = spec.robots["bot"].model_copy(update={"cameras": ["top", "wrist"], "masked_cameras": ["wrist"]})
    spec = spec.model_copy(update={"robots": {"bot": robot}, "columns": spec.columns | {"images": images}})
    task = PolicyTask(settings, spec)
    (doubt,) = doubts(Trained(task, task.build_model(), meta={}), **GOOD, images={"top": None, "wrist": None})
    assert "None for top" in doubt


@pytest.mark.slow
@pytest.mark.parametrize("name", ["g1_inspire", "dobot_cr5", "gr1_arms", "koch_screwdriver", "rebot_devarm"])
def test_no_row_of_a_real_robot_is_warned_of(robots, tmp_path, name):
    job = policy_job(robots / name, run__storage=str(tmp_path), task__objective="regression")
    (source,) = resolve(job).mixture.sources
    # A held-out episode may have an instruction of its own, but its states are like the others.
    codes = np.full(source.store.rows, source.store.arrays["#text"][0])
    rows = source.training.rows(np.arange(len(source.training)))
    codes[rows] = source.store.arrays["#text"][rows]
    texts = [source.texts[code] for code in codes]
    inputs = {"embodiment": source.embodiment, "state": source.store.arrays["state"], "text": texts}
    assert doubts(untrained_policy(job), **inputs) == []


@pytest.mark.parametrize(
    ("keys", "idle_key"),
    [
        ({"task__model_args__encoder": "facebook/dinov2-small"}, "task.model_args.encoder"),
        ({"task__model_args__train_encoder": True}, "task.model_args.train_encoder"),
        ({"task__model_args__match_text": False}, "task.model_args.match_text"),
        (
            {"task__model_args__text_encoder": "a/b", "data__sources__0__episodes": [0, 3]},
            "task.model_args.text_encoder",
        ),
        ({"task__image_size": 224}, "task.image_size"),
        ({"task__image_history": 1}, "task.image_history"),
        ({"task__objective": "regression", "task__temperature": 1}, "task.temperature"),
        ({"task__objective": "regression", "task__sampling_steps": 10}, "task.sampling_steps"),
        ({"task__context_dropout": 0.3, "data__sources__0__episodes": [0, 3]}, "task.context_dropout"),
        ({"task__modes": {"forward_dynamics": 1}, "task__scored_rows": 10}, "task.scored_rows"),
        ({"task__context_dropout": 0.3, "task__temperature": 1}, None),
    ],
)
def test_a_setting_without_effect_is_warned_of(root, keys, idle_key):
    named_keys = [warning.partition(" has no effect")[0] for warning in resolve(policy_job(root, **keys)).warnings]
    assert named_keys == ([idle_key] if idle_key else [])


def test_a_good_mean_ratio_does_not_hide_a_robot_that_lost():
    errors = {"a_action_error": 0.1, "a_hold_error": 1, "b_action_error": 1.2, "b_hold_error": 1}
    metrics = {f"val_stats_metric/{key}": value for key, value in errors.items()} | {"val/action_error_ratio": 0.65}
    notes = format_notes({"metrics": metrics, "embodiments": ["a", "b"], "closed_loop": {}})
    assert notes[1:] == ["On b, the policy does not beat holding the state."]
