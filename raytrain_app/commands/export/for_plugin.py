"""Writes any robot policy as a folder that LeRobot opens through the plugin `lerobot_policy_raytrain`.

The folder holds a copy of the saved model, a config.json of the plugin's type, and processors that change no value.
Writing it does not need LeRobot.
"""

import json
from pathlib import Path
from typing import Any

from raytrain_app.commands.export.request import Request
from raytrain_app.errors import JobError
from raytrain_app.integrations.lerobot_policies import ACTION, STATE, describe_feature
from raytrain_app.model_state.base import store
from raytrain_app.model_state.saved import open_saved
from raytrain_app.tasks.policy.controller import chunk_layout
from raytrain_app.utils.storage import Location

# The plugin knows this name too.
_MODEL_FOLDER = "raytrain"
_DEFAULT_REPLAN = 4


def write(request: Request) -> str:
    trained = request.trained
    assert request.embodiment is not None and trained.folder is not None
    if not getattr(trained.task, "acts", True):
        raise JobError("This policy cannot drive a robot, because task.modes has neither policy nor wam.")
    saved = open_saved(trained.folder)
    _copy_folder(saved.folder, request.folder / _MODEL_FOLDER)
    if saved.base is not None:
        _copy_folder(saved.base_folder, request.folder / _MODEL_FOLDER / store.FOLDER)

    _write_json(request.folder / "config.json", _config(request))
    to_cpu = {"registry_name": "device_processor", "config": {"device": "cpu"}}
    # LeRobot's programs set the options of the first and the last of these steps, so both must be there.
    input_steps: list[dict[str, object]] = [
        {"registry_name": name, "config": {}} for name in ("rename_observations_processor", "to_batch_processor")
    ]
    for name, steps in (("policy_preprocessor", [*input_steps, to_cpu]), ("policy_postprocessor", [to_cpu])):
        _write_json(request.folder / f"{name}.json", {"name": name, "steps": steps})
    return (
        "pip install ./plugins/lerobot_policy_raytrain    # once, from raytrain's repository\n"
        f"lerobot-eval --policy.path={request.shown_as} --env.type=ENV"
    )


def _config(request: Request) -> dict[str, Any]:
    task = request.trained.task
    layout = chunk_layout(task)
    robot = task.data.robots[str(request.embodiment)]
    state_columns = robot.state_columns or [(STATE, robot.state.width)]
    shapes: dict[str, tuple[int, ...]] = {name: (width,) for name, width in state_columns}
    for camera in robot.cameras:
        shapes[camera] = (3, *robot.frame_sizes.get(camera, (layout.image_size, layout.image_size)))
    chunk_size = layout.horizon * (robot.stride or 1)
    return {
        "type": "raytrain",
        "input_features": {name: describe_feature(name, shape) for name, shape in shapes.items()},
        "output_features": {ACTION: describe_feature(ACTION, (robot.action.width,))},
        "push_to_hub": False,
        "n_obs_steps": 1 + max(layout.history, layout.image_history),
        "chunk_size": chunk_size,
        "n_action_steps": min(_DEFAULT_REPLAN, chunk_size),
        "embodiment": request.embodiment,
        "state_keys": [name for name, _ in state_columns],
        "action_feature_names": robot.action_names,
        "weights": request.weights,
    }


def _copy_folder(source: Location, target: Path) -> None:
    for child in source.children():
        if child.is_file():
            child.copy_to(Location.of(target / child.name))
        else:
            _copy_folder(child, target / child.name)


def _write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2))
