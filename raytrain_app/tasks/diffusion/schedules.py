"""Translates between the task's keys and diffusers' schedulers, and compares a job with its model's earlier training.

A model that is trained on another schedule than its own still learns, so no loss would show the mistake.
"""

import math
from collections.abc import Mapping
from typing import Any

from raytrain_app.core.notes import Note
from raytrain_app.errors import JobError, format_list
from raytrain_app.tasks.diffusion.settings import DiffusionSettings

# This maps each `task.noise_schedule` to diffusers' name for it.
_BETA_SCHEDULES = {"linear": "linear", "scaled_linear": "scaled_linear", "cosine": "squaredcos_cap_v2"}
_PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
# These have the same names in the task and in diffusers.
_SHARED_KEYS = ("num_train_timesteps", "beta_start", "beta_end", "rescale_betas_zero_snr", "prediction_type")
# A job that sets one of these keys has chosen its schedule itself.
_CHOOSING_KEYS = frozenset({"objective", "noise_schedule"})
# The pipelines of other flow models may scale or reverse the time that they pass.
_PLAIN_TIME_CLASSES = ("UNet", "DiT")


def scheduler_config(settings: DiffusionSettings, class_name: str, *, learns_variance: bool = False) -> dict[str, Any]:
    """Returns the configuration of a scheduler that matches training. `class_name` is for the `ddpm` objective."""
    if settings.objective == "flow":
        return {"_class_name": "FlowMatchEulerDiscreteScheduler", "num_train_timesteps": settings.num_train_timesteps}
    config = {
        "_class_name": class_name,
        "beta_schedule": _BETA_SCHEDULES[settings.noise_schedule],
        **{key: getattr(settings, key) for key in _SHARED_KEYS},
        "clip_sample": settings.clip is not None,
        "clip_sample_range": settings.clip or 1.0,
        "timestep_spacing": "trailing",
    }
    return config | {"variance_type": "learned_range"} if learns_variance else config


def adopted_settings(settings: DiffusionSettings, scheduler: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the values that a pretrained model's scheduler gives to the keys that the job leaves out."""
    if scheduler is None:
        return {}
    values = _as_settings(scheduler)
    if values is None:
        if not _CHOOSING_KEYS & settings.model_fields_set:
            raise JobError(
                f"{_describe_unknown(settings.model, scheduler)} To train it on another schedule all the same, "
                "set task.noise_schedule or task.objective."
            )
        return {}
    if scheduler.get("clip_sample"):
        values["clip"] = scheduler.get("clip_sample_range", 1.0)
    adopted = {key: value for key, value in values.items() if key not in settings.model_fields_set}
    # The job's own choices may leave some of these without an effect.
    merged = _effective_schedule(settings.model_dump() | adopted)
    return {key: value for key, value in adopted.items() if key in merged or key == "clip"}


def pretrained_schedule_notes(
    settings: DiffusionSettings, name: str, scheduler: Mapping[str, Any] | None, class_name: str | None
) -> list[Note]:
    """Warns unless the job's schedule is known to be the one with which the model of this name was trained."""
    if scheduler is None:
        if _CHOOSING_KEYS & settings.model_fields_set and settings.pretrained_name:
            return []
        text = (
            f"{name} has no scheduler_config.json, so the schedule that it was trained on is unknown. "
            f"Check that it is this job's: {_format_keys(_effective_schedule(settings.model_dump()))}."
        )
        return [Note(text)]
    values = _as_settings(scheduler)
    if values is None:
        return [Note(f"{_describe_unknown(name, scheduler)} This job teaches it another schedule.")]
    notes = _mismatch_notes(settings, values, subject=name)
    if values["objective"] == "flow" and not str(class_name).startswith(_PLAIN_TIME_CLASSES):
        text = (
            f"{name} is given a time from 0, which is clean, to {settings.num_train_timesteps}, and is trained to "
            "predict the noise minus the target. Some pipelines scale or reverse either. Check that its own does not."
        )
        notes.append(Note(text))
    return notes


def init_from_schedule_notes(settings: DiffusionSettings, earlier_task: Mapping[str, Any]) -> list[Note]:
    """Warns if the run that a job starts from had another schedule. It lacks the keys that are newer than it."""
    earlier = DiffusionSettings.model_construct().model_dump() | dict(earlier_task)
    return _mismatch_notes(settings, earlier, subject="run.init_from")


def differs_from(settings: DiffusionSettings, scheduler: Mapping[str, Any] | None) -> bool:
    """Returns whether this scheduler would be the wrong one for a model that was trained with these settings."""
    values = None if scheduler is None else _as_settings(scheduler)
    return values is None or bool(_differences(settings, values))


def _mismatch_notes(settings: DiffusionSettings, earlier: Mapping[str, Any], subject: str) -> list[Note]:
    differences = _differences(settings, earlier)
    if not differences:
        return []
    current = {key: getattr(settings, key) for key in differences}
    text = (
        f"{subject} was trained with {_format_keys(differences)}, and this job has {_format_keys(current)}. "
        "The model must then unlearn its schedule. Use the earlier values, unless you mean to convert it."
    )
    return [Note(text)]


def _differences(settings: DiffusionSettings, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the earlier values that the job changes. If the objectives differ, the rest is beside the point."""
    if earlier["objective"] != settings.objective:
        return {"objective": earlier["objective"]}
    schedule = _effective_schedule(earlier)
    return {key: value for key, value in schedule.items() if not _is_same(value, getattr(settings, key))}


def _is_same(first: Any, second: Any) -> bool:
    # A file may hold a beta that has been through float32.
    return math.isclose(first, second, rel_tol=1e-6) if isinstance(first, float) else first == second


def _effective_schedule(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the task's keys that decide what the model is given and what it predicts."""
    keys = ["objective", "num_train_timesteps"]
    if values["objective"] == "ddpm":
        keys += ["noise_schedule", "rescale_betas_zero_snr", "prediction_type"]
        if values["noise_schedule"] != "cosine":
            keys += ["beta_start", "beta_end"]
    return {key: values[key] for key in keys}


def _as_settings(scheduler: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns a scheduler's configuration as the task's keys, or None if they cannot express it."""
    # A file lacks the keys that are newer than it, and diffusers' defaults for those are the task's.
    values = {key: scheduler.get(key, DiffusionSettings.model_fields[key].default) for key in _SHARED_KEYS}
    if str(scheduler.get("_class_name")).startswith("FlowMatch") or scheduler.get("use_flow_sigmas"):
        return _effective_schedule(values | {"objective": "flow"})
    names = [ours for ours, theirs in _BETA_SCHEDULES.items() if theirs == scheduler.get("beta_schedule")]
    has_other_process = (
        scheduler.get("trained_betas") is not None
        or scheduler.get("timestep_type") == "continuous"
        or scheduler.get("snr_shift_scale", 1) != 1
        or scheduler.get("variance_type") == "learned"
    )
    if not names or has_other_process or values["prediction_type"] not in _PREDICTION_TYPES:
        return None
    return _effective_schedule(values | {"objective": "ddpm", "noise_schedule": names[0]})


def _describe_unknown(name: str | None, scheduler: Mapping[str, Any]) -> str:
    return f"{name} was trained with a {scheduler.get('_class_name')} whose schedule the diffusion task does not have."


def _format_keys(values: Mapping[str, Any]) -> str:
    return format_list(f"task.{key}={value}" for key, value in values.items())
