"""A policy is exported for the LeRobot plugin without LeRobot. tests/lerobot has LeRobot open the result."""

import io
import json
import shutil
import sys

import numpy as np
import pytest

import raytrain_app
from raytrain_app.commands.export.command import export
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console
from tests.support import datasets
from tests.support.jobs import policy_job, run_engine


def test_the_folder_holds_the_whole_model_for_one_robot(tmp_path):
    roots = [datasets.lerobot(tmp_path / name, robot=name, state=width) for name, width in (("a", 3), ("b", 5))]
    run = tmp_path / "run"
    run_engine(policy_job(*roots, train__steps=2, finetune__freeze=["*.bias"]), run)
    console = Console(io.StringIO())
    with pytest.raises(JobError, match="Add --embodiment with one of: a, b"):
        export(str(run), str(tmp_path / "out"), console=console)
    export(str(run), str(tmp_path / "out"), embodiment="b", console=console)

    inputs = {"embodiment": "b", "state": np.full(5, 100), "seed": 0}
    expected = raytrain_app.load(run).predict(**inputs)
    shutil.rmtree(run)
    np.testing.assert_array_equal(raytrain_app.load(tmp_path / "out/raytrain").predict(**inputs), expected)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["input_features"] == {"observation.state": {"type": "STATE", "shape": [5]}}


def test_a_lerobot_job_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot.policies", None)
    with pytest.raises(JobError, match=r"pip install 'raytrain-app\[lerobot\]'"):
        resolve(policy_job(datasets.lerobot(tmp_path / "bot"), task={"use": "lerobot", "policy": "act"}))
