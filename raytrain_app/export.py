"""`final/` and `best/`: weights and all else that inference needs."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1
Weights = dict[str, Tensor]


def write_export(folder: Location, weights: Mapping[str, Weights], meta: Mapping[str, Any]) -> None:
    """Writes `{name}.safetensors` for each set of weights. `folder` or its staging twin is whole at every moment."""
    staging = _staging(folder)
    if _whole(staging):  # an earlier write died between its two halves
        _promote(staging, folder)
    staging.delete()
    files = {}
    for name, tensors in weights.items():
        data = safetensors.torch.save(tensors)
        (staging / f"{name}.safetensors").write_bytes(data)
        files[f"{name}.safetensors"] = hashlib.sha256(data).hexdigest()
    text = json.dumps({"format_version": FORMAT_VERSION, **meta, "sha256": files}, indent=1, allow_nan=False)
    (staging / "meta.json").write_bytes(text.encode())
    _promote(staging, folder)


def find_export(location: Location) -> Location:
    """The export that a user means: the folder itself, else its `best/`, else its `final/`."""
    for folder in (location, location / "best", location / "final"):
        if found := _newest_whole(folder):
            return found
    raise JobError(f"{location} holds no exported model. Give a run's folder, or its best/ or final/.")


def _newest_whole(folder: Location) -> Location | None:
    return next((each for each in (_staging(folder), folder) if _whole(each)), None)


def read_meta(folder: Location) -> dict[str, Any]:
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        version = int(meta["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise JobError(f"{folder / 'meta.json'} is damaged ({error}). Copy the folder again.") from None
    if version > FORMAT_VERSION:
        raise JobError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade raytrain.")
    return meta


def read_weights(folder: Location, meta: Mapping[str, Any], name: str | None = None) -> Weights:
    """The EMA weights where there are any, unless `name` chooses."""
    name = name or ("ema" if "ema.safetensors" in meta["sha256"] else "model")
    file = folder / f"{name}.safetensors"
    if file.name not in meta["sha256"]:
        raise JobError(f"{folder} has no {name!r} weights. It has: {', '.join(meta['sha256'])}.")
    data = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(data).hexdigest() != meta["sha256"][file.name]:
        raise JobError(f"{file} is missing or does not match its checksum in meta.json. Copy the folder again.")
    return safetensors.torch.load(data)


def _staging(folder: Location) -> Location:
    return folder.parent / f".{folder.name}.new"


def _whole(folder: Location) -> bool:
    return (folder / "meta.json").is_file()  # written last, and deleted first


def _promote(staging: Location, folder: Location) -> None:
    (folder / "meta.json").delete()
    folder.delete()
    if folder.is_local:
        folder.filesystem.move(staging.path, folder.path)
        return
    for file in sorted(staging.files(), key=lambda file: file.name == "meta.json"):
        folder.filesystem.copy_file(file.path, (folder / file.name).path)
    (staging / "meta.json").delete()
    staging.delete()
