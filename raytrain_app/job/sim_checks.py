"""Fills in and checks the `evaluate` section."""

from collections.abc import Iterator

from raytrain_app import demo
from raytrain_app.config.evaluate import Environment
from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.config.schema import replace_keys
from raytrain_app.core.contract import Task
from raytrain_app.core.notes import Note
from raytrain_app.core.selection import best_key
from raytrain_app.core.sim import SUCCESS_KEY, SUCCESS_PREFIX, is_success_key
from raytrain_app.core.spec import Chunks
from raytrain_app.demo import closed_loop
from raytrain_app.demo.dataset import CAMERA_SUFFIX
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.sim.results import METRIC_KEYS
from raytrain_app.sim.trial import try_environments


def with_environments(config: ResolvedConfig, task: Task) -> ResolvedConfig:
    """Gives each of the demo's arms its simulator, unless the job lists environments of its own."""
    can_act = isinstance(task.layout(task.settings), Chunks) and getattr(task, "acts", True)
    if config.evaluate.envs and not can_act:
        raise JobError(
            "evaluate.envs needs a robot policy that chooses actions, and this job's task is none. "
            "Remove the key, or check task.use and task.modes."
        )
    # A user's own task may read robot episodes, and yet have a `predict` that the controller cannot call.
    is_built_in = any(base.__module__.startswith("raytrain_app.tasks") for base in type(task).__mro__)
    if config.evaluate.envs or not can_act or not is_built_in:
        return config
    envs = {}
    for source in config.data.sources:
        # The simulator supplies only the default state column, and accepts only the default action column.
        if source.path.startswith(demo.PREFIX) and (source.state, source.action) == (["observation.state"], ["action"]):
            name = source.path.removeprefix(demo.PREFIX)
            envs[source.embodiment] = Environment(
                use=closed_loop.REFERENCE,
                args={"arm": name.removesuffix(CAMERA_SUFFIX), "sees_goal": not name.endswith(CAMERA_SUFFIX)},
                embodiment=source.embodiment,
                name=source.embodiment,
                episodes=closed_loop.EPISODES,
                batch_size=closed_loop.EPISODES,
                seed=0,
            )
    return replace_keys(config, {"evaluate.envs": list(envs.values())})


def check_environments(job: ResolvedJob) -> list[str]:
    """Tries the environments that the user has listed, and returns the warnings. Raises JobError for a misfit."""
    return try_environments(job.environments(), job.mixture.spec.robots) if job.stored_config.evaluate.envs else []


def check_evaluation(job: ResolvedJob) -> list[Note]:
    """Raises JobError for a job that cannot be scored as it asks."""
    _check_monitor(job)
    return [Note(text) for text in (*_idle_warnings(job.config), *check_environments(job))]


def sim_metrics(job: ResolvedJob) -> list[str]:
    """Returns the keys that closed-loop scores add to the run's last row."""
    plans = job.environments()
    if not plans:
        return []
    keys = [*METRIC_KEYS, *(SUCCESS_PREFIX + plan.name for plan in plans)]
    monitor = job.config.checkpoint.monitor
    return [*keys, best_key(monitor)] if is_success_key(monitor) else keys


def _check_monitor(job: ResolvedJob) -> None:
    monitor = job.config.checkpoint.monitor
    if not is_success_key(monitor):
        return
    keys = [SUCCESS_KEY, *(SUCCESS_PREFIX + plan.name for plan in job.environments())]
    if not job.config.evaluate.envs:
        raise JobError(f"checkpoint.monitor: there is no {monitor} without a simulator. Add one to evaluate.envs.")
    if monitor not in keys:
        raise JobError(f"checkpoint.monitor: no environment gives {monitor}. {suggest_nearest(monitor, keys)}")
    if job.config.train.early_stopping:
        raise JobError(
            f"train.early_stopping cannot go by {monitor}. Those scores arrive while training goes on, so the last "
            "step would depend on timing. Remove it, or monitor a validation metric."
        )


def _idle_warnings(config: ResolvedConfig) -> Iterator[str]:
    every = config.evaluate.every
    steps = config.train.steps
    if every and not config.evaluate.envs:
        yield "evaluate.every has no effect, because evaluate.envs is empty."
    elif every and every > steps:
        yield f"evaluate.every has no effect, because it is {every:,} and the run ends at step {steps:,}."
    if is_success_key(config.checkpoint.monitor) and (every or steps) >= steps:
        yield "Only the last step is scored, so checkpoint.monitor has nothing to choose between. Set evaluate.every."
    for position, env in enumerate(config.evaluate.envs):
        if env.batch_size > env.episodes:
            yield f"evaluate.envs.{position}.batch_size is {env.batch_size}, but it has {env.episodes} episodes."
