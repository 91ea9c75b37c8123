"""A sweep that the release wrote still opens, ranks its trials and is known to be the same sweep."""

import pytest
from click.testing import CliRunner

from raytrain_app.cli import main
from tests.released import release
from tests.released.compare import assert_kept
from tests.released.release import FIXTURES, read_json, read_yaml, recorded

pytestmark = pytest.mark.slow


def test_a_finished_sweep_shows_its_result_again(copy, no_ray):
    folder, released = copy.root / "finished/sweep", FIXTURES / "finished/sweep"
    (folder / "best.yaml").unlink()
    output = release.raytrain(*copy.sweep_arguments("finished"))
    assert release.leaderboard(output) == recorded()["sweep"]["leaderboard"]
    assert [row[0] for row in release.leaderboard(output)] == ["trial-002", "trial-001"]
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "trials.jsonl").read_text() == (released / "trials.jsonl").read_text()
    assert_kept(read_json(released / "sweep.json"), read_json(folder / "sweep.json"))

    best = read_yaml(released / "best.yaml")
    best["run"]["storage"] = str(folder.parent)
    best["data"]["cache"] = str(copy.cache)
    best["data"]["sources"][0]["path"] = str(copy.root / "data/table.parquet")
    assert_kept(best, read_yaml(folder / "best.yaml"))


def test_an_interrupted_sweep_refuses_another_job(copy, no_ray):
    result = CliRunner().invoke(main, [*map(str, copy.sweep_arguments("interrupted")), "run.seed=1"])
    assert result.exit_code == 2
    changes = [line.strip() for line in result.output.splitlines() if ": was " in line]
    assert changes == ["run.seed: was 0, now 1"]
