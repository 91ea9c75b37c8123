"""Running a sweep whose trials have all ended shows its results, and needs no cluster."""

from pathlib import Path

import yaml
from PIL import Image

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.prepare import run_in_process
from raytrain_app.sweeps.file import read_sweep
from raytrain_app.sweeps.preflight import Preflight
from raytrain_app.sweeps.search import propose
from raytrain_app.sweeps.trial_log import TrialLog
from raytrain_app.telemetry import jsonl
from raytrain_app.utils.storage import Location
from tests.support.jobs import lines

FOLDER = Path("runs/s")


def write_ended_trials(outcomes):
    """Fills the folder of sweep.yaml as if its trials had ended. Each outcome is a status and a metric."""
    parsed = read_sweep("sweep.yaml", overrides={})
    preflight = Preflight(parsed.sweep, parsed.job)
    trial_log = TrialLog(Location.of(FOLDER))
    trial_log.write_start(preflight.prepare(run_in_process))
    for index, (status, metric) in enumerate(outcomes):
        record = trial_log.add(propose(preflight.sweep, index, earlier_trials=[]))
        record.status = status
        record.metric = metric
        record.steps = 20
        record.error = "it blew up"
        (FOLDER / record.trial).mkdir()
        jsonl.append(FOLDER / record.trial / "metrics.jsonl", [{"global_step": 9, "val/loss": 2.0}])
    trial_log.save()


def test_a_finished_sweep_only_shows_its_result_and_a_changed_one_is_refused(write_sweep, raytrain_sweep):
    text = "space:\n  optim.clip_norm: {grid: [no, 1e-1]}\n  wandb.project: {grid: [$\\bad$, '010']}"
    write_sweep(text)
    write_ended_trials([("diverged", None), ("finished", 0.5), ("stopped", 0.1), ("finished", 0.3)])

    result = raytrain_sweep(text, "scaling.workers=3")
    assert result.exit_code == 0
    leaderboard_rows = result.stdout.splitlines()[1:5]
    assert [row.split()[0] for row in leaderboard_rows] == ["trial-004", "trial-002", "trial-003", "trial-001"]
    first_trial = lines(FOLDER / "trials.jsonl")[0]
    assert first_trial["params"] == {"optim.clip_norm": None, "wandb.project": "$\\bad$"}
    best = read_job(FOLDER / "best.yaml")
    assert best.optim.clip_norm == 0.1
    assert best.wandb.project == "010"
    assert "name" not in yaml.safe_load((FOLDER / "best.yaml").read_text())["run"]
    assert Image.open(FOLDER / "sweep.png").width > 1000

    refused = raytrain_sweep(f"mode: max\n{text}", "train.steps=30")
    assert refused.exit_code == 2
    assert "mode: was min, now max" in refused.stderr
    assert "was 20, now 30" in refused.stderr


def test_a_sweep_with_no_finished_trial_fails(write_sweep, raytrain_sweep):
    text = "samples: 1\nspace: {optim.lr: {loguniform: [1e-4, 1e-1]}}"
    write_sweep(text)
    write_ended_trials([("diverged", None)])

    result = raytrain_sweep(text)
    assert result.exit_code == 1
    assert result.stderr == "Error: No trial finished. trial-001 diverged: it blew up\n"
    assert not (FOLDER / "best.yaml").exists()
