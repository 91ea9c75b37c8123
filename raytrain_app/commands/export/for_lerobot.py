"""Writes a policy of the `lerobot` task as LeRobot saves it, with its processors, for one robot."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.commands.export.request import Request
from raytrain_app.core.robot import Normaliser, Robot, learnt
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations.lerobot_export import save_policy, try_policy
from raytrain_app.integrations.lerobot_policies import ACTION, ENVIRONMENT_STATE, STATE
from raytrain_app.integrations.merging import merge_adapters
from raytrain_app.tasks.lerobot import LeRobotTask
from raytrain_app.tasks.lerobot.inputs import IMAGE_MEAN, IMAGE_STD, RobotInputs
from raytrain_app.tasks.policy.doubts import UnseenInputWarning

_PLUGIN_ADVICE = "Add --plugin, which has LeRobot run the policy through raytrain."
# A state that never varied is divided by this, so that the policy sees zero there as it did in training.
_HUGE_SCALE = 1e30
# The written policy's action may differ by this much, in the model's units. A sampler's steps magnify rounding.
_TOLERANCE = 1e-2
_TRIAL_SEED = 0


def write(request: Request) -> str:
    task = request.trained.task
    assert isinstance(task, LeRobotTask) and request.embodiment is not None
    robot = task.data.robots[request.embodiment]
    inputs = task.inputs.robots[request.embodiment]
    for reason in _inexpressible(task, robot):
        raise JobError(f"LeRobot's own policy cannot do what this run does: {reason}. {_PLUGIN_ADVICE}")

    merge_adapters(request.trained.model)
    config = task.settings.family(task.inputs.shapes(request.embodiment), may_download=False).config
    # LeRobot normalises an environment state only if the mapping says so, and training has.
    if inputs.environment:
        config.normalization_mapping["ENV"] = config.normalization_mapping["STATE"]
    weights = task.family.narrow(request.trained.model.state_dict(), task.inputs, inputs)
    image_size = task.layout(task.settings).image_size if robot.cameras else None
    save_policy(request.folder, config, weights, _statistics(robot, inputs), image_size)
    _verify(request, robot, inputs, image_size=image_size or 0)
    for doubt in _doubts(robot, inputs):
        request.warn(doubt)
    return f"lerobot-eval --policy.path={request.shown_as} --env.type=ENV"


def _inexpressible(task: LeRobotTask, robot: Robot) -> Iterator[str]:
    if robot.relative:
        yield "it learns `relative` actions"
    if learnt(robot.state_angles) or learnt(robot.action_angles):
        yield "it learns `angles` around the circle"
    if robot.cameras and task.data.resize != "squeeze":
        yield f"its data.resize is {task.data.resize}"
    if not robot.cameras and not task.family.reads_environment:
        yield "this robot has no camera"


def _doubts(robot: Robot, inputs: RobotInputs) -> Iterator[str]:
    columns = [name for name, _ in robot.state_columns if name != ENVIRONMENT_STATE or not inputs.environment]
    if inputs.environment == inputs.state:
        yield (
            f"LeRobot's policy needs a camera or an environment state, so give it the state as both {STATE} and "
            f"{ENVIRONMENT_STATE}. lerobot-eval and the robot drivers do not do that. For those, add --plugin."
        )
    elif columns not in ([], [STATE]):
        yield f"The policy's {STATE} is these columns of the dataset, in this order: {format_list(columns)}."
    if robot.stride != 1:
        rate = f"{robot.hz:g} times a second" if robot.hz else "at the rate of the training steps"
        yield f"The policy was trained with a `stride`, which LeRobot does not know. Run it {rate}, or add --plugin."


def _statistics(robot: Robot, inputs: RobotInputs) -> dict[str, dict[str, Tensor]]:
    statistics = {
        STATE: _vector_statistics(robot.state, inputs.state, constant_scale=_HUGE_SCALE),
        ACTION: _vector_statistics(robot.action, list(range(inputs.action_width)), constant_scale=0),
    }
    if inputs.environment:
        statistics[ENVIRONMENT_STATE] = _vector_statistics(robot.state, inputs.environment, _HUGE_SCALE)
    for camera in robot.cameras:
        statistics[camera] = {
            "mean": torch.tensor(IMAGE_MEAN).view(3, 1, 1),
            "std": torch.tensor(IMAGE_STD).view(3, 1, 1),
        }
    return statistics


def _vector_statistics(normaliser: Normaliser, dimensions: list[int], constant_scale: float) -> dict[str, Tensor]:
    """Returns statistics with which each of LeRobot's normalisations does what the normaliser does."""
    scales = torch.tensor(normaliser.scale)
    scales[normaliser.constant] = constant_scale
    scale = scales[dimensions]
    centre = torch.tensor(normaliser.mean)[dimensions]
    lows = dict.fromkeys(("min", "q01"), centre - scale)
    highs = dict.fromkeys(("max", "q99"), centre + scale)
    return {"mean": centre, "std": scale, **lows, **highs}


def _verify(request: Request, robot: Robot, inputs: RobotInputs, image_size: int) -> None:
    """Has LeRobot open the folder, and compares its action with that of `predict`."""
    rng = np.random.default_rng(_TRIAL_SEED)
    state = robot.state.restore(rng.uniform(-1, 1, robot.state.width)).astype(np.float32)
    frames = {camera: rng.integers(0, 256, (image_size + 8, image_size + 16, 3), np.uint8) for camera in robot.cameras}
    text = robot.text or next(iter(robot.texts or ()), "")
    with warnings.catch_warnings(action="ignore", category=UnseenInputWarning):
        expected = request.trained.predict(
            embodiment=request.embodiment, state=state, images=frames, text=text, seed=_TRIAL_SEED
        )[0]

    observation: dict[str, Any] = {STATE: torch.tensor(state[None, inputs.state]), "task": [text]}
    if inputs.environment:
        observation[ENVIRONMENT_STATE] = torch.tensor(state[None, inputs.environment])
    for camera, frame in frames.items():
        observation[camera] = torch.tensor(frame[None]).permute(0, 3, 1, 2) / 255
    trial = try_policy(request.folder, observation, _TRIAL_SEED)
    if not (np.abs(trial.action - expected) <= _TOLERANCE * np.array(robot.action.scale)).all():
        raise JobError(f"LeRobot gives other actions with these weights, so nothing was written. {_PLUGIN_ADVICE}")
    if trial.is_rounded:
        request.warn("LeRobot opens part of this policy in 16 bits, so its actions differ a little from predict's.")
