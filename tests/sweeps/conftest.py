import pytest
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from tests.support import datasets
from tests.support.jobs import table_job


@pytest.fixture
def write_sweep(tmp_path, monkeypatch):
    """A function that writes sweep.yaml, for a sweep called `s` of a small table job, in the current folder."""
    monkeypatch.chdir(tmp_path)
    job = table_job(datasets.table(tmp_path / "t.parquet"))
    (tmp_path / "job.yaml").write_text(dump_job(job))

    def write(text):
        (tmp_path / "sweep.yaml").write_text(f"job: job.yaml\nname: s\n{text}\n")

    return write


@pytest.fixture
def raytrain_sweep(write_sweep, monkeypatch):
    """A function that writes a sweep file and runs `raytrain sweep` on it. The test fails if that starts Ray."""
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("a cluster was started"))

    def run(text, *overrides):
        write_sweep(text)
        return CliRunner().invoke(main, ["sweep", "sweep.yaml", *overrides], catch_exceptions=False)

    return run
