"""Writes and reads exports: a run's `final/` and `best/`, which hold the weights and all else that inference needs.

An export is written to a staging folder, which then replaces the real folder. A folder is complete only if it has a
meta.json, because that file is written last and deleted first. While an export is being replaced, at least one of the
two folders is complete at every moment, so a crash never loses it.

Large weights are split into numbered files with an index, as the Hugging Face libraries do it.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors, stream_tensors
from raytrain_app.utils.tensor_writing import LazyTensor, write_tensors

# Version 5 is a policy with `time_power`, `loss_weighting`, `image_history`, a text encoder or a trained image encoder.
# Version 4 has weights that are split into several files. Version 3 may leave out a fine-tuned model's base, resize a
# table's pictures, or crop or pad a policy's frames. Any other export is still written as version 2.
FORMAT_VERSION = 5
_VERSION_WITH_SPLIT_FILES = 4
_VERSION_WITH_BASE = 3
_VERSION_WITHOUT_BASE = 2
_LATER_POLICY_ARGUMENTS = {"train_encoder", "text_encoder", "match_text"}
# Only a tensor that is larger than this makes a larger file.
MAX_FILE_BYTES = 2 * 10**9
_META_FILE = "meta.json"
_WEIGHTS_FILE = re.compile(r"(?P<name>\w+)(-\d+-of-\d+)?\.safetensors")
_REQUIRED_KEYS = ("task", "data", "model", "seed", "step", "sha256")

Weights = dict[str, Tensor]


def write_export(
    folder: Location,
    weights: Mapping[str, Mapping[str, Tensor | LazyTensor]],
    meta: Mapping[str, Any],
    before_each_file: Callable[[], None] = lambda: None,
) -> None:
    """Writes `{name}.safetensors` for each set of weights, and a meta.json that holds `meta` and their checksums.

    `before_each_file` may raise to stop the write, which is as safe as a crash.
    """

    def write_files(target: Location) -> None:
        before_each_file()
        _delete(target)
        checksums: dict[str, str] = {}
        for name, tensors in weights.items():
            checksums |= _write_weights(target, name, tensors, before_each_file)
        version = format_version_for(meta)
        if len(checksums) != len(weights):
            version = max(version, _VERSION_WITH_SPLIT_FILES)
        stored_meta = {"format_version": version, **meta, "sha256": checksums}
        text = json.dumps(stored_meta, indent=1, allow_nan=False)
        before_each_file()
        (target / _META_FILE).write_bytes(text.encode())

    _replace_export(folder, write_files)


def copy_export(source: Location, folder: Location, meta: Mapping[str, Any]) -> None:
    """Replaces `folder` with the weights in `source`. `meta` is the new meta.json, and has their checksums."""

    def write_files(target: Location) -> None:
        _delete(target)
        for name in meta["sha256"]:
            (source / name).copy_to(target / name)
        if not holds_export(source, {"sha256": meta["sha256"]}):
            raise OSError(f"{source} was replaced while it was being copied")
        (target / _META_FILE).write_bytes(json.dumps(meta, indent=1, allow_nan=False).encode())

    _replace_export(folder, write_files)


def _replace_export(folder: Location, write_files: Callable[[Location], None]) -> None:
    staging = _staging_folder(folder)
    if folder.is_local:
        settle_export(folder)
        try:
            write_files(staging)
        except OSError:
            # The disk may be full, and the metrics need the space.
            _delete(staging)
            raise
        _promote(staging, folder)
        return
    # An object store cannot rename a folder, and AWS copies no object above 5 GiB in one request. The files are
    # therefore uploaded a second time, unless there is no export to protect or the staging folder already has one.
    if _is_complete(folder) and not _is_complete(staging):
        write_files(staging)
    write_files(folder)
    _delete(staging)


def format_version_for(meta: Mapping[str, Any]) -> int:
    if _has_later_policy_settings(meta.get("task", {})):
        return FORMAT_VERSION
    data = meta.get("data", {})
    resize_of_version_2 = "squeeze" if data.get("robots") else None
    has_new_resize = data.get("resize") not in (None, resize_of_version_2)
    return _VERSION_WITH_BASE if "base" in meta or has_new_resize else _VERSION_WITHOUT_BASE


def _has_later_policy_settings(task: Mapping[str, Any]) -> bool:
    if task.get("use") != "policy":
        return False
    arguments = task.get("model_args") or {}
    has_new_loss = task.get("time_power", 1) != 1 or task.get("loss_weighting", "uniform") != "uniform"
    return bool(has_new_loss or task.get("image_history") or arguments.keys() & _LATER_POLICY_ARGUMENTS)


def settle_export(folder: Location) -> None:
    """Deletes the staging folder that a killed write has left. If it is complete, it first replaces the folder."""
    staging = _staging_folder(folder)
    if _is_complete(staging):
        _promote(staging, folder)
    staging.delete()


def parts_folder(folder: Location, suffix: str) -> Location:
    """Returns a hidden folder in which the ranks of a sharded run can store their rows of an export."""
    return folder.parent / f".{folder.name}.parts-{suffix}"


def parts_folders(folder: Location) -> list[Location]:
    """Returns those that exist."""
    return [child for child in folder.parent.children() if child.name.startswith(parts_folder(folder, "").name)]


def holds_export(folder: Location, meta: Mapping[str, Any]) -> bool:
    """Returns whether the folder has a complete export that was written with this `meta`."""
    if not _is_complete(folder):
        return False
    try:
        stored_meta = read_meta(folder)
    except JobError:
        return False
    return all(stored_meta.get(key) == value for key, value in json.loads(json.dumps(meta)).items())


def find_export(location: Location) -> Location:
    """Returns the export that a user means by a path: the folder itself, else its `best/`, else its `final/`."""
    for folder in (location, location / "best", location / "final"):
        # The staging folder comes first, because it is the newer of the two if both are complete.
        for candidate in (_staging_folder(folder), folder):
            if _is_complete(candidate):
                return candidate
    raise JobError(
        f"{location} holds no exported model. Give a run's folder, its best/ or final/, or a checkpoints/step-* folder."
    )


def read_meta(folder: Location) -> dict[str, Any]:
    """Returns an export's meta.json, after checking that this release can read its format."""
    file = folder / _META_FILE
    try:
        meta = json.loads(file.read_bytes())
        version = int(meta["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise JobError(f"{file} is damaged ({error}). Copy the folder again.") from None
    if version > FORMAT_VERSION:
        raise JobError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade raytrain.")
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in meta]:
        raise JobError(f"{file} is damaged (it lacks {missing_keys[0]}). Copy the folder again.")
    return meta


def read_weights(folder: Location, meta: Mapping[str, Any], name: str | None = None) -> Weights:
    """Returns the weights called `name`, after verifying their checksum. The default is the EMA, if there is one."""
    return dict(stream_weights(folder, meta, name))


def stream_weights(folder: Location, meta: Mapping[str, Any], name: str | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields those weights one at a time. Each file's checksum is verified after its last tensor."""
    for file_name in files_of_weights(folder, meta, name):
        try:
            yield from stream_tensors(folder / file_name, sha256=meta["sha256"][file_name])
        except DamagedTensors:
            raise _mismatch_error(folder / file_name) from None


def files_of_weights(folder: Location, meta: Mapping[str, Any], name: str | None = None) -> list[str]:
    """Returns the names of the files that hold those weights."""
    files = weights_files(meta)
    name = name or ("ema" if "ema" in files else "model")
    if name not in files:
        raise JobError(f"{folder} has no {name!r} weights. It has: {', '.join(files)}.")
    return files[name]


def weights_files(meta: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the names of an export's files for each set of weights."""
    files: dict[str, list[str]] = {}
    for match in filter(None, map(_WEIGHTS_FILE.fullmatch, meta["sha256"])):
        files.setdefault(match["name"], []).append(match.string)
    return files


def _write_weights(
    folder: Location, name: str, tensors: Mapping[str, Tensor | LazyTensor], before_each_file: Callable[[], None]
) -> dict[str, str]:
    """Returns the checksum of each file that it has written."""
    groups = _divide_into_files(tensors)
    is_split = len(groups) > 1
    checksums = {}
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(groups, start=1):
        file_name = f"{name}-{number:05d}-of-{len(groups):05d}.safetensors" if is_split else f"{name}.safetensors"
        digest = hashlib.sha256()
        before_each_file()
        metadata = {"format": "pt"} if is_split else None
        write_tensors(
            folder / file_name, {key: tensors[key] for key in keys}, on_bytes=digest.update, metadata=metadata
        )
        checksums[file_name] = digest.hexdigest()
        weight_map |= dict.fromkeys(keys, file_name)
    if is_split:
        total_size = sum(tensor.nbytes for tensor in tensors.values())
        index = json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=1).encode()
        index_file = folder / f"{name}.safetensors.index.json"
        before_each_file()
        index_file.write_bytes(index)
        checksums[index_file.name] = hashlib.sha256(index).hexdigest()
    return checksums


def _divide_into_files(tensors: Mapping[str, Tensor | LazyTensor]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    room = MAX_FILE_BYTES
    for key, tensor in tensors.items():
        if groups[-1] and tensor.nbytes > room:
            groups.append([])
            room = MAX_FILE_BYTES
        groups[-1].append(key)
        room -= tensor.nbytes
    return groups


def _mismatch_error(file: Location) -> JobError:
    return JobError(f"{file} is missing or does not match its checksum in meta.json. Copy the folder again.")


def _staging_folder(folder: Location) -> Location:
    return folder.parent / f".{folder.name}.new"


def _is_complete(folder: Location) -> bool:
    return (folder / _META_FILE).is_file()


def _promote(staging: Location, folder: Location) -> None:
    """Replaces the folder with the complete staging folder."""
    _delete(folder)
    if folder.is_local:
        folder.filesystem.move(staging.path, folder.path)
        return
    # An object store cannot rename a folder. The files are copied one by one, and meta.json is sorted last.
    for file in sorted(staging.files(), key=lambda file: file.name == _META_FILE):
        file.copy_to(folder / file.name)
    _delete(staging)


def _delete(folder: Location) -> None:
    (folder / _META_FILE).delete()
    folder.delete()
