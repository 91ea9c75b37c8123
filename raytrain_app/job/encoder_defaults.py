"""The defaults that follow from a policy's pretrained image encoder: its input size, and how it trains."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from raytrain_app.config.jobfile import read_job
from raytrain_app.config.optim import ParameterGroup
from raytrain_app.config.schema import Job, TaskSettings, replace_keys
from raytrain_app.core.contract import FINE_TUNING_LR, LORA_LR
from raytrain_app.errors import JobError
from raytrain_app.integrations.image_encoders import own_size
from raytrain_app.model_state.saved import SavedModel, open_saved
from raytrain_app.tasks import find_task
from raytrain_app.tasks.policy import PolicySettings
from raytrain_app.utils.storage import Location

_BACKBONE = "vision.backbone.*"
# A pattern that matches this name is taken to cover the whole backbone.
_ANY_BACKBONE_NAME = "vision.backbone.any.parameter"


def trains_encoder(settings: TaskSettings) -> bool:
    return _names_encoder(settings) and bool(settings.model_args.get("train_encoder"))


def with_encoder_defaults(job: Job, settings: TaskSettings) -> Job:
    """Writes the encoder's defaults into `settings`, and returns the job with a learning rate for the encoder.

    Weights that exist already, in this run or in that of `run.init_from`, keep the settings that they learnt with.
    """
    if not _names_encoder(settings) or not any(source.cameras for source in job.data.sources):
        return job
    assert isinstance(settings, PolicySettings)
    own_task = _stored_task(job)
    earlier_run = None if own_task else _earlier_run(job)
    earlier_task = own_task or (earlier_run.meta["task"] if earlier_run else {})
    earlier_arguments = earlier_task.get("model_args") or {}
    if "image_size" not in job.task:
        earlier_size = earlier_task.get("image_size") if earlier_arguments.get("encoder") else None
        settings.image_size = earlier_size or own_size(settings.model_args["encoder"]) or settings.image_size
    # Without an earlier run the encoder is all that is pretrained, so that is what adapters are meant for.
    has_lora = job.finetune.lora is not None
    if earlier_arguments.get("train_encoder") if earlier_task else has_lora:
        settings.model_args = {"train_encoder": True} | settings.model_args

    had_lora = earlier_run is not None and earlier_run.finetune.lora is not None
    if had_lora and trains_encoder(settings) != bool(earlier_arguments.get("train_encoder")):
        raise JobError(
            "task.model_args.train_encoder decides where adapters go, so it must be as in run.init_from, which has "
            f'some. Leave it out. To freeze the encoder, set finetune.freeze: ["{_BACKBONE}"].'
        )
    return _with_encoder_rate(job) if trains_encoder(settings) else job


def _with_encoder_rate(job: Job) -> Job:
    """The rate that suits the new layers would ruin pretrained weights."""
    patterns = [*job.finetune.freeze, *(pattern for group in job.optim.groups for pattern in group.patterns)]
    if any(fnmatchcase(_ANY_BACKBONE_NAME, pattern) for pattern in patterns):
        return job
    lr = FINE_TUNING_LR if job.finetune.lora is None else LORA_LR
    return replace_keys(job, {"optim.groups": [*job.optim.groups, ParameterGroup(match=_BACKBONE, lr=lr)]})


def _names_encoder(settings: TaskSettings) -> bool:
    is_default_policy = isinstance(settings, PolicySettings) and settings.has_default_network
    return is_default_policy and isinstance(settings.model_args.get("encoder"), str)


def _stored_task(job: Job) -> Mapping[str, Any]:
    """Returns the `task` section of the run that the job resumes. A fault in its folder is reported later."""
    if job.run.name:
        file = Location.of(job.run.storage) / job.run.name / "config.yaml"
        with suppress(JobError, OSError):
            if file.is_file():
                _, settings = find_task(read_job(str(file)).task)
                return settings.model_dump(mode="json")
    return {}


def _earlier_run(job: Job) -> SavedModel | None:
    # What is wrong with that run is reported later.
    with suppress(JobError, OSError):
        return open_saved(Location.of(job.run.init_from)) if job.run.init_from else None
    return None
