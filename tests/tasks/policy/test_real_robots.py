"""One policy on the public datasets of four robots."""

import pytest

from raytrain_app.config.jobfile import read_job
from tests.support.jobs import lines, run_engine

pytestmark = pytest.mark.slow
PERCENTAGES = {"g1_inspire": 40, "dobot_cr5": 30, "gr1_arms": 20, "koch_screwdriver": 10}


def test_four_real_robots_train_together(robots, tmp_path):
    sources = [{"path": robots / name, "embodiment": name, "weight": weight} for name, weight in PERCENTAGES.items()]
    job = {
        "run": {"storage": tmp_path / "runs"},
        "task": {"use": "policy"},
        "data": {"sources": sources},
        "train": {"steps": 300, "validate_every": 50},
    }
    run_engine(read_job(job), tmp_path / "run", world_size=2, deadline=240)

    first, *_, last = (row for row in lines(tmp_path / "run/metrics.jsonl") if "val/loss" in row)
    for name, percentage in PERCENTAGES.items():
        assert last[f"val_stats_loss/{name}"] < first[f"val_stats_loss/{name}"]
        assert last[f"train_stats_embodiment/{name}"] == pytest.approx(percentage, abs=1)
