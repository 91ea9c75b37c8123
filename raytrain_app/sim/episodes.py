"""Lets a loaded policy drive an environment, through its controller."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytrain_app.config.evaluate import Environment
from raytrain_app.errors import JobError
from raytrain_app.redaction import redact
from raytrain_app.sim.host import Frame
from raytrain_app.sim.observations import missing_success_error
from raytrain_app.sim.plan import ENDLESS_STEPS, EnvPlan, EpisodeTask, divide, in_groups, plan_environments
from raytrain_app.sim.process import EnvError, EnvHung, EnvProcess
from raytrain_app.sim.results import Episode, Score

if TYPE_CHECKING:
    from raytrain_app.inference import Trained

RECORDED_EPISODES = 4
# Each hang costs the whole time limit, so a task gives up after this many such episodes in a row.
_MAX_HUNG_EPISODES = 2


def score(trained: "Trained", use: str, **settings: Any) -> Score:
    """Scores a policy in one environment. The arguments are the keys of an entry of `evaluate.envs`."""
    plans = plan_environments([Environment(use=use, **settings)], trained.task.data.robots)
    (result,) = score_plans(trained, plans).values()
    return result


def score_plans(
    trained: "Trained", plans: Sequence[EnvPlan], on_progress: Callable[[str], None] = lambda text: None
) -> dict[str, Score]:
    """Plays the same tasks as a run does, one after another."""
    tasks = divide(plans)
    results = []
    for task in tasks:
        plan = task.plan
        on_progress(f"Playing {plan.name}: episode {plan.seeds.index(task.seeds[0]) + 1:,} of {len(plan.seeds):,}.")
        results.append(play(trained, task))
    return gather(tasks, results)


def gather(tasks: Sequence[EpisodeTask], results: Sequence[Sequence[Episode]]) -> dict[str, Score]:
    episodes_by_name: dict[str, list[Episode]] = {}
    for task, episodes in zip(tasks, results, strict=True):
        episodes_by_name.setdefault(task.plan.name, []).extend(episodes)
    return {name: Score(episodes) for name, episodes in episodes_by_name.items()}


def play(trained: "Trained", task: EpisodeTask, on_progress: Callable[[], None] = lambda: None) -> list[Episode]:
    """Returns an outcome for every seed, whatever the environment does."""
    with closing(EnvProcess()) as process, _one_thread(), warnings.catch_warnings():
        # A poor policy drives the robot out of the training range, and its success rate already says so.
        warnings.simplefilter("ignore", UserWarning)
        player = _Player(trained, task.plan, process, on_progress)
        batches = in_groups(task.seeds, task.plan.settings.batch_size)
        return [episode for seeds in batches for episode in player.play(seeds)]


class _Player:
    def __init__(self, trained: "Trained", plan: EnvPlan, process: EnvProcess, on_progress: Callable[[], None]) -> None:
        self._trained = trained
        self._plan = plan
        self._process = process
        self._on_progress = on_progress
        self._hung_episodes = 0

    def play(self, seeds: range) -> list[Episode]:
        """Tries twice, so that a killed process changes no score. A batch that fails twice is played one by one."""
        if self._hung_episodes >= _MAX_HUNG_EPISODES:
            return [Episode(seed, error="It was not tried, because the episodes before it hung.") for seed in seeds]
        cause = None
        for _ in range(2):
            try:
                episodes = self._play_batch(seeds)
            except Exception as error:
                self._process.close()
                cause = redact(_describe_error(error))
                has_hung = isinstance(error, EnvHung)
            else:
                self._hung_episodes = 0
                return [replace(episode, retried_after=cause) for episode in episodes]
        if len(seeds) > 1:
            episodes = [episode for single in in_groups(seeds, 1) for episode in self.play(single)]
            if any(episode.error for episode in episodes):
                return episodes
            return [replace(episode, retried_after=cause) for episode in episodes]
        self._hung_episodes = self._hung_episodes + 1 if has_hung else 0
        return [Episode(seeds[0], error=cause)]

    def _play_batch(self, seeds: range) -> list[Episode]:
        plan = self._plan
        settings = plan.settings
        self._on_progress()
        if self._process.copies < len(seeds):
            self._process.make(plan, copies=len(seeds))
        controller = self._trained.controller(
            embodiment=plan.embodiment, replan=settings.replan, seed=seeds[0], stride=plan.stride
        )
        self._on_progress()
        frames: list[Frame] = self._process.call("reset", list(seeds))
        recorded: dict[int, list[list[float]]] = {
            position: [] for position, seed in enumerate(seeds) if seed in plan.seeds[:RECORDED_EPISODES]
        }
        has_reported = [False] * len(seeds)
        episodes: dict[int, Episode] = {}
        for step in range(1, (settings.max_steps or ENDLESS_STEPS) + 1):
            self._on_progress()
            # An episode that is over keeps its last frame, so the batch and the others' noise stay as they are.
            states = np.stack([frame.state for frame in frames])
            with closing(_Images(self._process, plan.inputs.cameras)) as images:
                actions = controller.act(state=states, images=images or None, text=settings.text)
            playing = {position: action for position, action in enumerate(actions) if position not in episodes}
            for position, frame in self._process.call("step", playing).items():
                frames[position] = frame
                has_reported[position] |= frame.success is not None
                if position in recorded:
                    recorded[position].append(actions[position].tolist())
                if frame.is_over and not has_reported[position]:
                    raise missing_success_error()
                if frame.success or frame.is_over or step == settings.max_steps:
                    episodes[position] = Episode(
                        seeds[position], success=bool(frame.success), steps=step, actions=recorded.get(position)
                    )
            if len(episodes) == len(seeds):
                return [episodes[position] for position in range(len(seeds))]
        raise EnvHung(f"did not end an episode within {ENDLESS_STEPS:,} steps. Set max_steps")


class _Images(Mapping[str, np.ndarray]):
    """Fetches the frames only if the controller looks at them. Rendering is often most of a simulator's time."""

    def __init__(self, process: EnvProcess, cameras: Sequence[str]) -> None:
        self._process: EnvProcess | None = process
        self._cameras = cameras
        self._frames: dict[str, np.ndarray] = {}

    def __getitem__(self, camera: str) -> np.ndarray:
        if not self._frames:
            assert self._process is not None, "The environment has moved on since these frames."
            self._frames = self._process.call("images")
        return self._frames[camera]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __len__(self) -> int:
        return len(self._cameras)

    def close(self) -> None:
        self._process = None


def _describe_error(error: Exception) -> str:
    if isinstance(error, EnvError):
        return f"The environment {error}."
    if isinstance(error, JobError):
        return str(error)
    return f"The policy raised {type(error).__name__}: {error}"


@contextmanager
def _one_thread() -> Iterator[None]:
    """The number of threads changes how sums are rounded, and a simulator can magnify that into another outcome."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
