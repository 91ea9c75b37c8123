"""Reads the `meta/` folder of a LeRobot v2.0, v2.1 or v3.0 dataset. What it says about the files may be stale."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.lerobot_paths import path_in_dataset
from raytrain_app.data.formats.parquet import open_parquet, refuse_lfs_pointer
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.utils.storage import Location

VERSIONS = ("v2.0", "v2.1", "v3.0")
_DEFAULT_EPISODES_PER_CHUNK = 1000
_V2_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V3_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODE_COLUMNS = ("episode_index", "length", "tasks", "data/chunk_index", "data/file_index")
# In v3.0 the task's text is the index of a pandas table, and pandas stores an unnamed index under this name.
_PANDAS_INDEX = "__index_level_0__"
_TASK_COLUMNS = ("task_index", "task", _PANDAS_INDEX)
# No count or index in the metadata can be larger. Sums of such numbers still fit in 64 bits.
_MAX_INTEGER = 1 << 40
# A list of episodes may give this as a length that it does not know.
_UNKNOWN_LENGTH = -1

# One row of a metadata table, or one JSON object.
_Record = dict[str, Any]


@dataclass(frozen=True)
class Episode:
    """An episode as the metadata lists it. Its rows may be in another file, and of another number than it declares."""

    number: int
    # It is None if the metadata does not say.
    file: Location | None = None
    # It is 0 if the metadata does not say.
    declared_length: int = 0
    # The index of its first frame in the whole dataset, going by the declared lengths.
    first_index: int = 0
    # Its instruction, or the first if it has several.
    text: str = ""
    # All its instructions.
    tasks: tuple[str, ...] = ()
    # In v3.0, the `videos/...` fields that say where its clip is for each camera.
    video_fields: _Record = field(default_factory=dict)


@dataclass(frozen=True)
class Metadata:
    """What a dataset's `meta/` folder says."""

    root: Location
    # The content of info.json.
    info: _Record
    # The listed episodes, in order of number. There are none if the dataset has no list.
    episodes: list[Episode]
    # The instruction for each `task_index`.
    texts: dict[int, str]
    # The files from which all this was read.
    files: list[Location]
    # What is doubtful about the metadata itself.
    findings: list[Finding] = field(default_factory=list)

    @property
    def version(self) -> str:
        return self.info["codebase_version"]

    @property
    def robot_type(self) -> str | None:
        name = self.info.get("robot_type")
        if not isinstance(name, str) or name.strip() in ("", "unknown"):
            return None
        return name

    @property
    def fps(self) -> float | None:
        fps = as_number(self.info.get("fps"))
        return fps if fps is not None and fps > 0 else None

    @property
    def data_template(self) -> str:
        return _data_template(self.info)

    @property
    def cameras(self) -> dict[str, _Record]:
        """The features whose `dtype` is `video`, and those whose pictures are embedded in the Parquet files."""
        features = self.info.get("features")
        if not isinstance(features, dict):
            return {}
        return {key: feature for key, feature in features.items() if _is_camera(feature)}

    def camera_key(self, name: str) -> str:
        """Returns a camera's full key, such as `observation.images.top`. `name` may be only the end of it."""
        cameras = self.cameras
        if name in cameras:
            return name
        matches = [key for key in cameras if key.endswith(f".{name}")]
        if len(matches) != 1:
            hint = suggest_nearest(name, cameras) if cameras else "It declares none, so empty `cameras`."
            raise JobError(f"{self.root} has no one camera called {name}. {hint}")
        return matches[0]

    def camera_property(self, camera: str, name: str) -> object:
        """Returns what info.json declares of a camera, such as its `codec`. Datasets keep that in several places."""
        feature = self.cameras[camera]
        for properties in (feature.get("info"), feature.get("video_info"), feature):
            if isinstance(properties, dict) and (value := properties.get(f"video.{name}") or properties.get(name)):
                return value
        return None


def as_number(value: object) -> float | None:
    """Returns a finite number, which may be written as text such as "30" or "30000/1001", or else None."""
    with suppress(ValueError, ZeroDivisionError, OverflowError):
        if isinstance(value, str):
            value = float(Fraction(value) if "/" in value else value)
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    return None


