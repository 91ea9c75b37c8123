"""The keys of a job's `task` section for the `lerobot` task, and the defaults that follow from its policy."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from raytrain_app.config.schema import Natural, TaskSettings
from raytrain_app.config.section import Text
from raytrain_app.core.contract import SettingDefaults
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations import lerobot_policies
from raytrain_app.tasks.lerobot.act import Act
from raytrain_app.tasks.lerobot.diffusion import Diffusion
from raytrain_app.tasks.lerobot.family import Family
from raytrain_app.tasks.lerobot.smolvla import SmolVla
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

FAMILIES: dict[str, type[Family]] = {"act": Act, "diffusion": Diffusion, "smolvla": SmolVla}
DEFAULT_IMAGE_SIZE = 224

_FOR_THE_HUB = "raytrain uploads nothing"
# These keys of LeRobot's configuration are not for the job to set, for these reasons.
_RESERVED_KEYS = {
    **dict.fromkeys(("input_features", "output_features"), "the features follow from data.sources"),
    **dict.fromkeys(("dtype", "use_amp"), "train.precision sets the precision"),
    **dict.fromkeys(("pretrained_path", "pretrained_revision"), "task.policy names the pretrained policy"),
    **dict.fromkeys(("compile_model", "compile_mode"), "LeRobot's policies are trained without compilation"),
    **dict.fromkeys(("push_to_hub", "repo_id", "private", "tags", "license"), _FOR_THE_HUB),
    "device": "scaling.gpu chooses the device",
    "use_peft": "finetune.lora adds adapters",
    "optimizer_fused": "raytrain chooses how the optimiser runs",
    "trust_remote_code": "code from the Hub is never run",
}


class LeRobotSettings(TaskSettings):
    """The keys of the `lerobot` task. docs/lerobot.md explains each."""

    policy: Text
    policy_args: dict[str, Any] = Field(default={})
    image_size: Annotated[int, Field(ge=16, le=1024)] | None = None
    scored_rows: Natural | None = 256

    @property
    def is_pretrained(self) -> bool:
        return self.policy not in FAMILIES

    def family(self, shapes: Mapping[str, Sequence[int]] | None = None, *, may_download: bool = True) -> Family:
        """Returns the policy's family, configured for features of these shapes."""
        arguments = dict(self.policy_args)
        policy_type = arguments.pop("type", self.policy)
        if policy_type not in FAMILIES:
            # The defaults have not been filled in yet.
            return self.model_copy(update=choose_defaults(self).values).family(shapes, may_download=may_download)
        family_class = FAMILIES[policy_type]
        if not may_download:
            arguments |= family_class.without_download
        return family_class(lerobot_policies.make_config(policy_type, arguments, shapes or {}))

    @field_validator("policy_args")
    @classmethod
    def _refuse_reserved_keys(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for key in arguments.keys() & _RESERVED_KEYS.keys():
            raise ValueError(f"leave out {key}, because {_RESERVED_KEYS[key]}")
        return arguments

    @model_validator(mode="after")
    def _refuse_model(self) -> Self:
        if self.model or self.model_args:
            raise ValueError("lerobot takes `policy` and `policy_args` in place of `model` and `model_args`")
        return self


def choose_defaults(settings: LeRobotSettings) -> SettingDefaults:
    """Copies a pretrained policy's configuration into the job, so that a run opens without that policy's folder."""
    policy = settings.policy
    stored = _read_stored(policy) if settings.is_pretrained else {"type": policy}
    policy_type = stored["type"]
    if policy_type not in FAMILIES:
        raise JobError(f"task.policy: {policy} is of the type {policy_type}. Choose one of: {format_list(FAMILIES)}.")
    if settings.policy_args.get("type", policy_type) != policy_type:
        raise JobError(f"task.policy_args.type: {policy} is of the type {policy_type}. Leave the key out.")
    if os.path.isdir(policy) and settings.is_pretrained:
        policy = submission.portable_path(Location.of(policy))

    defaults = lerobot_policies.default_arguments(policy_type)

    def changed(values: Mapping[str, Any]) -> dict[str, Any]:
        is_default = {key: key in defaults and defaults[key] == value for key, value in values.items()}
        return {key: value for key, value in values.items() if not is_default[key] and key not in _RESERVED_KEYS}

    inherited = changed(stored) if settings.is_pretrained else {}
    family_class = FAMILIES[policy_type]
    try:
        chosen = family_class.default_arguments(defaults | inherited | settings.policy_args, settings.is_pretrained)
    except TypeError:
        # An argument has the wrong type, which LeRobot reports below.
        chosen = {}
    values = {
        "policy": policy,
        "policy_args": changed(inherited | chosen) | settings.policy_args,
        "image_size": settings.image_size or _stored_image_size(stored),
    }
    family = settings.model_copy(update=values).family()
    return SettingDefaults(values, freeze=family.frozen_patterns(settings.is_pretrained))


def stored_cameras(stored: Mapping[str, Any]) -> dict[str, list[int]]:
    """Returns the shape of each camera in a pretrained policy's config.json."""
    features = stored.get("input_features") or {}
    return {key: feature["shape"] for key, feature in features.items() if feature["type"] == "VISUAL"}


def _read_stored(policy: str) -> dict[str, Any]:
    if not os.path.isdir(policy) and "/" not in policy:
        raise JobError(f"task.policy: {policy} is neither a folder, a Hub id nor one of: {format_list(FAMILIES)}.")
    return lerobot_policies.read_config(policy)


def _stored_image_size(stored: Mapping[str, Any]) -> int:
    sides = {side for shape in stored_cameras(stored).values() for side in shape[1:]}
    return sides.pop() if len(sides) == 1 else DEFAULT_IMAGE_SIZE
