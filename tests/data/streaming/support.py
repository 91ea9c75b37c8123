"""Shards whose rows hold their own numbers, written without the product's code."""

import io
import json
import os
import tarfile
from contextlib import suppress

import numpy as np

from tests.support import datasets
from tests.support.jobs import table_job

STREAMED = {"data.sources.0.cache": False}


def numbered_rows(first, count, width=2):
    """Row n has the target n, and n as its first feature. The other features do not compress."""
    x = np.random.default_rng(first).random((count, width), np.float32)
    x[:, 0] = np.arange(first, first + count)
    return [{"x": values, "target": float(values[0])} for values in x]


def write_shard(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        datasets.write_parquet(path, {name: [row[name] for row in rows] for name in rows[0]}, **options)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=np.ndarray.tolist) + "\n" for row in rows))
    else:
        with tarfile.open(path, "w") as archive:
            for number, row in enumerate(rows):
                for name, value in row.items():
                    content = io.BytesIO()
                    np.save(content, value)
                    member = tarfile.TarInfo(f"{path.stem}-{number}.{name}.npy")
                    member.size = content.tell()
                    archive.addfile(member, io.BytesIO(content.getvalue()))
    return path


def write_shards(folder, sizes, suffix=".parquet", width=2, **options):
    for number, size in enumerate(sizes):
        write_shard(folder / f"{number:04d}{suffix}", numbered_rows(sum(sizes[:number]), size, width), **options)
    return folder


def streamed_job(path, overrides=None):
    return table_job(path, STREAMED | {"task.model": None} | (overrides or {}))


def numbers(batch):
    return batch.inputs["target"].ravel().astype(int).tolist()


def bytes_on_disk(folder):
    """It allows for files that are deleted while it counts."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total