def declared_shape(feature: _Record) -> tuple[int, ...]:
    """Returns a feature's shape, or an empty one if it has none that can be read."""
    return tuple(int(size) for size in re.findall(r"(?<![\d.])\d{1,9}", str(feature.get("shape"))))


def declared_frame_sizes(cameras: Mapping[str, _Record]) -> dict[str, tuple[int, int]]:
    """Returns the height and the width of each camera that declares them. The channels come either first or last."""
    sizes = {}
    for key, feature in cameras.items():
        shape = declared_shape(feature)
        if len(shape) == 3 and all(shape):
            sizes[key] = (shape[1], shape[2]) if shape[0] < shape[2] else (shape[0], shape[1])
    return sizes


def _is_camera(feature: object) -> bool:
    if not isinstance(feature, dict):
        return False
    is_pixel_array = feature.get("dtype") == "uint8" and len(declared_shape(feature)) == 3
    return is_pixel_array or feature.get("dtype") in ("video", "image")


def read_metadata(root: Location) -> Metadata:
    """Reads the lists of episodes and of tasks. The totals and splits in info.json are often wrong, and are unused."""
    info_file = root / "meta/info.json"
    if not info_file.is_file():
        raise JobError(f"{root} is not a LeRobot dataset: it has no meta/info.json. Give the folder that holds meta/.")
    info = _parse_object(_read_text(info_file), origin=info_file)
    info["codebase_version"] = _version(root, info.get("codebase_version"))

    episode_lists = _find_episode_lists(root, info["codebase_version"])
    task_list = _find_task_list(root)
    findings: list[Finding] = []
    with explain_bad_fields(root):
        episodes = _read_episodes(root, info, episode_lists, findings)
        texts = {} if task_list is None else _read_task_texts(task_list, findings)
    files = [info_file, *episode_lists]
    if task_list is not None:
        files.append(task_list)
    metadata = Metadata(root=root, info=info, episodes=episodes, texts=texts, files=files, findings=findings)
    if metadata.fps is None and info.get("fps") is not None:
        findings.append(
            Finding("`fps` in meta/info.json is not a positive number, so the rate is unknown. Correct it.")
        )
    return metadata


def _version(root: Location, declared: object) -> str:
    """Returns one of `VERSIONS`, which may be spelt as in "3.0", "V3" or "v2.1.0"."""
    match = re.fullmatch(r"v?(\d)(?:\.(\d))?(?:\.\d+)?", str(declared).strip().lower())
    version = f"v{match[1]}.{match[2] or 0}" if match else ""
    if version not in VERSIONS:
        raise JobError(f"{root} is LeRobot {declared}. Convert it to one of: {', '.join(VERSIONS)}.")
    return version


def _find_episode_lists(root: Location, version: str) -> list[Location]:
    """A converted dataset may still have only the list of v2, which has the lengths and the instructions."""
    folder = root / "meta/episodes"
    if version == "v3.0" and not folder.is_file():
        files = [file for file in folder.files() if re.fullmatch(r"[^.].*\.parquet", file.name)]
        if files:
            return files
    v2_list = root / "meta/episodes.jsonl"
    return [v2_list] if v2_list.is_file() else []


def _find_task_list(root: Location) -> Location | None:
    for file in (root / "meta/tasks.parquet", root / "meta/tasks.jsonl"):
        if file.is_file():
            return file
    return None


