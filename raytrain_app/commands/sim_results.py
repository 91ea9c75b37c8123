"""Adds a policy's closed-loop scores to `eval.json`, and tries a policy in its simulators for `check`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain_app.config.schema import replace_keys
from raytrain_app.demo import closed_loop
from raytrain_app.inference import load
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.redaction import redact
from raytrain_app.sim.clips import film
from raytrain_app.sim.episodes import play
from raytrain_app.sim.plan import EnvPlan, EpisodeTask
from raytrain_app.sim.results import Score, metric_row
from raytrain_app.utils.storage import Location

_TRIAL_STEPS = 2


def with_closed_loop(
    results: dict[str, Any], plans: Sequence[EnvPlan], scores: Mapping[str, Score], *, films: bool
) -> dict[str, Any]:
    """With `films`, the result also has episodes for the report to show."""
    if not scores:
        return results
    clip_notes: list[str] = []
    # The report draws the demo's arms itself.
    filmed_plans = [plan for plan in plans if films and not _is_demo(plan)]
    clips = film(filmed_plans, scores, on_problem=lambda text: clip_notes.append(redact(text)))
    entries = {}
    for plan in plans:
        score = scores[plan.name]
        entries[plan.name] = {
            "embodiment": plan.embodiment,
            "success": score.success,
            "interval": None if score.success is None else list(score.interval),
            # This is the number of episodes.
            "goals": len(score.episodes),
            "successful_seeds": [episode.seed for episode in score.episodes if episode.success],
            "failed": [{"seed": episode.seed, "error": episode.error} for episode in score.failed],
            "reaches": _reaches(plan, score) if _is_demo(plan) else [],
            "clips": clips.get(plan.name, []),
        }
    metrics = results["metrics"] | metric_row(scores)
    return results | {"metrics": metrics, "closed_loop": entries, "clip_notes": clip_notes}


def try_policy(job: ResolvedJob, run: Location, on_progress: Callable[[], None]) -> str | None:
    """Lets the run's policy take a few steps in each environment. Returns a warning if that fails."""
    plans = job.environments()
    if not plans:
        return None
    trained = load(str(run))
    # Tasks of one simulator and one robot differ only in what the trial before training has already tried.
    for plan in {(plan.settings.use, plan.embodiment): plan for plan in plans}.values():
        brief_plan = replace(plan, settings=replace_keys(plan.settings, {"max_steps": _TRIAL_STEPS}))
        (episode,) = play(trained, EpisodeTask(brief_plan, plan.seeds[:1]), on_progress)
        if episode.error:
            return f"{plan.key} ({plan.name}): An episode with the policy failed. {episode.error}"
    return None


def _is_demo(plan: EnvPlan) -> bool:
    return plan.settings.use == closed_loop.REFERENCE


def _reaches(plan: EnvPlan, score: Score) -> list[dict[str, Any]]:
    recorded = [episode for episode in score.episodes if episode.actions]
    return [
        closed_loop.replay_reach(closed_loop.ArmEnv(**plan.settings.args), episode.seed, episode.actions or [])
        for episode in recorded
    ]
