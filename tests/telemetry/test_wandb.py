"""The wandb sink on real wandb. These start no Ray, but they are too slow for `make quick`."""

import io
import json
import socket
import subprocess
import sys

import pytest
from PIL import Image

from raytrain_app.telemetry.wandb_sink import WandbRun, WandbSink
from tests.support.commands import wandb_records, wandb_rows
from tests.support.toys import make_job

pytestmark = pytest.mark.ray
KEY = "0123456789abcdef0123456789abcdef01234567"


def drive(folder):
    warnings, png = [], io.BytesIO()
    Image.new("RGB", (8, 4)).save(png, "PNG")
    sink = WandbSink(WandbRun.of(make_job(wandb={"mode": "online"}), "abc", 1.0), folder, warnings.append)
    sink.show(0, b"not a picture")  # one failing call must not cost the others
    for step in range(1, 4):
        sink.log({"global_step": step, "train_stats_loss/<script>/é": 1 / step})
    sink.show(3, png.getvalue())
    sink.tabulate(
        [{"step": 2, "rank": None, "kind": "oom", "action": "retried", "phase": "", "detail": "", "samples": []}]
    )
    sink.conclude({"status": "finished", "best/val_loss": 0.5})
    sink.close()
    print(json.dumps(warnings))


def test_an_unreachable_server_loses_nothing_and_the_key_is_in_no_file(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        code = f"import pathlib, sys, {__name__} as test; test.drive(pathlib.Path(sys.argv[1]))"
        result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, timeout=120)
    warning, failure = json.loads(result.stdout)
    assert "Logging offline" in warning and "wandb failed" in failure and KEY not in result.stdout + result.stderr
    (offline,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    *rows, picture = wandb_rows(offline)
    assert rows == [{"global_step": step, "train_stats_loss/<script>/é": 1 / step} for step in range(1, 4)]
    assert picture["samples/width"] == 8
    summary = {item.key or item.nested_key[0] for record in wandb_records(offline) for item in record.summary.update}
    assert {"incidents", "best/val_loss"} <= summary
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
