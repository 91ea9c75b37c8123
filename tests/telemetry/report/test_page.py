"""Tests report.html, as `raytrain report` writes it."""

import json
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from raytrain_app.telemetry.progress import Progress
from tests.support import datasets, toys
from tests.support.jobs import lines, run_engine, table_job

# These names would be markup in HTML, in a path or in matplotlib, if they were not escaped.
EMBODIMENTS = ["<script>alert(1)</script>", "../up/é $x^$", '"><img src=x>']


class Page(HTMLParser):
    """The tags, the links and the text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def render_page(folder):
    result = CliRunner().invoke(main, ["report", str(folder)], catch_exceptions=False)
    assert result.exit_code == 0
    assert result.stdout == f"{folder}/report.html\n"
    return Page(folder / "report.html")


@pytest.fixture
def run_folder(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "run.json").write_text("{}")
    return folder


def test_a_run_in_progress_gets_a_self_contained_page_in_which_names_are_escaped(tmp_path, run_folder):
    table = datasets.table(tmp_path / "t.parquet", codes={7: toys.NAN_LOSS}, embodiment=EMBODIMENTS * 32)
    job = table_job(table, {"data.sources.0.name": "<b>", "data.validation": 0, "train.epochs": 3})
    run_engine(job, run_folder)
    (run_folder / "config.yaml").write_text(dump_job(job))

    page = render_page(run_folder)

    first_row = lines(run_folder / "metrics.jsonl")[0]
    for name in EMBODIMENTS:
        assert name in page.text
        assert f"train_stats_loss/{name}" in first_row
    assert not page.tags & {"script", "b", "link"}
    # There is one chart for the whole run, and one for each embodiment.
    assert len(page.links) == 4
    assert all(link.startswith("data:image/svg+xml;") for link in page.links)
    assert "The run has taken 18 steps, with 3 samples dropped, no steps skipped and no restarts." in page.text
    assert "<b>, row 7nonfinite_loss3" in page.text
    assert "name: <b>" in page.text
    assert "OFU was not measured" in page.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "runs", "t.parquet"]


def test_a_run_that_failed_before_its_first_step_shows_its_error(run_folder):
    summary = dict.fromkeys(["steps", "samples_dropped", "steps_skipped", "restarts"], 0)
    summary |= {"status": "failed", "error": "in <module>", "best/val_loss": None, "goodput": None}
    (run_folder / "summary.json").write_text(json.dumps(summary))
    page = render_page(run_folder)
    assert "The run failed after no steps" in page.text
    assert "in <module>" in page.text
    assert "Warnings" not in page.text


@pytest.mark.parametrize("status", ["running", "failed"])
def test_warnings_stand_first_and_are_escaped(run_folder, status):
    progress = Progress(job_warnings=["<script>x</script> has no\n effect\x1b."], run_warnings={"slow": "It is slow."})
    progress.save(run_folder)
    if status != "running":
        (run_folder / "summary.json").write_text(json.dumps(progress.summary(status)))
    page = render_page(run_folder)
    assert "script" not in page.tags
    in_order = ["Warnings", "<script>x</script> has no effect\\x1b.", "It is slow.", "Incidents"]
    assert sorted(in_order, key=page.text.index) == in_order


def test_a_folder_without_a_run_is_refused(tmp_path):
    result = CliRunner().invoke(main, ["report", str(tmp_path)])
    assert result.exit_code == 2
    assert "not a run's folder" in result.stderr
