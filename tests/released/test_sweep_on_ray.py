"""The real command resumes a sweep that the release interrupted, and with it a run."""

import pytest

from tests.released import release
from tests.released.compare import TOLERANCE, assert_kept, assert_same_result
from tests.released.release import STOPPED_AT, read_yaml
from tests.support.commands import Command
from tests.support.jobs import lines

pytestmark = pytest.mark.ray


def test_an_interrupted_sweep_resumes_to_the_same_result(copy):
    folder, released = copy.root / "interrupted/sweep", copy.root / "finished/sweep"
    trials = lines(folder / "trials.jsonl")
    assert [(each["status"], each["steps"]) for each in trials][1:] == [("interrupted", STOPPED_AT)]
    first_trial = {path: path.stat().st_mtime_ns for path in (folder / "trial-001").rglob("*")}
    earlier_rows = (folder / "trial-002/metrics.jsonl").read_text()

    with Command(copy.root, *copy.sweep_arguments("interrupted")) as command:
        output = command.ends_with(0, deadline=280)

    assert {path: path.stat().st_mtime_ns for path in (folder / "trial-001").rglob("*")} == first_trial
    assert (folder / "trial-002/metrics.jsonl").read_text().startswith(earlier_rows), "The trial began again."
    assert_same_result(released / "trial-002", folder / "trial-002", TOLERANCE["supervised"])
    assert_kept(lines(released / "trials.jsonl"), lines(folder / "trials.jsonl"), TOLERANCE["supervised"])
    assert [row[0] for row in release.leaderboard(output)] == ["trial-002", "trial-001"]
    assert_kept(read_yaml(released / "best.yaml")["optim"], read_yaml(folder / "best.yaml")["optim"])
