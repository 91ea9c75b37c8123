"""Writes `v4/`, whose run has version 3 of a checkpoint and version 4 of `meta.json`.

Never record it again: it is worth having only because the release of those versions wrote it. The command was
`python -m tests.released.record_v4`.

Three ranks with a sharded optimiser trained the run. The limits on sizes were lowered, so its checkpoint has several
files for each rank, with whole tensors and ranges of rows, and its exports are split.
"""

import contextlib
import json
import shutil
from pathlib import Path

from tests.released import support
from tests.released.record_v3 import answers, resume
from tests.support import datasets
from tests.support.parts import save_in_parts

FIXTURES = Path(__file__).parent / "v4"
RUN = "sharded"
_RECORDED_IN = Path("/tmp/raytrain-v4")


def _lower_limits():
    save_in_parts(file_bytes=1000, export_file_bytes=500)


def _record():
    Path("data").mkdir()
    datasets.table(Path("data/table.parquet"), rows=48)
    job = {
        "run": {"name": RUN},
        "task": {"use": "supervised", "model_args": {"width": 8, "depth": 1}},
        "data": {"sources": [{"path": "data/table.parquet"}]},
        "train": {"steps": 4, "batch_size": 8, "log_every": 2},
        "optim": {"lr": 0.05},
        "scaling": {"shard": "optimizer"},
    }
    support.train_without_ray(job, {}, world_size=3, prepare=_lower_limits)
    shutil.rmtree("runs/.cache")
    shutil.copytree(_RECORDED_IN, FIXTURES)
    values = {"answers": answers(f"runs/{RUN}/final"), "resumed": resume(_RECORDED_IN, RUN)}
    (FIXTURES / "values.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    _RECORDED_IN.mkdir()
    with contextlib.chdir(_RECORDED_IN):
        _record()
    shutil.rmtree(_RECORDED_IN)
