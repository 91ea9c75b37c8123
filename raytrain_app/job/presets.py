"""Gives a job of the `lerobot` task its policy's optimiser preset, in each key that the job leaves out."""

from typing import Any

from raytrain_app.config.jobfile import validate
from raytrain_app.config.optim import Optim
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.errors import JobError
from raytrain_app.tasks.lerobot import LeRobotSettings

# Adam adds its weight decay to the gradient, so it is not the same as AdamW.
_OPTIMIZERS = {"adamw": "adamw", "adam": "torch.optim:Adam"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}


def with_lerobot_presets(job: Job, settings: LeRobotSettings) -> Job:
    """The rate is left to the resolver, which takes it from the task."""
    _refuse_unsupported_keys(job)
    config = settings.family().config
    own = job.optim.model_dump(include=job.optim.model_fields_set)
    # A null rate or warm-up asks for the default, whereas a null `clip_norm` switches clipping off.
    own = {key: value for key, value in own.items() if value is not None or key == "clip_norm"}
    preset = config.get_optimizer_preset()
    values = {"name": _OPTIMIZERS[preset.type], "clip_norm": preset.grad_clip_norm or None}
    values |= _schedule(config.get_scheduler_preset(), job, own)
    if own.get("name", "adamw") in _OPTIMIZERS.values():
        values["weight_decay"] = preset.weight_decay
        own["args"] = {"betas": list(preset.betas), "eps": preset.eps} | own.get("args", {})
    backbone_lr = getattr(config, "optimizer_lr_backbone", preset.lr)
    if backbone_lr != preset.lr and any(source.cameras for source in job.data.sources):
        values["groups"] = [{"match": "model.backbone.*", "lr": backbone_lr}]
    return replace_keys(job, {"optim": validate(Optim, values | own, "optim.")})


def _schedule(preset: Any, job: Job, own: dict[str, Any]) -> dict[str, Any]:
    if preset is None:
        return {"schedule": "constant", "warmup_steps": 0}
    if preset.type == "diffuser":
        if preset.name not in _SCHEDULES and "schedule" not in own:
            raise JobError(f"task.policy_args.scheduler_name: raytrain has no {preset.name}. Set optim.schedule.")
        warmup_steps = 0 if preset.name == "constant" else preset.num_warmup_steps
        return {"schedule": _SCHEDULES.get(preset.name), "warmup_steps": warmup_steps}

    values: dict[str, Any] = {"schedule": "cosine"}
    if own.get("schedule") != "constant" and own.get("lr", preset.peak_lr) > preset.decay_lr:
        values["min_lr"] = preset.decay_lr
    # LeRobot shortens the warm-up of a shorter run in proportion, and so does the default of `optim.warmup_steps`.
    if (job.train.steps or 0) >= preset.num_decay_steps:
        values["warmup_steps"] = preset.num_warmup_steps
    return values


def _refuse_unsupported_keys(job: Job) -> None:
    """Neither would reach the layers that the task calls."""
    if job.train.gradient_checkpointing:
        raise JobError(
            "train.gradient_checkpointing does not work on LeRobot's policies. Leave it out. Diffusion has "
            "task.policy_args.gradient_checkpointing."
        )
    if job.train.compile:
        raise JobError("train.compile does not work on LeRobot's policies. Leave it out.")
