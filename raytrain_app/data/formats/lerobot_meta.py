"""The `meta/` folder of a LeRobot v2.0, v2.1 or v3.0 dataset: which episodes there are, and in which files."""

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
_V3_COLUMNS = ("episode_index", "length", "tasks", "data/chunk_index", "data/file_index")
_PLACEHOLDER = re.compile(r"\{(\w*)(?::(0?\d?)d)?\}")


@dataclass(frozen=True)
class Episode:
    number: int
    file: Location
    declared_length: int
    first_index: int  # of its first frame in the whole dataset, by the declared lengths
    text: str
    record: dict[str, Any]


@dataclass(frozen=True)
class Clip:
    """An episode's part of a video, in seconds."""

    file: Location
    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True)
class Metadata:
    root: Location
    info: dict[str, Any]
    episodes: list[Episode]
    texts: dict[int, str]  # by task_index
    files: list[Location]

    @property
    def version(self) -> str:
        return self.info["codebase_version"]

    @property
    def robot_type(self) -> str | None:
        name = self.info.get("robot_type")
        return name if isinstance(name, str) and name.strip() not in ("", "unknown") else None

    @property
    def fps(self) -> float | None:
        fps = self.info.get("fps")
        return float(fps) if isinstance(fps, int | float) and 0 < fps < math.inf else None

    @property
    def cameras(self) -> dict[str, dict[str, Any]]:
        """The features whose `dtype` is `video`, or `image` for those embedded in the Parquet files."""
        features = self.info.get("features")
        items = features.items() if isinstance(features, dict) else ()
        return {key: each for key, each in items if isinstance(each, dict) and each.get("dtype") in ("video", "image")}

    def camera(self, name: str) -> str:
        """The full key, of which `name` may be only the end."""
        found = [name] if name in self.cameras else [key for key in self.cameras if key.endswith(f".{name}")]
        if len(found) != 1:
            hint = suggest_nearest(name, self.cameras) if self.cameras else "It declares none, so empty `cameras`."
            raise JobError(f"{self.root} has no one camera called {name}. {hint}")
        return found[0]

    def clip(self, episode: Episode, camera: str) -> Clip:
        with _fields_of(self.root):
            if self.version != "v3.0":
                numbers = _v2_numbers(self.info, episode.number)
                return Clip(inside(self.root, self.info["video_path"], *numbers, camera))
            chunk, file, start, end = (
                episode.record[f"videos/{camera}/{name}"]
                for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
            )
            if None in (chunk, file, start, end):  # an episode without this camera
                return Clip(self.root / "videos/none")
            return Clip(
                inside(self.root, self.info["video_path"], int(chunk), int(file), camera), float(start), float(end)
            )


def read_metadata(root: Location) -> Metadata:
    """Totals and splits in info.json are often wrong and stray files are common, so neither is consulted."""
    info_file = root / "meta/info.json"
    if not info_file.is_file():
        raise JobError(f"{root} is not a LeRobot dataset: it has no meta/info.json. Give the folder that holds meta/.")
    info = _json(info_file, _text(info_file))
    version = str(info.get("codebase_version"))
    if version not in VERSIONS:
        raise JobError(f"{root} is LeRobot {version}. Convert it to one of: {', '.join(VERSIONS)}.")
    files = _episode_tables(root) if version == "v3.0" else [root / "meta/episodes.jsonl"]
    if not files or not files[0].is_file():
        raise JobError(f"{root} has no meta/episodes{'/' if version == 'v3.0' else '.jsonl'}. Download all of meta/.")
    tasks = [file for file in (root / "meta/tasks.parquet", root / "meta/tasks.jsonl") if file.is_file()][:1]
    episodes: list[Episode] = []
    index = 0
    with _fields_of(root):
        records = [record for file in files for record in _records(file)]
        for record in sorted(records, key=lambda record: int(record["episode_index"])):
            number, length = int(record["episode_index"]), int(record.get("length") or 0)
            if episodes and episodes[-1].number == number:
                continue
            if version == "v3.0":
                chunk, file = int(record["data/chunk_index"]), int(record["data/file_index"])
            else:
                chunk, file = _v2_numbers(info, number)
            text = record.get("tasks") or ""
            text = str(text[0] if isinstance(text, list) else text)
            own = {key: value for key, value in record.items() if key.startswith("videos/")}
            episodes.append(Episode(number, inside(root, info["data_path"], chunk, file), length, index, text, own))
            index += length
        texts = {
            int(record.get("task_index", position)): str(record.get("task") or record.get("__index_level_0__") or "")
            for file in tasks
            for position, record in enumerate(_records(file))
        }
    if not episodes:
        raise JobError(f"{root} lists no episodes. Record or download some.")
    return Metadata(root, info, episodes, texts, [info_file, *files, *tasks])


def _v2_numbers(info: dict[str, Any], episode: int) -> tuple[int, int]:
    return episode // int(info.get("chunks_size") or 1000), episode


@contextmanager
def _fields_of(root: Location) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise JobError(
            f"{root / 'meta'} has a missing or wrong field ({error}). Repair it, or download it again."
        ) from None


def _episode_tables(root: Location) -> list[Location]:
    return [file for file in (root / "meta/episodes").files() if re.fullmatch(r"[^.].*\.parquet", file.name)]


def _records(file: Location) -> list[dict[str, Any]]:
    if file.name.endswith(".jsonl"):
        lines = enumerate(_text(file).split("\n"), 1)
        return [_json(f"{file}, line {number},", line) for number, line in lines if line.strip()]
    wanted = (*_V3_COLUMNS, "task_index", "task", "__index_level_0__")
    with open_parquet(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if name in wanted or name.startswith("videos/")]
        return parquet.read(names).to_pylist()


def _text(file: Location) -> str:
    data = file.read_bytes()
    refuse_lfs_pointer(file, data)
    return data.decode(json.detect_encoding(data), errors="replace")


def _json(where: object, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JobError(f"{where} is not valid JSON ({error}). Repair it, or download it again.") from None
    if not isinstance(value, dict):
        raise JobError(f"{where} is not a JSON object. Repair it, or download it again.")
    return value


def inside(root: Location, template: str, chunk: int = 0, file: int = 0, camera: str = "") -> Location:
    """Datasets use either version's placeholder names. The template is data, so it never reaches `str.format`."""

    def fill(match: re.Match[str]) -> str:
        if any(word in match[1] for word in ("key", "cam")):
            return camera
        return format(chunk if "chunk" in match[1] else file, f"{match[2] or ''}d")

    path = posixpath.normpath(_PLACEHOLDER.sub(fill, template))
    if (path + "/").startswith(("/", "../")) or "{" in path or "\0" in path:
        raise JobError(f"{root}'s metadata names {path!r}, which is no path inside the dataset. Correct it.")
    return root / path
