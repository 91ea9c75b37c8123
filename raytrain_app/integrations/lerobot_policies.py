"""Configures and builds LeRobot's policies, and loads their pretrained weights. LeRobot is an optional dependency."""

import dataclasses
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.integrations.hub import pinned_revision
from raytrain_app.integrations.huggingface import describe_failure
from raytrain_app.integrations.recognition import mark_pretrained

ARGS_KEY = "task.policy_args"
STATE = "observation.state"
ENVIRONMENT_STATE = "observation.environment_state"
ACTION = "action"

_CONFIG_FILE = "config.json"
_WEIGHTS_FILES = "model*.safetensors"
# Earlier releases of LeRobot kept the dataset's statistics among the weights.
_STATISTICS_PREFIXES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")
_MAX_LISTED_NAMES = 4


def import_policies() -> Any:
    """Returns the module `lerobot.policies`, which registers every type of policy."""
    try:
        import lerobot.policies
    except ImportError as error:
        raise JobError(
            f"task.use: lerobot needs LeRobot ({error}). Run `pip install 'raytrain-app[lerobot]'` in Python 3.12 or "
            "newer."
        ) from None
    return lerobot.policies


def default_arguments(policy_type: str) -> dict[str, Any]:
    """Returns every key of a policy's configuration with its default, as JSON values."""
    config = import_policies().make_policy_config(policy_type, device="cpu")
    import draccus

    return json.loads(json.dumps(draccus.encode(config)))


def make_config(policy_type: str, arguments: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Any:
    """Returns a policy's configuration. `shapes` has the shape of each input and of the action, by LeRobot's keys."""
    config_class = import_policies().get_policy_class(policy_type).config_class
    import draccus

    known_keys = [field.name for field in dataclasses.fields(config_class)]
    for key in arguments:
        if key not in known_keys:
            raise JobError(f"{ARGS_KEY}.{key}: {policy_type} has no such key. {suggest_nearest(key, known_keys)}")
    features = {key: describe_feature(key, shape) for key, shape in shapes.items()}
    outputs = {ACTION: features.pop(ACTION)} if features else {}
    values = {**arguments, "input_features": features, "output_features": outputs}
    try:
        return draccus.decode(config_class, values | {"device": "cpu", "push_to_hub": False})
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())
        raise JobError(f"{ARGS_KEY}: LeRobot refuses these arguments for {policy_type}: {reason}") from None


def describe_feature(key: str, shape: Sequence[int]) -> dict[str, Any]:
    """Returns a feature as a policy's config.json has it."""
    kinds = {ACTION: "ACTION", ENVIRONMENT_STATE: "ENV"}
    return {"type": "VISUAL" if len(shape) == 3 else kinds.get(key, "STATE"), "shape": list(shape)}


def build_policy(config: Any) -> Any:
    policy_class = import_policies().get_policy_class(config.type)
    try:
        # SmolVLA prints its progress, and the standard output of `raytrain check` is a job file.
        with redirect_stdout(io.StringIO()):
            return policy_class(config)
    except OSError as error:
        key = "vlm_model_name" if hasattr(config, "vlm_model_name") else "pretrained_backbone_weights"
        advice = "Check that name." if key == "vlm_model_name" else "Set it to null to start from random weights."
        reason = describe_failure(error)
        raise JobError(f"{ARGS_KEY}.{key}: cannot load {getattr(config, key)} ({reason}). {advice}") from None
    except (AssertionError, AttributeError, ImportError, KeyError, ValueError) as error:
        raise JobError(f"LeRobot cannot build {config.type} ({describe_failure(error)}). Check {ARGS_KEY}.") from None


def read_config(name: str) -> dict[str, Any]:
    """Returns the config.json of a pretrained policy, which is in a folder or on the Hub."""
    file = _find_files(name, _CONFIG_FILE)[0]
    try:
        values = json.loads(file.read_bytes())
    except ValueError as error:
        raise JobError(f"task.policy: {file} is damaged ({error}). Copy the folder again.") from None
    if not isinstance(values, dict) or "type" not in values:
        raise JobError(f"task.policy: {file} has no `type`, so it does not describe a policy of LeRobot.")
    return values


def load_weights(policy: nn.Module, name: str, replaceable: Sequence[str] = ()) -> list[str]:
    """Loads a pretrained policy's weights. LeRobot's own loader only logs those that it does not find.

    A tensor that matches a pattern in `replaceable` may have another shape, or be on one side only. Returns the names
    of the policy's tensors that keep their initial values.
    """
    stored: dict[str, Tensor] = {}
    for file in _find_files(name, _WEIGHTS_FILES):
        try:
            stored |= safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise JobError(f"task.policy: {file} is damaged ({error}). Copy the folder again.") from None
    own = policy.state_dict(keep_vars=True)
    fitting = {key: value for key, value in stored.items() if key not in own or own[key].shape == value.shape}
    # A hook of LeRobot's renames some keys of earlier releases, so only this call knows which were found.
    result = policy.load_state_dict(fitting, strict=False)
    # Of the names of a tied tensor, a file has only one.
    loaded_ids = {id(own[key]) for key in own.keys() - set(result.missing_keys)}
    new_names = [key for key in own if id(own[key]) not in loaded_ids]
    unused_names = [key for key in result.unexpected_keys if not key.startswith(_STATISTICS_PREFIXES)]
    misfits = [key for key in (*new_names, *unused_names) if not any(fnmatchcase(key, each) for each in replaceable)]
    if misfits:
        raise JobError(
            f"task.policy: the weights in {name} do not fit the policy in {format_list(misfits, _MAX_LISTED_NAMES)}. "
            f"Leave the sizes of its network out of {ARGS_KEY}."
        )
    for parameter in policy.parameters():
        if id(parameter) in loaded_ids:
            mark_pretrained(parameter)
    return new_names


def _find_files(name: str, pattern: str) -> list[Path]:
    folder = name
    if not os.path.isdir(name):
        import_policies()
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(name, revision=pinned_revision(name), allow_patterns=[pattern])
        except Exception as error:
            raise JobError(
                f"task.policy: {name} is not a folder, and the Hub does not give it ({describe_failure(error)})."
            ) from None
    files = sorted(Path(folder).glob(pattern))
    if not files:
        advice = "Name the folder that LeRobot saved, such as checkpoints/last/pretrained_model."
        if Path(folder, "adapter_config.json").is_file():
            advice = "It holds an adapter. Merge that into its base first."
        raise JobError(f"task.policy: {name} has no {pattern}. {advice}")
    return files
