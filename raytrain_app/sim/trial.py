"""Tries each environment without a policy, so that one which does not fit its robot is refused before training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, groupby

import numpy as np

from raytrain_app.core.robot import Robot, unwrap
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.sim.observations import missing_success_error
from raytrain_app.sim.plan import ENDLESS_STEPS, EnvPlan
from raytrain_app.sim.process import EnvError, EnvProcess, EnvRaised

# A state is doubted if it passes the data's range by this many times the span of that range.
_MAX_SPANS_OUTSIDE = 2


def try_environments(plans: Sequence[EnvPlan], robots: Mapping[str, Robot]) -> list[str]:
    """Returns warnings. Raises JobError for an environment that cannot be made, or that does not fit."""
    warnings = []
    # The tasks of one simulator share a process, which then imports it only once.
    for _, similar_plans in groupby(plans, key=lambda plan: plan.settings.use):
        with closing(EnvProcess()) as process:
            for plan in similar_plans:
                robot = robots[plan.embodiment]
                subject = f"{plan.key} ({plan.name})"
                try:
                    for doubt in chain(_text_doubts(plan, robot), _try(process, plan, robot)):
                        warnings.append(f"{subject}: {doubt}")
                except JobError as error:
                    raise JobError(f"{subject}: {error}") from None
                except EnvError as error:
                    warnings.append(f"{subject}: In a trial, the environment {error}. Such an episode is no success.")
    return warnings


def _try(process: EnvProcess, plan: EnvPlan, robot: Robot) -> Iterator[str]:
    try:
        bounds = process.make(plan)
    except EnvRaised as error:
        raise JobError(f"Making the environment {error}. Check `use` and `args`.") from None
    first_seed = plan.settings.seed
    other_state, other_images = _look(process, first_seed + 1, plan)
    state, images = _look(process, first_seed, plan)
    repeated_state, _ = _look(process, first_seed, plan)
    if not np.allclose(state, repeated_state, atol=1e-6):
        yield (
            "Two resets with one seed gave different states, so the scores will not repeat, and will not be of the "
            "same episodes at each step. Have `reset` use its seed."
        )
    elif plan.settings.episodes > 1 and np.array_equal(state, other_state) and images == other_images:
        yield "Two seeds gave the same first observation, so the episodes may all be alike. Have `reset` use its seed."
    yield from _unit_doubts(state, bounds, robot)

    action = np.array(robot.mean_action, np.float32)
    for _ in range(plan.settings.max_steps or ENDLESS_STEPS):
        (frame,) = process.call("step", {0: action.copy()}).values()
        if frame.success is not None:
            return
        if frame.is_over:
            break
    raise missing_success_error()


def _look(process: EnvProcess, seed: int, plan: EnvPlan) -> tuple[np.ndarray, list[bytes]]:
    (frame,) = process.call("reset", [seed])
    images = process.call("images") if plan.inputs.cameras else {}
    return frame.state, [image.tobytes() for image in images.values()]


def _unit_doubts(state: np.ndarray, bounds: tuple[np.ndarray, np.ndarray] | None, robot: Robot) -> Iterator[str]:
    if robot.state_summary is not None:
        low = np.array(robot.state_summary.low)
        high = np.array(robot.state_summary.high)
        state = unwrap(state, robot.state_angles)
        is_far = (high > low) & (np.maximum(low - state, state - high) > _MAX_SPANS_OUTSIDE * (high - low))
        if is_far.any():
            yield (
                f"The first state is far outside the training data at {format_list(np.flatnonzero(is_far))}. "
                "Check that the environment has the dataset's units and order."
            )
    if bounds is not None:
        lowest, highest = (bound.ravel() for bound in bounds)
        mean = np.array(robot.mean_action)
        is_outside = ~np.isclose(mean, np.clip(mean, lowest, highest))
        if is_outside.any():
            yield (
                f"The data's mean action is outside the action space at {format_list(np.flatnonzero(is_outside))}, "
                "and actions are clipped to that space. Check that the environment has the dataset's units."
            )


def _text_doubts(plan: EnvPlan, robot: Robot) -> Iterator[str]:
    text = plan.settings.text
    known_texts = [known for known in robot.texts or () if known]
    if text is None and robot.text is None and known_texts:
        yield f"{plan.embodiment} has several instructions, and is given none. Set `text`, as in {known_texts[0]!r}."
    elif text is not None and known_texts and text not in known_texts:
        yield f"`text` is in none of the training episodes of {plan.embodiment}. {suggest_nearest(text, known_texts)}"
