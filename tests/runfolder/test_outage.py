"""A run's folder while its storage fails, and after a writer has been killed."""

import io
import json
import queue
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from raytrain_app.errors import JobError, RunFailed
from raytrain_app.export import holds_export, write_export
from raytrain_app.runfolder import lock
from raytrain_app.runfolder.leftovers import sweep_run_folder
from raytrain_app.runfolder.mirror import BackgroundUpload, LocalMirror
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.runtime.driver.ending import RunEnding
from raytrain_app.runtime.driver.signals import SignalState
from raytrain_app.runtime.driver.storage_wait import StorageWait
from raytrain_app.runtime.monitor.actor import FinalState
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.progress import Progress
from raytrain_app.utils import storage
from raytrain_app.utils.outage import wait_for_storage
from raytrain_app.utils.storage import Location
from tests.runfolder.test_record import open_run
from tests.support import datasets


def test_a_copy_whose_parts_are_refused_is_an_error_and_stores_nothing(s3, tmp_path):
    (tmp_path / "large").write_bytes(bytes(11 << 20))
    s3.fail_with = lambda request: 403 if "partNumber" in request["QUERY_STRING"] else None
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        Location.of(tmp_path / "large").copy_to(Location.of(s3("run/large")))
    assert not s3.keys("run")


def test_an_export_is_replaced_without_a_copy_on_the_server(s3):
    # AWS refuses such a copy above 5 GiB.
    s3.fail_with = lambda request: 400 if "HTTP_X_AMZ_COPY_SOURCE" in request else None
    folder = Location.of(s3("run/best"))
    required = {"task": {}, "data": {}, "model": {}, "seed": 0}
    for step in (1, 2):
        write_export(folder, {"model": {"weight": torch.full([2], step)}}, required | {"step": step})
    assert holds_export(folder, {"step": 2})
    assert s3.keys("run") == ["run/best/meta.json", "run/best/model.safetensors"]


def test_the_lease_and_the_metrics_outlast_an_outage(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_S", 0.05)
    folder = Location.of(s3("run"))
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    upload = BackgroundUpload(LocalMirror(folder, tmp_path), ["metrics.jsonl"], lambda error: None)
    renewals = queue.SimpleQueue()
    with lock.lock_folder(folder, renewals.put) as taken_over:
        s3.refuse_uploads = True
        upload.start(5)
        assert not upload.finish()
        assert upload.last_position is None
        while renewals.get(timeout=20) is None:
            pass

        s3.refuse_uploads = False
        while renewals.get(timeout=20) is not None:
            pass
        upload.start(5)
        assert upload.finish()
        assert upload.last_position == 5
        assert not taken_over.is_set()
    assert s3.keys("run") == ["run/metrics.jsonl"]


def test_a_client_that_cannot_be_made_in_an_outage_is_waited_for(monkeypatch):
    errors = [OSError("the bucket's region is unknown")] * 2
    filesystem = SimpleNamespace(type_name="other")

    def from_uri(uri):
        if errors:
            raise errors.pop()
        return filesystem, ""

    monkeypatch.setattr(storage, "fs", SimpleNamespace(FileSystem=SimpleNamespace(from_uri=from_uri)))
    folder = Location.of("stand-in://bucket/run")
    with pytest.raises(JobError, match="region is unknown"):
        _ = folder.filesystem
    assert wait_for_storage(lambda: folder.filesystem, timeout_s=10) is filesystem


def test_a_killed_writers_files_are_deleted_and_a_live_writers_are_not(tmp_path):
    script = (
        "import pathlib, sys\n"
        "from raytrain_app.utils.partial_files import open_atomically\n"
        "with open_atomically(pathlib.Path(sys.argv[1])) as file:\n"
        "    file.write(b'half'); file.flush(); print(flush=True); input()\n"
    )
    (tmp_path / "checkpoints/step-000000000003-killed").mkdir(parents=True)
    (tmp_path / ".best.new").mkdir()
    command = [sys.executable, "-c", script, tmp_path / "summary.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        sweep_run_folder(Location.of(tmp_path))
        assert len(list(tmp_path.glob("*.partial"))) == 1
        writer.kill()
    sweep_run_folder(Location.of(tmp_path))
    assert list(tmp_path.rglob("*")) == [tmp_path / "checkpoints"]


def test_a_driver_that_gives_up_keeps_its_summary_and_is_not_taken_for_dead(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = open_run(datasets.table(tmp_path / "t.parquet"))
    run.record.write_start(run.resolved.stored_config, run.identity, run.resolved.mixture.spec)
    folder = Location.of(tmp_path / "run")
    assert RunRecord(folder).driver_crashed
    assert RunRecord(folder).crash_detail == "the driver died"

    (tmp_path / "run").rename(tmp_path / "unmounted")
    console = Console(io.StringIO())
    monitor = SimpleNamespace(
        current_outage=lambda: None,
        write_metrics=lambda: None,
        finish=lambda status: FinalState(Progress(), messages=[], wandb_url=None, is_stored=True),
    )
    ending = RunEnding(
        job=run.resolved,
        record=run.record,
        mirror=LocalMirror(folder, tmp_path / "run"),
        monitor=monitor,
        storage=StorageWait(0.1, console, SignalState()),
        console=console,
        signals=SignalState(),
        earlier_attempt_id="",
    )
    with pytest.raises(RunFailed, match=r"Cannot store summary.json .* unmounted.*run.storage_timeout_s"):
        ending.finish("finished")
    (kept,) = (tmp_path / "cache").rglob("*-summary.json")
    assert str(kept) in console.stream.getvalue()
    assert json.loads(kept.read_text())["status"] == "failed"

    (tmp_path / "unmounted").rename(tmp_path / "run")
    rerun = RunRecord(folder)
    assert not rerun.driver_crashed
    assert "unmounted" in rerun.earlier_storage_error
    rerun.write_summary({"status": "finished", "steps": 20})
    assert not kept.exists()
