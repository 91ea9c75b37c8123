"""Writes the expert's demonstrations as a LeRobot v3.0 dataset, when a job first uses them."""

import io
import json
from collections.abc import Mapping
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
# A dataset whose name ends with this has images. The goal is then only in the image, and not in the state.
CAMERA_SUFFIX = "-camera"
_INSTRUCTION = "reach the goal"
# Raise this number whenever the demonstrations change, so that datasets in existing caches are not reused.
_CACHE_FOLDER = "demo-2"
# This tells pandas, and so LeRobot, that the column `task` is the index of tasks.parquet.
_PANDAS_METADATA = {
    "index_columns": ["task"],
    "columns": [{"name": "task", "pandas_type": "unicode", "numpy_type": "object"}],
}


def demo_arm(path: str) -> Arm:
    """Returns the arm of a source such as `demo:arm3` or `demo:arm3-camera`."""
    valid_paths = [PREFIX + name + suffix for name in ARMS for suffix in ("", CAMERA_SUFFIX)]
    if path not in valid_paths:
        raise JobError(f"There is no demo dataset {path}. {suggest_nearest(path, valid_paths)}")
    return ARMS[path.removeprefix(PREFIX).removesuffix(CAMERA_SUFFIX)]


def demo_dataset(path: str, cache: Location) -> Location:
    """Returns the folder in `cache` that holds a demo source. It writes the dataset if that is not there yet."""
    arm = demo_arm(path)
    root = cache / _CACHE_FOLDER / path.removeprefix(PREFIX)
    if not (root / "meta/info.json").is_file():
        _write_dataset(root, arm, has_camera=path.endswith(CAMERA_SUFFIX))
    return root


def _write_dataset(root: Location, arm: Arm, has_camera: bool) -> None:
    rng = np.random.default_rng(arm.joints)
    demonstrations = [arm.demonstrate(rng) for _ in range(EPISODES)]
    lengths = np.array([len(demonstration.states) for demonstration in demonstrations])
    states = np.concatenate([demonstration.states for demonstration in demonstrations])
    columns = {
        "observation.state": states[:, : arm.joints] if has_camera else states,
        "action": np.concatenate([demonstration.actions for demonstration in demonstrations]),
        **_bookkeeping_columns(lengths),
    }
    arrow_columns = {name: _to_arrow(values) for name, values in columns.items()}
    features = {name: _describe_feature(values) for name, values in columns.items()}
    if has_camera:
        arrow_columns[camera.KEY] = _image_column(arm, states)
        features[camera.KEY] = {
            "dtype": "image",
            "shape": [camera.SIZE, camera.SIZE, 3],
            "names": ["height", "width", "channels"],
        }

    _write_table(root / "data/chunk-000/file-000.parquet", pa.table(arrow_columns))
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", _episodes_table(lengths))
    _write_table(root / "meta/tasks.parquet", _tasks_table())
    # raytrain computes its own statistics. These are for LeRobot's trainer.
    stats = {name: _column_stats(columns[name]) for name in ("observation.state", "action")}
    (root / "meta/stats.json").write_bytes(json.dumps(stats).encode())
    # info.json is written last, because its presence marks the dataset as complete.
    info = _dataset_info(robot_type=root.name, total_frames=len(states), features=features)
    (root / "meta/info.json").write_bytes(json.dumps(info, indent=1).encode())


def _bookkeeping_columns(lengths: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the columns that every LeRobot dataset has, for episodes of these lengths."""
    frame_index = np.concatenate([np.arange(length) for length in lengths])
    total_frames = len(frame_index)
    return {
        "timestamp": (frame_index / FPS).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": np.repeat(np.arange(EPISODES), lengths),
        "index": np.arange(total_frames),
        "task_index": np.zeros(total_frames, np.int64),
    }


def _image_column(arm: Arm, states: np.ndarray) -> pa.Array:
    """Returns a PNG of each frame, in the struct that LeRobot uses for embedded images."""
    cells = []
    for state in states:
        image = camera.render(arm, angles=state[: arm.joints], goal=state[arm.joints :])
        png = io.BytesIO()
        Image.fromarray(image).save(png, "PNG", compress_level=1)
        cells.append({"bytes": png.getvalue(), "path": None})
    return pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def _episodes_table(lengths: np.ndarray) -> pa.Table:
    ends = np.cumsum(lengths)
    # All episodes are in the first file of the first chunk.
    zeros = np.zeros(EPISODES, np.int64)
    columns = {
        "episode_index": np.arange(EPISODES),
        "tasks": [[_INSTRUCTION]] * EPISODES,
        "length": lengths,
        "data/chunk_index": zeros,
        "data/file_index": zeros,
        "dataset_from_index": ends - lengths,
        "dataset_to_index": ends,
    }
    return pa.table(columns)


def _tasks_table() -> pa.Table:
    return pa.table({"task_index": [0], "task": [_INSTRUCTION]}, metadata={"pandas": json.dumps(_PANDAS_METADATA)})


def _column_stats(values: np.ndarray) -> dict[str, list[float]]:
    return {
        "mean": values.mean(axis=0).tolist(),
        "std": values.std(axis=0).tolist(),
        "min": values.min(axis=0).tolist(),
        "max": values.max(axis=0).tolist(),
    }


def _describe_feature(values: np.ndarray) -> dict[str, Any]:
    """Returns a column's entry of `features` in info.json. LeRobot gives a scalar the shape [1]."""
    shape = list(values.shape[1:]) if values.ndim > 1 else [1]
    return {"dtype": values.dtype.name, "shape": shape, "names": None}


def _dataset_info(robot_type: str, total_frames: int, features: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "codebase_version": "v3.0",
        "robot_type": robot_type,
        "total_episodes": EPISODES,
        "total_frames": total_frames,
        "total_tasks": 1,
        "chunks_size": 1000,
        "fps": FPS,
        "splits": {"train": f"0:{EPISODES}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": None,
        "features": features,
    }


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.array(values)


def _write_table(file: Location, table: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer)
    file.write_bytes(buffer.getvalue().to_pybytes())
