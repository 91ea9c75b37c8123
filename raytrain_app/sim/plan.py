"""Pairs each entry of `evaluate.envs` with its robot, and divides its episodes into tasks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain_app.config import live
from raytrain_app.config.data import Source
from raytrain_app.config.evaluate import Environment
from raytrain_app.core.robot import Robot
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.sim.observations import RobotInputs

# The division must depend on the job alone, because an environment may carry something over between its episodes.
_EPISODES_PER_TASK = 10
# Without `max_steps`, an episode that is longer than this has failed.
ENDLESS_STEPS = 10_000


@dataclass(frozen=True)
class EnvPlan:
    """An environment, and what its robot needs from it."""

    # This is its key in the job, such as `evaluate.envs.0`.
    key: str
    name: str
    settings: Environment
    embodiment: str
    inputs: RobotInputs
    # With None, the controller takes the stride that the run has recorded.
    stride: int | None

    @property
    def seeds(self) -> range:
        return range(self.settings.seed, self.settings.seed + self.settings.episodes)


class EpisodeTask(NamedTuple):
    """Some episodes of one environment, which one process plays in order."""

    plan: EnvPlan
    seeds: range


def plan_environments(
    envs: Sequence[Environment], robots: Mapping[str, Robot], sources: Sequence[Source] = ()
) -> list[EnvPlan]:
    """A robot's first source says which columns make up its state. Without one, that is `observation.state`."""
    plans = []
    for position, (env, name) in enumerate(zip(envs, _names(envs), strict=True)):
        key = f"evaluate.envs.{position}"
        if live.names_in([env.use, env.args]):
            raise JobError(
                f"{key} holds a Python object, which the environment's own process cannot import. "
                "Put the factory in a module, and name it as package.module:factory."
            )
        embodiment = _choose_robot(env.embodiment, robots, key)
        robot = robots[embodiment]
        source = next((source for source in sources if source.embodiment == embodiment), None)
        inputs = RobotInputs(
            embodiment=embodiment,
            state_columns=tuple(source.state) if source else ("observation.state",),
            state_width=robot.state.width,
            action_width=robot.action.width,
            cameras=tuple(robot.cameras),
        )
        stride = source.stride if source and robot.stride is None else None
        plans.append(EnvPlan(key=key, name=name, settings=env, embodiment=embodiment, inputs=inputs, stride=stride))
    return plans


def divide(plans: Sequence[EnvPlan]) -> list[EpisodeTask]:
    tasks = []
    for plan in plans:
        batch_size = plan.settings.batch_size
        size = batch_size * math.ceil(_EPISODES_PER_TASK / batch_size)
        tasks += [EpisodeTask(plan, seeds) for seeds in in_groups(plan.seeds, size)]
    return tasks


def in_groups(seeds: range, size: int) -> list[range]:
    return [seeds[start : start + size] for start in range(0, len(seeds), size)]


def describe_settings(plans: Sequence[EnvPlan]) -> dict[str, Any]:
    """Returns what must be the same for two scores to be comparable."""
    return {plan.name: plan.settings.model_dump(mode="json", exclude={"name", "timeout_s"}) for plan in plans}


def _choose_robot(embodiment: str | None, robots: Mapping[str, Robot], key: str) -> str:
    if embodiment is None:
        if len(robots) > 1:
            raise JobError(f"{key}: the job has several robots. Set `embodiment` to one of: {format_list(robots)}.")
        return next(iter(robots))
    if embodiment not in robots:
        raise JobError(f"{key}.embodiment: the job has no robot {embodiment}. {suggest_nearest(embodiment, robots)}")
    return embodiment


def _names(envs: Sequence[Environment]) -> list[str]:
    """The default is the last part of `use`. Where several entries share that, each gets its position too."""
    names = [env.name or env.use.replace(":", "/").rpartition("/")[2] for env in envs]
    counts = Counter(names)
    for position, env in enumerate(envs):
        if env.name is None and counts[names[position]] > 1:
            names[position] += f"-{position}"
    for name, count in Counter(names).items():
        if count > 1:
            raise JobError(f"evaluate.envs: two environments are called {name}. Give each its own `name`.")
    return names
