"""`report.html`."""

import json
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from tests.support import datasets, toys
from tests.support.jobs import lines, run_engine, table_job

ROBOTS = ["<script>alert(1)</script>", "../up/é $x^$", '"><img src=x>']


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def report(folder):
    result = CliRunner().invoke(main, ["report", str(folder)], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (0, f"{folder}/report.html\n")
    return Page(folder / "report.html")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text("{}")
    return tmp_path / "run"


def test_names_stay_text_in_a_self_contained_page_of_a_run_in_progress(tmp_path, run):
    path = datasets.table(tmp_path / "t.parquet", codes={7: toys.NAN_LOSS}, embodiment=ROBOTS * 32)
    job = table_job(path, {"data.sources.0.name": "<b>", "data.validation": 0, "train.epochs": 3})
    run_engine(job, run)
    (run / "config.yaml").write_text(dump_job(job))
    page = report(run)
    assert all(name in page.text and f"train_stats_loss/{name}" in lines(run / "metrics.jsonl")[0] for name in ROBOTS)
    assert not page.tags & {"script", "b", "link"}
    assert len(page.links) == 4 and all(link.startswith("data:image/svg+xml;") for link in page.links)
    assert "The run has taken 18 steps, with 3 samples dropped, no steps skipped and no restarts." in page.text
    assert "<b>, row 7nonfinite_loss3" in page.text and "name: <b>" in page.text and "OFU was not measured" in page.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "runs", "t.parquet"]


def test_a_run_that_failed_before_its_first_step(run):
    summary = dict.fromkeys(["steps", "samples_dropped", "steps_skipped", "restarts"], 0)
    summary |= {"status": "failed", "error": "in <module>", "best/val_loss": None, "goodput": None}
    (run / "summary.json").write_text(json.dumps(summary))
    assert "The run failed after no steps" in report(run).text and "in <module>" in report(run).text


def test_a_folder_that_is_no_run(tmp_path):
    result = CliRunner().invoke(main, ["report", str(tmp_path)])
    assert result.exit_code == 2 and "not a run's folder" in result.stderr
