"""Whole runs that are scored in closed loop. The scorer plays its tasks in this process, in place of Ray's."""

import base64
import io
import json
import re
import shutil

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import raytrain_app
from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from raytrain_app.engine.trainer_io import Signals
from raytrain_app.job.resolver import resolve
from raytrain_app.sim.episodes import play
from raytrain_app.sim.results import Episode
from raytrain_app.sim.scorer import Scorer, ScorerIO
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.utils.storage import Location
from tests.support import envs
from tests.support.jobs import exported, lines, policy_job, run_engine

pytestmark = pytest.mark.slow
EPISODES = 10
SEEDS = range(100_000, 100_000 + EPISODES)
NARROW = 0.04
STEPS = [6, 12, 18, 20]
JOB = {
    "train.steps": 20,
    "train.batch_size": 32,
    "train.validate_every": 10,
    "optim.lr": 0.01,
    "evaluate.every": 6,
    "evaluate.envs": [{"use": envs.USE, "episodes": EPISODES, "args": {"tolerance": NARROW}}],
    "checkpoint.monitor": "sim/success",
    "checkpoint.mode": "max",
}


class Run:
    """Stands in for the driver. With `rates`, each step gets that many successes, and no episode is played."""

    def __init__(self, folder, demonstrations, overrides=None, rates=None):
        self.folder = folder
        self.job = policy_job(demonstrations, **(JOB | (overrides or {})))
        self.resolved = resolve(self.job)
        self.rates = rates
        self.warnings = []
        self.scored_weights = {}
        self.before_returning = lambda: None

    def train(self, world_size=1, stop_at=None, **options):
        def prepare(trainer, trainer_io, rank):
            trainer_io.poll_signals = lambda: Signals(save=False, stop=trainer.state.step + 1 == stop_at)

        run_engine(self.job, self.folder, world_size, prepare, **options)
        return self

    def scorer(self):
        def log(rows):
            publisher = Publisher(self.folder, self.resolved.metric_schema(), lambda row: None)
            publisher.record_scores(rows)
            publisher.publish()

        scorer_io = ScorerIO(play=self._play, log=log, info=lambda text: None, warn=self.warnings.append)
        return Scorer(Location.of(self.folder), self.resolved.environments(), self.job.checkpoint, scorer_io)

    def _play(self, export, tasks):
        step = json.loads((export / "meta.json").read_bytes())["step"]
        self.scored_weights[step] = exported(self.folder, export.name)
        if self.rates is None:
            trained = raytrain_app.load(str(export))
            results = [play(trained, task) for task in tasks]
        else:
            results = [[Episode(seed, seed in SEEDS[: self.rates[step]]) for seed in task.seeds] for task in tasks]
        self.before_returning()
        return results

    def logged(self, key="sim/success"):
        return {row["global_step"]: row[key] for row in lines(self.folder / "metrics.jsonl") if key in row}

    def best_step(self):
        """Also checks that best/ holds the weights that were scored."""
        step = raytrain_app.load(self.folder).meta["step"]
        torch.testing.assert_close(exported(self.folder, "best"), self.scored_weights[step], rtol=0, atol=0)
        return step

    def snapshot_steps(self):
        return sorted(int(path.name.rpartition("-")[2]) for path in self.folder.glob(".*sim-*"))


@pytest.fixture(scope="module")
def clean(tmp_path_factory, demonstrations):
    run = Run(tmp_path_factory.mktemp("clean") / "run", demonstrations).train()
    run.by_hand = {
        step: envs.successes_by_hand(raytrain_app.load(run.folder / f".sim-{step:08d}"), SEEDS, tolerance=NARROW)
        for step in STEPS
    }
    run.scores = run.scorer().finish()
    return run


def test_each_step_gets_its_own_score_in_its_own_row_and_the_best_becomes_best(clean):
    expected = {step: sum(outcomes) / EPISODES for step, outcomes in clean.by_hand.items()}
    assert len(set(expected.values())) > 1
    assert clean.logged() == clean.logged("sim_success/Slider") == expected
    assert [row["global_step"] for row in lines(clean.folder / "metrics.jsonl")] == [6, 10, 12, 18, 20]
    best_step = max(reversed(STEPS), key=expected.get)
    assert clean.best_step() == best_step
    assert clean.logged("best/sim_success")[20] == clean.scores["Slider"].success == expected[best_step]
    assert raytrain_app.load(clean.folder).meta["val/loss"] == clean.logged("val/loss")[best_step]
    assert (clean.snapshot_steps(), clean.warnings) == ([], [])


@pytest.mark.parametrize("shard", ["none", "full"])
def test_faults_a_resume_and_another_worker_count_change_neither_the_scores_nor_best(
    clean, demonstrations, tmp_path, shard
):
    faults = [{"kind": "oom", "step": 6}, {"kind": "kill", "step": 14, "rank": 1}]
    overrides = {"scaling.shard": shard, "checkpoint.every": 8, "guard.faults": faults}
    run = Run(tmp_path / "run", demonstrations, overrides).train(world_size=2, may_fail=True)
    run.scorer().catch_up()
    assert list(run.scored_weights) == [6, 12]
    run.train().scorer().finish()
    assert run.logged() == clean.logged()
    assert run.best_step() == clean.best_step()


