"""The expert's demonstrations, written as a LeRobot v3.0 dataset on first use."""

import io
import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from raytrain_app.demo import PREFIX, camera
from raytrain_app.demo.arms import ARMS, FPS, Arm
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.utils.storage import Location

EPISODES = 300
CAMERA_SUFFIX = "-camera"  # the goal is then in the picture, and not in the state
_TASK = "reach the goal"
_FOLDER = "demo-2"  # a new number for each change to the demonstrations
# Tells pandas, and so LeRobot, that the text is this table's index.
_PANDAS = {"index_columns": ["task"], "columns": [{"name": "task", "pandas_type": "unicode", "numpy_type": "object"}]}


def demo_arm(path: str) -> Arm:
    names = [PREFIX + name + end for name in ARMS for end in ("", CAMERA_SUFFIX)]
    if path not in names:
        raise JobError(f"There is no demo dataset {path}. {suggest_nearest(path, names)}")
    return ARMS[path.removeprefix(PREFIX).removesuffix(CAMERA_SUFFIX)]


def demo_dataset(path: str, cache: Location) -> Location:
    arm, root = demo_arm(path), cache / _FOLDER / path.removeprefix(PREFIX)
    if not (root / "meta/info.json").is_file():
        _write(root, arm, path.endswith(CAMERA_SUFFIX))
    return root


def _write(root: Location, arm: Arm, filmed: bool) -> None:
    random = np.random.default_rng(arm.joints)
    states, actions = zip(*(arm.demonstration(random) for _ in range(EPISODES)), strict=True)
    lengths, state = np.array([len(each) for each in states]), np.concatenate(states)
    ends, zeros = np.cumsum(lengths), np.zeros(EPISODES, np.int64)
    frames = np.concatenate([np.arange(length) for length in lengths])
    columns = {
        "observation.state": state[:, : arm.joints] if filmed else state,
        "action": np.concatenate(actions),
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.repeat(np.arange(EPISODES), lengths),
        "index": np.arange(ends[-1]),
        "task_index": np.zeros(ends[-1], np.int64),
    }
    table = {key: _arrow(values) for key, values in columns.items()}
    features: dict[str, Any] = {
        key: {"dtype": values.dtype.name, "shape": values.shape[1:] or [1], "names": None}
        for key, values in columns.items()
    }
    if filmed:
        cells = [{"bytes": _png(camera.render(arm, each[:-2], each[-2:])), "path": None} for each in state]
        table[camera.KEY] = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
        shape = [camera.SIZE, camera.SIZE, 3]
        features[camera.KEY] = {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
    episodes = {
        "episode_index": np.arange(EPISODES),
        "tasks": [[_TASK]] * EPISODES,
        "length": lengths,
        "data/chunk_index": zeros,
        "data/file_index": zeros,
        "dataset_from_index": ends - lengths,
        "dataset_to_index": ends,
    }
    tasks = pa.table({"task_index": [0], "task": [_TASK]}, metadata={"pandas": json.dumps(_PANDAS)})
    _write_table(root / "data/chunk-000/file-000.parquet", pa.table(table))
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.table(episodes))
    _write_table(root / "meta/tasks.parquet", tasks)
    measures: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    stats = {
        key: {name: of(columns[key], 0).tolist() for name, of in measures.items()}
        for key in ("observation.state", "action")
    }
    (root / "meta/stats.json").write_bytes(json.dumps(stats).encode())  # for LeRobot's own trainer
    info = {
        "codebase_version": "v3.0",
        "robot_type": root.name,
        "total_episodes": EPISODES,
        "total_frames": int(ends[-1]),
        "total_tasks": 1,
        "chunks_size": 1000,
        "fps": FPS,
        "splits": {"train": f"0:{EPISODES}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": None,
        "features": features,
    }
    (root / "meta/info.json").write_bytes(json.dumps(info, indent=1).encode())  # last, so it marks a whole dataset


def _png(image: np.ndarray) -> bytes:
    data = io.BytesIO()
    Image.fromarray(image).save(data, "PNG", compress_level=1)
    return data.getvalue()


def _arrow(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else pa.array(values)


def _write_table(file: Location, table: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer)
    file.write_bytes(buffer.getvalue().to_pybytes())
