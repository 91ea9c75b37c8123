"""The expert's demonstrations, written as a LeRobot v3.0 dataset on first use."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_app.demo import PREFIX
from raytrain_app.demo.arms import ARMS, FPS, Arm
from raytrain_app.errors import JobError, suggestion
from raytrain_app.storage import Location

EPISODES = 300
_TASK = "reach the goal"
_FOLDER = "demo-1"  # a new number for each change to the demonstrations


def demo_dataset(path: str, cache: Location) -> Location:
    name = path.removeprefix(PREFIX)
    if name not in ARMS:
        raise JobError(f"There is no demo dataset {path}. {suggestion(path, [PREFIX + each for each in ARMS])}")
    root = cache / _FOLDER / name
    if not (root / "meta/info.json").is_file():
        _write(root, name, ARMS[name])
    return root


def _write(root: Location, name: str, arm: Arm) -> None:
    random = np.random.default_rng(arm.joints)
    states, actions = zip(*(arm.demonstration(random) for _ in range(EPISODES)), strict=True)
    lengths = np.array([len(each) for each in states])
    ends, zeros = np.cumsum(lengths), np.zeros(EPISODES, np.int64)
    frames = np.concatenate([np.arange(length) for length in lengths])
    columns = {
        "observation.state": np.concatenate(states),
        "action": np.concatenate(actions),
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.repeat(np.arange(EPISODES), lengths),
        "index": np.arange(ends[-1]),
        "task_index": np.zeros(ends[-1], np.int64),
    }
    episodes = {
        "episode_index": np.arange(EPISODES),
        "tasks": [[_TASK]] * EPISODES,
        "length": lengths,
        "data/chunk_index": zeros,
        "data/file_index": zeros,
        "dataset_from_index": ends - lengths,
        "dataset_to_index": ends,
    }
    _write_table(root / "data/chunk-000/file-000.parquet", {key: _arrow(values) for key, values in columns.items()})
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", episodes)
    _write_table(root / "meta/tasks.parquet", {"task_index": [0], "task": [_TASK]})
    info = {
        "codebase_version": "v3.0",
        "robot_type": name,
        "total_episodes": EPISODES,
        "total_frames": int(ends[-1]),
        "total_tasks": 1,
        "chunks_size": 1000,
        "fps": FPS,
        "splits": {"train": f"0:{EPISODES}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": None,
        "features": {
            key: {"dtype": values.dtype.name, "shape": values.shape[1:] or [1], "names": None}
            for key, values in columns.items()
        },
    }
    (root / "meta/info.json").write_bytes(json.dumps(info, indent=1).encode())  # last, so it marks a whole dataset


def _arrow(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else pa.array(values)


def _write_table(file: Location, columns: dict[str, object]) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), buffer)
    file.write_bytes(buffer.getvalue().to_pybytes())
