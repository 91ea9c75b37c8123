"""Small synthetic datasets, written without the product's code."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# A folder holds this many episodes before v3.0, and a file holds this many in v3.0.
_EPISODES_PER_GROUP = 2
_V2_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V3_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_NAN_INPUT_CODE = 1


def frames(episode, length, state=3, action=2):
    """Returns one episode's columns. `state` and `action` are the widths of those vectors.

    Every value says where it came from. A state is 100 x episode + frame, plus a tenth for each dimension, and an
    action is the negative of that.
    """
    frame_numbers = 100.0 * episode + np.arange(length)[:, None]
    return {
        "observation.state": (frame_numbers + np.arange(state) / 10).tolist(),
        "action": (-frame_numbers - np.arange(action) / 10).tolist(),
        "episode_index": [episode] * length,
        "frame_index": list(range(length)),
    }


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def episode_file(root, number):
    """Returns the path of an episode's file in a v2.0 or v2.1 dataset."""
    return root / _V2_DATA_PATH.format(episode_chunk=number // _EPISODES_PER_GROUP, episode_index=number)


def lerobot(root, lengths=(5, 7, 4), version="v2.1", robot="bot", change=lambda columns: columns, **widths):
    """Writes a LeRobot folder with episodes of these lengths. `change` may edit each episode's columns first."""
    episodes = [change(frames(number, length, **widths)) for number, length in enumerate(lengths)]
    records = [{"episode_index": number, "length": length} for number, length in enumerate(lengths)]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        _write_v3_episodes(root, episodes, records)
    else:
        _write_v2_episodes(root, episodes, records)
    info = {
        "codebase_version": version,
        "robot_type": robot,
        "chunks_size": _EPISODES_PER_GROUP,
        "data_path": _V3_DATA_PATH if version == "v3.0" else _V2_DATA_PATH,
        # These totals are wrong on purpose, as they often are in real datasets.
        "total_episodes": 99,
        "total_frames": 1,
        "fps": 10,
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _write_v2_episodes(root, episodes, records):
    for number, columns in enumerate(episodes):
        write_parquet(episode_file(root, number), columns)
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def _write_v3_episodes(root, episodes, records):
    for file_index, start in enumerate(range(0, len(episodes), _EPISODES_PER_GROUP)):
        tables = [pa.table(columns) for columns in episodes[start : start + _EPISODES_PER_GROUP]]
        write_parquet(root / _V3_DATA_PATH.format(chunk_index=0, file_index=file_index), pa.concat_tables(tables))
    rows = []
    for record in records:
        file_index = record["episode_index"] // _EPISODES_PER_GROUP
        rows.append(record | {"data/chunk_index": 0, "data/file_index": file_index})
    write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))


def table(path, rows=96, codes=None, **extra):
    """Writes a table for `toys.TableNet`, with any `extra` columns.

    The first feature is a fault code. `codes` gives it by row number, and it is 0 in every other row.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    target = np.tanh(x[:, 1:3]) + 0.5 * x[:, 3:]
    x[:, 0] = 0
    for row, code in (codes or {}).items():
        x[row, 0] = code
        if code == _NAN_INPUT_CODE:
            x[row, 2] = np.nan
    return write_parquet(path, {"x": x.tolist(), "target": target.tolist(), **extra})


def joint_paths(episodes=20, length=40, joints=4, seed=0):
    """Returns smooth joint angles as `[episodes, length + 1, joints]`. `[:, :-1]` are states and `[:, 1:]` actions."""
    rng = np.random.default_rng(seed)
    phases = rng.uniform(0, 2 * np.pi, (episodes, 1, joints))
    return rng.uniform(-1, 1, (episodes, 1, joints)) + 0.3 * np.sin(np.arange(length + 1)[:, None] / 6 + phases)


def recorded_robot(root, states, actions, state_names=None, action_names=None, texts=None, robot="bot"):
    """Writes a LeRobot folder from `[episodes, length, width]` arrays. The episodes take the `texts` in turn."""

    def replace_columns(columns):
        episode = columns["episode_index"][0]
        vectors = {"observation.state": states[episode].tolist(), "action": actions[episode].tolist()}
        return columns | vectors | {"task_index": [episode % len(texts or [""])] * states.shape[1]}

    lerobot(root, lengths=[states.shape[1]] * len(states), version="v3.0", robot=robot, change=replace_columns)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] = {"observation.state": {"names": state_names}, "action": {"names": action_names}}
    (root / "meta/info.json").write_text(json.dumps(info))
    if texts:
        write_parquet(root / "meta/tasks.parquet", {"task_index": list(range(len(texts))), "task": texts})
    return root
