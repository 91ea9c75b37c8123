"""Small synthetic datasets, written without the product's code."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def frames(episode, length, state=3, action=2):
    """Every value says where it came from: 100 x episode + frame, and a tenth for each dimension."""
    base = 100.0 * episode + np.arange(length)[:, None]
    return {
        "observation.state": (base + np.arange(state) / 10).tolist(),
        "action": (-base - np.arange(action) / 10).tolist(),
        "episode_index": [episode] * length,
        "frame_index": list(range(length)),
    }


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def episode_file(root, number):
    return root / f"data/chunk-{number // 2:03d}/episode_{number:06d}.parquet"


def lerobot(root, lengths=(5, 7, 4), version="v2.1", robot="bot", change=lambda columns: columns, **widths):
    """Two episodes to a chunk, or in v3.0 to a file. The totals in info.json are wrong, as they often are."""
    episodes = [change(frames(number, length, **widths)) for number, length in enumerate(lengths)]
    records = [{"episode_index": number, "length": length} for number, length in enumerate(lengths)]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        template = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        for first in range(0, len(lengths), 2):
            joined = pa.concat_tables(map(pa.table, episodes[first : first + 2]))
            write_parquet(root / template.format(chunk_index=0, file_index=first // 2), joined)
        rows = [each | {"data/chunk_index": 0, "data/file_index": each["episode_index"] // 2} for each in records]
        write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))
    else:
        template = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        for number, columns in enumerate(episodes):
            write_parquet(episode_file(root, number), columns)
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    info = {"codebase_version": version, "robot_type": robot, "chunks_size": 2, "data_path": template}
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 99, "total_frames": 1, "fps": 10}))
    return root


def table(path, rows=96, codes=None, **extra):
    """For `toys.TableNet`: the first feature is a fault code, set by `codes` from row numbers."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 5))
    target = np.tanh(x[:, 1:3]) + 0.5 * x[:, 3:]
    x[:, 0] = 0
    for row, code in (codes or {}).items():
        x[row, 0] = code
        x[row, 2] = np.nan if code == 1 else x[row, 2]
    return write_parquet(path, {"x": x.tolist(), "target": target.tolist(), **extra})