def test_scoring_changes_no_weight_of_a_run_that_drops_a_nan(demonstrations, tmp_path):
    faults = {"guard.faults": [{"kind": "nonfinite_input", "step": 6, "samples": 1}], "train.steps": 8}
    scored = Run(tmp_path / "scored", demonstrations, faults, rates={6: 2, 8: 1}).train()
    scored.scorer().finish()
    assert scored.best_step() == 6
    assert scored.logged("guard/samples_dropped")[6] == 1
    run_engine(policy_job(demonstrations, train__batch_size=32, optim__lr=0.01, **faults), tmp_path / "plain")
    torch.testing.assert_close(exported(scored.folder), exported(tmp_path / "plain"), rtol=0, atol=0)


def undo_last_checkpoint(folder):
    shutil.rmtree(max((folder / "checkpoints").glob("step-*")))


def test_a_step_that_is_undone_gives_best_back_to_the_one_before(demonstrations, tmp_path):
    overrides = {"checkpoint.every": 8, "evaluate.every": 3}
    first = Run(tmp_path / "run", demonstrations, overrides, rates={3: 4, 6: 5, 9: 2, 12: 9}).train(stop_at=13)
    first.scorer().catch_up()
    assert (first.best_step(), first.snapshot_steps()) == (12, [6, 12])
    undo_last_checkpoint(first.folder)

    second = Run(first.folder, demonstrations, overrides | {"evaluate.every": 10}, rates={10: 1, 20: 3}).train()
    second.scored_weights[6] = first.scored_weights[6]
    second.scorer().finish()
    assert second.logged() == {3: 0.4, 6: 0.5, 10: 0.1, 20: 0.3}
    assert second.best_step() == 6


def test_a_score_that_arrives_after_its_step_was_undone_is_not_kept(demonstrations, tmp_path):
    overrides = {"checkpoint.every": 8, "evaluate.every": 10}
    run = Run(tmp_path / "run", demonstrations, overrides, rates={10: 9}).train(stop_at=11)
    undo_last_checkpoint(run.folder)

    def resume_with_another_rate():
        run.before_returning = lambda: None
        run.rates = {10: 2, 20: 1}
        Run(run.folder, demonstrations, overrides | {"optim.lr": 0.001}).train()

    run.before_returning = resume_with_another_rate
    run.scorer().finish()
    assert run.logged() == {10: 0.2, 20: 0.1}
    assert run.best_step() == 10


def test_a_finished_run_that_goes_on_keeps_its_best_through_an_undone_better_one(demonstrations, tmp_path):
    rates = {6: 5, 8: 1, 12: 9}
    first = Run(tmp_path / "run", demonstrations, {"train.steps": 8}, rates).train()
    first.scorer().finish()
    longer = Run(first.folder, demonstrations, rates=rates).train(stop_at=13)
    longer.scored_weights = first.scored_weights
    longer.scorer().catch_up()
    assert longer.best_step() == 12
    undo_last_checkpoint(longer.folder)
    longer.rates = {12: 0, 18: 0, 20: 0}
    longer.train().scorer().finish()
    assert longer.best_step() == 6


def test_a_best_that_validation_chose_is_scored_beside_the_last_step(demonstrations, tmp_path):
    # With the wrong mode, the first validation has the best loss.
    overrides = {"checkpoint.monitor": "val/loss", "evaluate.every": None, "train.validate_every": 5}
    run = Run(tmp_path / "run", demonstrations, overrides, rates={5: 3, 20: 7}).train()
    assert run.snapshot_steps() == []
    assert run.scorer().finish()["Slider"].success == 0.3
    assert (run.logged(), run.best_step()) == ({20: 0.7}, 5)


def test_eval_repeats_the_runs_score_and_the_report_shows_its_episodes(clean):
    def run_eval(*overrides):
        return CliRunner().invoke(main, ["eval", str(clean.folder), *overrides], catch_exceptions=False).output

    def write_job(**args):
        env = clean.job.evaluate.envs[0].model_dump()
        job = clean.resolved.stored_config.model_dump(mode="json")
        job["evaluate"]["envs"] = [env | {"args": env["args"] | args}]
        (clean.folder / "config.yaml").write_text(dump_job(type(clean.job).model_validate(job)))

    (clean.folder / "run.json").write_text("{}")
    expected = [seed for seed, outcome in zip(SEEDS, clean.by_hand[clean.best_step()], strict=True) if outcome]
    write_job()
    assert re.search(rf"Slider +{len(expected) / EPISODES:.1%} +[\d.]+% to", run_eval())
    entry = json.loads((clean.folder / "eval.json").read_text())["closed_loop"]["Slider"]
    assert entry["successful_seeds"] == expected
    page = (clean.folder / "report.html").read_text()
    assert "Closed-loop success" in page
    clips = re.findall(r'data:image/webp;base64,([^"]+)', page)
    assert max(Image.open(io.BytesIO(base64.b64decode(clip))).n_frames for clip in clips) > 1

    write_job(form="blind")
    assert "The report lacks episodes of Slider" in run_eval()
    entry = json.loads((clean.folder / "eval.json").read_text())["closed_loop"]["Slider"]
    assert (entry["successful_seeds"], entry["clips"]) == (expected, [])
