"""What must stay the same when a run continues. `run.json` and `sweep.json` store these keys under these names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from raytrain_app.config.data import Data, Source
from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.optim import Optim
from raytrain_app.config.schema import Job
from raytrain_app.data.decoded_checksum import is_decoded_content
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.stored_images import stored_images
from raytrain_app.tasks import find_task


def run_identity(job: Job, prepared_sources: Sequence[PreparedSource]) -> Fingerprint:
    """Returns what decides the model and the samples of each step. A run cannot resume if any of it differs."""
    values = {f"task.{key}": value for key, value in job.task.items() if key not in ("model_args", "metrics")}
    values["task.metrics"] = sorted(job.task.get("metrics") or ())
    for key, value in job.task["model_args"].items():
        values[f"task.model_args.{key}"] = value
    values["run.seed"] = job.run.seed
    values["train.batch_size"] = job.train.batch_size
    values |= _optimizer_identity(job.optim)
    values["finetune.freeze"] = job.finetune.freeze
    values["finetune.lora"] = job.finetune.lora
    values["run.init_from"] = job.run.init_from
    values["data.validation"] = job.data.validation
    if job.data.transform:
        values["data.transform"] = job.data.transform
    values |= _image_identity(job.data, has_cameras=any(source.cameras for source in job.data.sources))
    if job.data.class_names:
        values["data.class_names"] = job.data.class_names
    earlier_forms = {}
    for position, (source, prepared) in enumerate(zip(job.data.sources, prepared_sources, strict=True)):
        for key, value in _source_identity(source, prepared).items():
            values[f"data.sources.{position}.{key}"] = value
        if source.columns and not source.cache:
            # The checksum of prepared data already covers this key.
            values[f"data.sources.{position}.columns"] = source.columns
        if prepared.in_place is None and stored_images(prepared.store):
            earlier_forms[f"data.sources.{position}.content"] = partial(is_decoded_content, prepared.store)
    _, task_settings = find_task(job.task)
    return Fingerprint(values, models=[("task.", task_settings), ("", job)], earlier_forms=earlier_forms)


def _image_identity(data: Data, has_cameras: bool) -> dict[str, Any]:
    """Two ways to write one setting are the same. Defaults are left out, so that earlier runs keep their identity."""
    values = {f"data.augment.{key}": value for key, value in data.augment.model_dump(exclude_defaults=True).items()}
    if data.image_sides is not None:
        values["data.image_size"] = list(data.image_sides)
    if data.resize not in (None, "squeeze" if has_cameras else "crop"):
        values["data.resize"] = data.resize
    return values


def _optimizer_identity(optim: Optim) -> dict[str, Any]:
    """The arguments and the groups decide what state the optimiser has. The rates are set anew at every update.

    A user's optimiser is restored with all of its attributes, so it would not take another weight decay either.
    """
    values: dict[str, Any] = optim.model_dump(mode="json", include={"name", "args"})
    free_keys = {"lr", "weight_decay"} if optim.is_built_in else {"lr"}
    if "weight_decay" not in free_keys:
        values["weight_decay"] = optim.weight_decay
    for position, group in enumerate(optim.groups):
        values[f"groups.{position}"] = group.model_dump(mode="json", exclude=free_keys, exclude_none=True)
    return {f"optim.{key}": value for key, value in values.items()}


def _source_identity(source: Source, prepared: PreparedSource) -> dict[str, Any]:
    """The path is left out, so that the data may move."""
    # Cameras are compared by their number of frames, because another release of a codec may change their checksum.
    cameras = [f"{key}: {store.count_true('present')} frames" for key, store in prepared.cameras.items()]
    # The key may be null, so this is the number that was chosen.
    shuffle = {} if prepared.shuffle is None else {"shuffle_shards": prepared.shuffle.width}
    return shuffle | {
        "content": prepared.content,
        "embodiment": prepared.labels("embodiment"),
        "weight": source.weight,
        "split": source.split,
        "stride": source.stride,
        "relative": source.relative,
        "angles": source.model_dump(mode="json")["angles"],
        "cameras": cameras,
    }
