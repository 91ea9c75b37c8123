"""A task's own layout, with the example in jobs/own_layout.py."""

import io
import json

import numpy as np
import pytest
import torch

import raytrain_app
from jobs import own_layout
from raytrain_app.commands.check import check
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console
from tests.data.formats.reading import job_for, read_all
from tests.support.jobs import SGD, lines, run_engine

FORECAST = {"use": "jobs.own_layout:Forecast"}
NAN_ROW = 3
SHORT_ROW = 5


def write_recordings(path):
    signals = [row["signal"].tolist() for row in own_layout.recordings(16)]
    signals[NAN_ROW] = [float("nan")] * 20
    signals[SHORT_ROW] = [1.0]
    path.write_text("\n".join(json.dumps({"volts": signal}) for signal in signals))
    return {"path": path, "columns": {"signal": "volts"}}


@pytest.mark.slow
def test_faults_and_a_resume_on_two_workers_give_a_plain_loops_weights(tmp_path):
    keys = SGD | {"train.epochs": None, "train.batch_size": 8, "train.ema_decay": None}
    keys |= {"guard.faults": [{"step": 2, "kind": "oom"}]}
    sources = [write_recordings(tmp_path / "t.jsonl")]
    job = job_for(tmp_path, sources, FORECAST, **keys | {"train.steps": 6})
    run_engine(job_for(tmp_path, sources, FORECAST, **keys | {"train.steps": 3}), tmp_path / "run")
    run_engine(job, tmp_path / "run", world_size=2)

    torch.manual_seed(0)
    model = own_layout.forecaster()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        sound = batch.take(np.flatnonzero(~np.isin(batch.tags["index"], (NAN_ROW, SHORT_ROW))))
        errors = model(torch.tensor(sound.inputs["past"])) - torch.tensor(sound.inputs["future"])
        optimizer.zero_grad()
        errors[torch.tensor(sound.masks["steps"])].square().mean().backward()
        optimizer.step()
    trained = raytrain_app.load(tmp_path / "run").model
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    kinds = {incident["kind"] for incident in lines(tmp_path / "run/incidents.jsonl")}
    assert kinds == {"nonfinite_input", "unreadable", "oom"}


def test_each_epoch_gives_new_windows_of_the_rows_and_validation_the_first(tmp_path):
    source = {"path": "jobs.own_layout:recordings", "args": {"rows": 6}}
    held_out = source | {"name": "val", "split": "validation"}
    reading = read_all(tmp_path, source, held_out, task=FORECAST, train__epochs=4)
    signals = [row["signal"].astype(np.float32) for row in own_layout.recordings(6)]
    np.testing.assert_array_equal(reading.held_out["past"], [signal[:8] for signal in signals])
    starts = []
    for signal, windows in zip(signals, reading.inputs["past"].reshape(6, 4, 8), strict=True):
        starts.append({signal.tobytes().index(window.tobytes()) for window in windows})
    assert sum(map(len, starts)) > 12


class Echo(raytrain_app.CustomLayout):
    columns = ("name", "blob", "about", "count")

    def sample(self, row, rng):
        values = [len(row["name"]), row["blob"][0], row["about"]["age"], row["count"]]
        return {"x": values[: 4 - (row["count"] == 0 and rng is None)]}, {"steps": [True]}


class EchoTask(own_layout.Forecast):
    @classmethod
    def layout(cls, settings):
        return Echo()


def test_text_bytes_and_objects_arrive_as_they_are_and_shapes_must_agree(tmp_path):
    row = {"name": "été", "blob": b"\xff", "about": {"age": 7}, "count": 2}
    task = {"use": f"{__name__}:EchoTask"}
    reading = read_all(tmp_path, "live:rows", task=task, datasets={"live:rows": [row]})
    assert reading.inputs["x"].tolist() == [[3, 255, 7, 2]]
    with pytest.raises(JobError, match=r"Echo\.sample gave x the shape \[3\], and \[4\]"):
        read_all(tmp_path, "live:rows", task=task, datasets={"live:rows": [row | {"count": 0}]})
    with pytest.raises(JobError, match=r"row 0: Echo\.sample raised KeyError.*'age'"):
        read_all(tmp_path, "live:rows", task=task, datasets={"live:rows": [row | {"about": {"size": 1}}]})


@pytest.mark.slow
def test_check_takes_a_step(tmp_path):
    output = io.StringIO()
    keys = {"data.validation": 0.1, "train.batch_size": 8}
    check(job_for(tmp_path, ["jobs.own_layout:recordings"], FORECAST, **keys), Console(output))
    assert "One step" in output.getvalue()
    assert "warning" not in output.getvalue()
