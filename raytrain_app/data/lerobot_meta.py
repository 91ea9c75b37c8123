"""The `meta/` folder of a LeRobot v2.0, v2.1 or v3.0 dataset: which episodes there are, and in which files."""

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from raytrain_app.data.parquet import open_parquet, refuse_lfs_pointer
from raytrain_app.errors import JobError
from raytrain_app.storage import Location

VERSIONS = ("v2.0", "v2.1", "v3.0")
_V3_COLUMNS = ["episode_index", "length", "data/chunk_index", "data/file_index"]
_PLACEHOLDER = re.compile(r"\{(\w*)(?::(0?\d?)d)?\}")


@dataclass(frozen=True)
class Episode:
    number: int
    file: Location
    declared_length: int
    first_index: int  # of its first frame in the whole dataset, by the declared lengths


@dataclass(frozen=True)
class Metadata:
    version: str
    robot_type: str | None
    episodes: list[Episode]
    files: list[Location]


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
    episodes: list[Episode] = []
    index = 0
    try:
        records = [record for file in files for record in _records(file)]
        for record in sorted(records, key=lambda record: int(record["episode_index"])):
            number, length = int(record["episode_index"]), int(record.get("length") or 0)
            if episodes and episodes[-1].number == number:
                continue
            if version == "v3.0":
                chunk, file = int(record["data/chunk_index"]), int(record["data/file_index"])
            else:
                chunk, file = number // int(info.get("chunks_size") or 1000), number
            episodes.append(Episode(number, _data_file(root, info["data_path"], chunk, file), length, index))
            index += length
    except JobError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise JobError(
            f"{root / 'meta'} has a missing or wrong field ({error}). Repair it, or download it again."
        ) from None
    if not episodes:
        raise JobError(f"{root} lists no episodes. Record or download some.")
    robot_type = info.get("robot_type")
    known = isinstance(robot_type, str) and robot_type.strip() not in ("", "unknown")
    return Metadata(version, robot_type if known else None, episodes, [info_file, *files])


def _episode_tables(root: Location) -> list[Location]:
    return [file for file in (root / "meta/episodes").files() if re.fullmatch(r"[^.].*\.parquet", file.name)]


def _records(file: Location) -> list[dict[str, Any]]:
    if file.name.endswith(".jsonl"):
        lines = enumerate(_text(file).split("\n"), 1)
        return [_json(f"{file}, line {number},", line) for number, line in lines if line.strip()]
    with open_parquet(file) as parquet:
        return parquet.read([name for name in _V3_COLUMNS if name in parquet.schema_arrow.names]).to_pylist()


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


def _data_file(root: Location, template: str, chunk: int, file: int) -> Location:
    """Datasets use either version's placeholder names. The template is data, so it never reaches `str.format`."""

    def fill(match: re.Match[str]) -> str:
        return format(chunk if "chunk" in match[1] else file, f"{match[2] or ''}d")

    path = posixpath.normpath(_PLACEHOLDER.sub(fill, template))
    if path.startswith(("/", "../")) or "{" in path:
        raise JobError(f"{root / 'meta/info.json'}: data_path {template!r} is no path inside the dataset. Correct it.")
    return root / path
