"""Reads the `meta/` folder of a LeRobot v2.0, v2.1 or v3.0 dataset: which episodes there are, and in which files."""

import json
import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from raytrain_app.data.formats.parquet import open_parquet, refuse_lfs_pointer
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.utils.storage import Location

VERSIONS = ("v2.0", "v2.1", "v3.0")
_DEFAULT_EPISODES_PER_CHUNK = 1000
_EPISODE_COLUMNS = ("episode_index", "length", "tasks", "data/chunk_index", "data/file_index")
# In v3.0 the task's text is the index of a pandas table, and pandas stores an unnamed index under this name.
_PANDAS_INDEX = "__index_level_0__"
_TASK_COLUMNS = ("task_index", "task", _PANDAS_INDEX)
# This matches a placeholder in a path template, such as `{video_key}` or `{chunk_index:03d}`.
_PLACEHOLDER = re.compile(r"\{(?P<name>\w*)(?::(?P<width>0?\d?)d)?\}")

# One row of a metadata table, or one JSON object.
_Record = dict[str, Any]


@dataclass(frozen=True)
class Episode:
    """An episode as the metadata lists it. Its file may have another number of frames than it declares."""

    number: int
    file: Location
    declared_length: int
    # The index of its first frame in the whole dataset, going by the declared lengths.
    first_index: int
    # Its instruction, or the first if it has several.
    text: str
    # In v3.0, the `videos/...` fields that say where its clip is for each camera.
    video_fields: _Record


@dataclass(frozen=True)
class Clip:
    """The stretch of a video that shows one episode. The times are in seconds."""

    file: Location
    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True)
class Metadata:
    """What a dataset's `meta/` folder says."""

    root: Location
    # The content of info.json.
    info: _Record
    # The episodes, in order of number.
    episodes: list[Episode]
    # The instruction for each `task_index`.
    texts: dict[int, str]
    # The files from which all this was read.
    files: list[Location]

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
        fps = self.info.get("fps")
        if isinstance(fps, int | float) and 0 < fps < math.inf:
            return float(fps)
        return None

    @property
    def cameras(self) -> dict[str, _Record]:
        """The features whose `dtype` is `video`, or is `image` for those that are embedded in the Parquet files."""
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

    def clip(self, episode: Episode, camera: str) -> Clip:
        """Returns where a camera's video of an episode is. The file need not exist."""
        with _explain_bad_fields(self.root):
            if self.version != "v3.0":
                chunk_index = _v2_chunk_index(self.info, episode.number)
                return Clip(self._video_file(camera, chunk_index, episode.number))
            chunk_index = episode.video_fields[f"videos/{camera}/chunk_index"]
            file_index = episode.video_fields[f"videos/{camera}/file_index"]
            start = episode.video_fields[f"videos/{camera}/from_timestamp"]
            end = episode.video_fields[f"videos/{camera}/to_timestamp"]
            if None in (chunk_index, file_index, start, end):
                # The episode lacks this camera. A file that does not exist gets its frames masked.
                return Clip(self.root / "videos/none")
            file = self._video_file(camera, int(chunk_index), int(file_index))
            return Clip(file, start=float(start), end=float(end))

    def _video_file(self, camera: str, chunk_index: int, file_index: int) -> Location:
        template = self.info["video_path"]
        return path_in_dataset(self.root, template, chunk_index=chunk_index, file_index=file_index, camera=camera)


def _is_camera(feature: object) -> bool:
    return isinstance(feature, dict) and feature.get("dtype") in ("video", "image")


def read_metadata(root: Location) -> Metadata:
    """Finds the episodes through the episode list alone.

    The totals and the splits in info.json are often wrong, and stray data files are common, so neither is consulted.
    """
    info_file = root / "meta/info.json"
    if not info_file.is_file():
        raise JobError(f"{root} is not a LeRobot dataset: it has no meta/info.json. Give the folder that holds meta/.")
    info = _parse_object(_read_text(info_file), origin=info_file)
    version = str(info.get("codebase_version"))
    if version not in VERSIONS:
        raise JobError(f"{root} is LeRobot {version}. Convert it to one of: {', '.join(VERSIONS)}.")

    episode_lists = _find_episode_lists(root, version)
    task_list = _find_task_list(root)
    with _explain_bad_fields(root):
        episodes = _read_episodes(root, info, episode_lists)
        texts = {} if task_list is None else _read_task_texts(task_list)
    if not episodes:
        raise JobError(f"{root} lists no episodes. Record or download some.")
    files = [info_file, *episode_lists]
    if task_list is not None:
        files.append(task_list)
    return Metadata(root=root, info=info, episodes=episodes, texts=texts, files=files)