def _read_episodes(root: Location, info: _Record, lists: list[Location], findings: list[Finding]) -> list[Episode]:
    """Returns the episodes in order of number. If one is listed twice, the first entry counts."""
    records = [record for file in lists for record in _read_records(file)]
    record_by_number: dict[int, _Record] = {}
    contradicted = set()
    for record in records:
        number = _integer(record["episode_index"])
        if record_by_number.setdefault(number, record) != record:
            contradicted.add(number)
    if contradicted:
        text = (
            f"Episodes {format_list(sorted(contradicted), 5)} are listed more than once, with different entries. "
            "The first entry is used. Remove the wrong ones, or leave those episodes out with `episodes`."
        )
        findings.append(Finding(text))

    episodes = []
    first_index = 0
    for number, record in sorted(record_by_number.items()):
        tasks = record.get("tasks") or [""]
        tasks = tasks if isinstance(tasks, list) else [tasks]
        episode = Episode(
            number=number,
            file=_data_file(root, info, record),
            declared_length=_integer(record.get("length") or 0, minimum=_UNKNOWN_LENGTH),
            first_index=first_index,
            text=str(tasks[0]),
            tasks=tuple(task for task in tasks if isinstance(task, str) and task),
            video_fields={key: value for key, value in record.items() if key.startswith("videos/")},
        )
        episodes.append(episode)
        first_index += episode.declared_length
    return episodes


def _integer(value: object, minimum: int = 0) -> int:
    number = as_number(value)
    if number is None or not minimum <= number < _MAX_INTEGER:
        raise ValueError(f"{value!r} is not a count or an index")
    return int(number)


def _data_template(info: _Record) -> str:
    default = _V3_DATA_PATH if info["codebase_version"] == "v3.0" else _V2_DATA_PATH
    return str(info.get("data_path") or default)


def _data_file(root: Location, info: _Record, episode_record: _Record) -> Location | None:
    """Returns the file that is listed for an episode. Before v3.0, each has its own, under the episode's number."""
    if info["codebase_version"] == "v3.0":
        chunk_index = as_number(episode_record.get("data/chunk_index"))
        file_index = as_number(episode_record.get("data/file_index"))
    else:
        file_index = _integer(episode_record["episode_index"])
        chunk_index = v2_chunk_index(info, file_index)
    if chunk_index is None or file_index is None:
        return None
    return path_in_dataset(root, _data_template(info), chunk_index=int(chunk_index), file_index=int(file_index))


def v2_chunk_index(info: _Record, episode_number: int) -> int:
    """Returns the number of the folder that holds an episode's files. LeRobot calls such a folder a chunk."""
    episodes_per_chunk = _integer(info.get("chunks_size") or 0) or _DEFAULT_EPISODES_PER_CHUNK
    return episode_number // episodes_per_chunk


def _read_task_texts(task_list: Location, findings: list[Finding]) -> dict[int, str]:
    texts: dict[int, str] = {}
    for position, record in enumerate(_read_records(task_list)):
        task_index = int(float(record.get("task_index", position)))
        text = str(record.get("task") or record.get(_PANDAS_INDEX) or "")
        if texts.get(task_index, text) != text:
            doubt = f"meta/{task_list.name} gives one task_index several instructions, and the last is used."
            findings.append(Finding(f"{doubt} Repair it, or set `instructions: episode`."))
        texts[task_index] = text
    return texts


@contextmanager
def explain_bad_fields(root: Location) -> Iterator[None]:
    """Turns the error that a missing or malformed field causes into one that names the dataset."""
    try:
        yield
    except JobError:
        # A JobError is a ValueError too, and already has a better message.
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise JobError(
            f"{root / 'meta'} has a missing or wrong field ({error}). Repair it, or download it again."
        ) from None


def _read_records(file: Location) -> list[_Record]:
    """Reads a list of episodes or of tasks, from JSON Lines or from Parquet."""
    if file.name.endswith(".jsonl"):
        lines = enumerate(_read_text(file).split("\n"), start=1)
        return [_parse_object(line, origin=f"{file}, line {number},") for number, line in lines if line.strip()]
    used_names = (*_EPISODE_COLUMNS, *_TASK_COLUMNS)
    with open_parquet(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if name in used_names or name.startswith("videos/")]
        return parquet.read(names).to_pylist()


def _read_text(file: Location) -> str:
    data = file.read_bytes()
    refuse_lfs_pointer(file, data)
    return data.decode(json.detect_encoding(data), errors="replace")


def _parse_object(text: str, origin: object) -> _Record:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JobError(f"{origin} is not valid JSON ({error}). Repair it, or download it again.") from None
    if not isinstance(value, dict):
        raise JobError(f"{origin} is not a JSON object. Repair it, or download it again.")
    return value
