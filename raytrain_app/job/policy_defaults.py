"""The `policy` task's defaults for a new run. Weights that exist already keep the settings that they learnt with.

The defaults in `PolicySettings` are those of the first release, because a stored run that lacks a key used those. A new
run gets the values below written into its stored job.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from raytrain_app.config import yamltext
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.core.contract import Task
from raytrain_app.core.notes import Note
from raytrain_app.data.layouts.handler import LayoutHandler
from raytrain_app.data.mixture import Mixture
from raytrain_app.data.robot.needs_history import HISTORY, has_few_episodes, needs_history
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError, format_list
from raytrain_app.model_state.saved import open_saved
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.tasks.policy import PolicySettings, PolicyTask
from raytrain_app.utils.storage import Location

_KEYS = ("time_power", "loss_weighting", "sampling_steps", "history")
# With fewer sampling steps, some chunks end between two ways of doing a task, and hit the obstacle between them.
_FLOW_DEFAULTS = {"time_power": 3.0, "sampling_steps": 8}
_STEPS = 2000
_FIRST_STEPS = 1000
# A run's config.yaml has all of these keys, whichever release wrote it.
_STORED_KEYS = {
    *("model", "model_args", "horizon", "objective", "modes", "history", "image_size", "normalisation", "token"),
    *("context_dropout", "sampling_steps", "temperature", "scored_rows"),
}


def fill_in_policy_settings(job: Job, task_class: type[Task], settings: Any) -> bool:
    """Writes into `settings` what the job leaves out. Returns whether `task.history` is left for the data to decide."""
    if not isinstance(settings, PolicySettings):
        return False
    earlier_task = _stored_task(job) or _init_from_task(job)
    # A stored job trains the same model again, and a subclass of the task may build or call the model in another way.
    is_new = not earlier_task and not job.task.keys() >= _STORED_KEYS and task_class is PolicyTask
    values = {key: earlier_task[key] for key in _KEYS if key in earlier_task}
    if is_new and settings.objective == "flow":
        values |= _FLOW_DEFAULTS
        if settings.has_default_network:
            values["loss_weighting"] = "uncertainty"
    for key in values.keys() - job.task.keys():
        setattr(settings, key, values[key])
    # With a camera, the state is not all that the policy sees.
    has_cameras = any(source.cameras for source in job.data.sources)
    return is_new and settings.has_default_network and "history" not in job.task and not has_cameras


def with_policy_steps(job: Job, task_class: type[Task]) -> Job:
    """Returns the job with the length of a policy that starts from nothing, unless the job or its run has another."""
    if task_class is not PolicyTask or job.train.steps or job.train.epochs or job.run.init_from:
        return job
    if _stored_task(job):
        file = Location.of(job.run.storage) / str(job.run.name) / "config.yaml"
        # A fault in the run's folder is reported later.
        with suppress(OSError, ValueError, KeyError, TypeError):
            if int(yamltext.parse(file.read_bytes(), str(file))["train"]["steps"]) == _FIRST_STEPS:
                return job
    return replace_keys(job, {"train.steps": _STEPS})


def choose_history(sources: Sequence[PreparedSource], handler: LayoutHandler[Any]) -> tuple[int, list[Note]]:
    """Returns `task.history` for a new run on these sources, with a note if that is not 0."""

    def of_robot(name: str, among: Sequence[PreparedSource]) -> list[PreparedSource]:
        return [source for source in among if source.embodiment == name]

    embodiments = dict.fromkeys(source.embodiment for source in sources)
    names = [name for name in embodiments if has_few_episodes(of_robot(name, sources))]
    if names:
        mixture = Mixture(sources, handler, is_new_run=True)
        robots = mixture.spec.robots
        horizon = handler.layout.horizon
        names = [name for name in names if needs_history(robots[name], of_robot(name, mixture.sources), horizon)]
    if not names:
        return 0, []
    text = (
        f"task.history is {HISTORY}, because the episodes of {format_list(names)} are too few for one state to show "
        "what comes next. Drive the robot with a controller, or pass history= to predict. To train without a "
        "history, set task.history to 0."
    )
    return HISTORY, [Note(text)]


def job_of_stored_sweep(job: dict[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the job as a sweep with this stored identity ran it, so that its trials stay comparable."""
    if identity.get("task.use") != "policy" or "task.time_power" in identity:
        return job
    first_defaults = {key: PolicySettings.model_fields[key].default for key in (*_KEYS, "image_size")}
    train = job.get("train") or {}
    if not train.get("steps") and not train.get("epochs"):
        train = train | {"steps": _FIRST_STEPS}
    return job | {"task": first_defaults | job.get("task", {}), "train": train}


def _stored_task(job: Job) -> dict[str, Any]:
    """Returns the task's settings in the run that the job resumes. A fault in its folder is reported later."""
    if job.run.name:
        with suppress(JobError, OSError):
            identity = RunRecord(Location.of(job.run.storage) / job.run.name).identity
            return {key.removeprefix("task."): value for key, value in identity.items() if key.startswith("task.")}
    return {}


def _init_from_task(job: Job) -> dict[str, Any]:
    """Returns the task's settings in `run.init_from`. What is wrong with that run is reported later."""
    if job.run.init_from:
        with suppress(JobError, OSError):
            return dict(open_saved(Location.of(job.run.init_from)).meta["task"])
    return {}