def _find_episode_lists(root: Location, version: str) -> list[Location]:
    if version == "v3.0":
        expected_path = "meta/episodes/"
        files = [file for file in (root / "meta/episodes").files() if re.fullmatch(r"[^.].*\.parquet", file.name)]
    else:
        expected_path = "meta/episodes.jsonl"
        files = [root / expected_path]
    if not files or not files[0].is_file():
        raise JobError(f"{root} has no {expected_path}. Download all of meta/.")
    return files


def _find_task_list(root: Location) -> Location | None:
    for file in (root / "meta/tasks.parquet", root / "meta/tasks.jsonl"):
        if file.is_file():
            return file
    return None


def _read_episodes(root: Location, info: _Record, episode_lists: list[Location]) -> list[Episode]:
    """Returns the episodes in order of number. If one is listed twice, the first entry counts."""
    records = [record for file in episode_lists for record in _read_records(file)]
    episodes: list[Episode] = []
    first_index = 0
    for record in sorted(records, key=lambda record: int(record["episode_index"])):
        number = int(record["episode_index"])
        length = int(record.get("length") or 0)
        if episodes and episodes[-1].number == number:
            continue
        tasks = record.get("tasks") or ""
        episode = Episode(
            number=number,
            file=_data_file(root, info, record),
            declared_length=length,
            first_index=first_index,
            text=str(tasks[0] if isinstance(tasks, list) else tasks),
            video_fields={key: value for key, value in record.items() if key.startswith("videos/")},
        )
        episodes.append(episode)
        first_index += length
    return episodes


def _data_file(root: Location, info: _Record, episode_record: _Record) -> Location:
    """Returns the file with an episode's rows. Before v3.0, each episode has its own, under the episode's number."""
    if info["codebase_version"] == "v3.0":
        chunk_index = int(episode_record["data/chunk_index"])
        file_index = int(episode_record["data/file_index"])
    else:
        file_index = int(episode_record["episode_index"])
        chunk_index = _v2_chunk_index(info, file_index)
    return path_in_dataset(root, info["data_path"], chunk_index=chunk_index, file_index=file_index)


def _v2_chunk_index(info: _Record, episode_number: int) -> int:
    """Returns the number of the folder that holds an episode's files. LeRobot calls such a folder a chunk."""
    episodes_per_chunk = int(info.get("chunks_size") or _DEFAULT_EPISODES_PER_CHUNK)
    return episode_number // episodes_per_chunk


def _read_task_texts(task_list: Location) -> dict[int, str]:
    texts = {}
    for position, record in enumerate(_read_records(task_list)):
        task_index = int(record.get("task_index", position))
        texts[task_index] = str(record.get("task") or record.get(_PANDAS_INDEX) or "")
    return texts


@contextmanager
def _explain_bad_fields(root: Location) -> Iterator[None]:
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


def path_in_dataset(
    root: Location, template: str, chunk_index: int = 0, file_index: int = 0, camera: str = ""
) -> Location:
    """Fills in a path template, and refuses a path that leads outside the dataset.

    Datasets use the placeholder names of either version, so a placeholder is recognised by a word in its name. The
    template comes from the dataset and is not trusted, so it never reaches `str.format`.
    """

    def fill(placeholder: re.Match[str]) -> str:
        name = placeholder["name"]
        if "key" in name or "cam" in name:
            return camera
        number = chunk_index if "chunk" in name else file_index
        width = placeholder["width"] or ""
        return format(number, f"{width}d")

    path = posixpath.normpath(_PLACEHOLDER.sub(fill, template))
    leads_outside = (path + "/").startswith(("/", "../"))
    is_malformed = "{" in path or "\0" in path
    if leads_outside or is_malformed:
        raise JobError(f"{root}'s metadata names {path!r}, which is no path inside the dataset. Correct it.")
    return root / path
