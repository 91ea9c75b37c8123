"""Without an optional library, a job or a run that needs it is refused with the command that installs it."""

import sys
from pathlib import Path

import pytest

from raytrain_app.config.jobfile import read_job
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve

JOBS = Path(__file__).parents[1] / "jobs"


@pytest.mark.parametrize(
    ("library", "task", "finetune"),
    [
        ("transformers", {"use": "supervised", "loss": "cross_entropy", "model": "facebook/dinov2-small"}, {}),
        ("peft", {"use": "supervised"}, {"lora": {"target_modules": "all-linear"}}),
    ],
)
def test_a_job_names_what_to_install(tmp_path, monkeypatch, library, task, finetune):
    monkeypatch.setitem(sys.modules, library, None)
    overrides = {"task": task, "finetune": finetune, "run.storage": str(tmp_path), "data.cache": str(tmp_path)}
    with pytest.raises(JobError, match=f"Run `pip install {library}`"):
        resolve(read_job(JOBS / "supervised.yaml", overrides))
