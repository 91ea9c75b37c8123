"""What is learnt of one embodiment from its training frames, before any model sees them."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from raytrain_app.core.spec import Chunks, Normaliser, Robot
from raytrain_app.data.robot import normalise
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError, format_list

# An action dimension is taken to be a target for the state's if it stays this much closer to it than to its own mean.
_TRACKING = 0.5
_OFTEN = 0.02


def describe_robot(
    name: str, members: Sequence[PreparedSource], layout: Chunks, known: Robot | None, warn: Callable[[str], None]
) -> Robot:
    """A `known` robot keeps its normalisation, so that weights trained with it stay valid."""
    check_widths(name, members, known)
    cameras = list(dict.fromkeys([*(known.cameras if known else ()), *(k for each in members for k in each.cameras)]))
    trained = [member for member in members if len(member.training)]
    if not trained:
        if not known:
            raise JobError(f"{name} has only validation sources. Add one to train on, or correct their `embodiment`.")
        return known.model_copy(update={"cameras": cameras})
    state, action, later_state, later_action, texts = _sample(trained, layout.horizon)
    fits = {
        vector: normalise.fit(values, layout.normalisation) for vector, values in (("state", state), ("action", action))
    }
    for vector, fit in fits.items():
        faults = ((fit.normaliser.constant, "are constant"), (fit.glitched, "have outliers, which are clipped"))
        for dimensions, what in faults:
            if dimensions:
                warn(f"{name}: {vector} dimensions {format_ranges(dimensions)} {what}.")
    if len(rates := {round(member.rate, 2) for member in members if member.rate}) > 1:
        warn(f"{name}'s sources step at {format_list(sorted(rates))} Hz. Set `stride` on the faster ones to match.")
    tracked = tracked_dimensions(state, action, fits["action"])
    relative = _relative(name, members, tracked, min(state.shape[1], action.shape[1]), known)
    targets = action.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        targets[:, relative], change = later_action[:, relative] - state[:, relative], later_state - state
    # Among differences, a gripper's one stroke would look like a glitch.
    normalisers = {
        "state": fits["state"].normaliser,
        "action": normalise.fit(targets, layout.normalisation, [1.5 * span for span in fits["action"].span]).normaliser,
        "change": normalise.fit(change, layout.normalisation, [1.5 * span for span in fits["state"].span]).normaliser,
    }
    text = texts.pop() if len(texts) == 1 else None
    if known:
        text = text if text == known.text else None
        normalisers = {vector: _carried_over(getattr(known, vector), now) for vector, now in normalisers.items()}
        for vector, values in (("state", state), ("action", targets)):
            clipped = (np.abs(normalisers[vector].normalise(values)) == normalise.LIMIT).mean(0) > _OFTEN
            if clipped.any():
                warn(
                    f"{name}: {vector} dimensions {format_ranges(np.flatnonzero(clipped).tolist())} often lie "
                    "beyond the earlier run's range, and are clipped. Give its sources a new `embodiment`."
                )
    held = list(range(action.shape[1])) if state.shape == action.shape else tracked
    facts = {"relative": relative, "held": held, "mean_action": fits["action"].mean, "cameras": cameras, "text": text}
    return Robot.model_validate(normalisers | facts | {"hz": rates.pop() if len(rates) == 1 else None})


def mismatches(member: PreparedSource, robot: Robot) -> list[str]:
    """How a source differs from what a model was trained on."""
    lines = [
        f"{member.name} lacks the camera {key}, so it is masked." for key in robot.cameras if key not in member.cameras
    ]
    if member.rate and robot.hz and round(member.rate, 2) != robot.hz:
        lines.append(f"{member.name} steps at {member.rate:.4g} Hz, and the model at {robot.hz:.4g}. Set its `stride`.")
    return lines


def tracked_dimensions(state: np.ndarray, action: np.ndarray, fit: normalise.Fit) -> list[int]:
    tracked = []
    for dimension, (now, wanted) in enumerate(zip(state.T, action.T, strict=False)):
        finite = np.isfinite(now) & np.isfinite(wanted)
        if dimension not in fit.normaliser.constant and finite.any():
            now, wanted = now[finite].astype(np.float64), wanted[finite].astype(np.float64)
            # Glitches would swamp a mean, and a median misses a joint that is mostly at rest.
            gaps = (np.abs(wanted - now), np.abs(wanted - fit.mean[dimension]))
            near, far = (np.minimum(gap, np.quantile(gap, 0.99)).mean() for gap in gaps)
            tracked += [dimension] * bool(near < _TRACKING * far)
    return tracked


def lookalikes(names: Sequence[str]) -> list[str]:
    """Warnings for embodiments that are probably one robot, spelt in several ways."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"[\W_]|follower", "", name.casefold()), []).append(name)
    return [
        f"{format_list(group)} may be one robot. To share its layers, give their sources one `embodiment`."
        for group in groups.values()
        if group[1:]
    ]


def format_ranges(numbers: Sequence[int]) -> str:
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return format_list(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def _sample(
    members: Sequence[PreparedSource], horizon: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, set[str]]:
    """Evenly spaced frames, each with a state and an action from some way into its chunk."""
    spacing = max(1.0, sum(len(member.training) for member in members) / normalise.MAX_ROWS)
    parts, texts = [], set()
    for member in members:
        rows = member.training.rows(np.arange(0, len(member.training) - 0.5, spacing).astype(int))
        arrays, starts = member.store.arrays, member.store.episode_starts
        last = starts[np.searchsorted(starts, rows, side="right")] - 1
        later = rows + np.arange(len(rows)) % horizon * member.stride
        state, action = arrays["state"], arrays["action"]
        parts.append(
            [state[rows], action[rows], state[np.minimum(later + member.stride, last)], action[np.minimum(later, last)]]
        )
        texts |= {member.texts[code] for code in np.unique(arrays["#text"][rows])}
    state, action, later_state, later_action = map(np.concatenate, zip(*parts, strict=True))
    return state, action, later_state, later_action, texts


def _relative(
    name: str, members: Sequence[PreparedSource], tracked: list[int], width: int, known: Robot | None
) -> list[int]:
    asked = {tuple(sorted({*member.relative})) for member in members if member.relative is not None}
    if asked and known:
        asked.add(tuple(known.relative))
    if len(asked) > 1:
        raise JobError(
            f"{name} has `relative` set to {format_list(map(list, asked))}, here or in run.init_from. Choose one."
        )
    chosen = list(asked.pop()) if asked else known.relative if known else tracked
    if chosen and chosen[-1] >= width:
        raise JobError(f"{name}: `relative` has dimension {chosen[-1]}. Its state and action share 0 to {width - 1}.")
    return chosen


def _carried_over(known: Normaliser, now: Normaliser) -> Normaliser:
    """What was constant has no scale worth keeping, and may move in the new data."""
    mean, scale = list(known.mean), list(known.scale)
    for each in known.constant:
        mean[each], scale[each] = now.mean[each], now.scale[each]
    return Normaliser(
        mean=mean, scale=scale, limit=known.limit, constant=[n for n in known.constant if n in now.constant]
    )


def check_widths(name: str, members: Sequence[PreparedSource], known: Robot | None) -> None:
    for vector in ("state", "action"):
        widths = {member.name: member.store.columns[vector].shape[0] for member in members}
        if len(set(widths.values())) > 1:
            raise JobError(
                f"The sources of the embodiment {name} differ in the width of their {vector}: "
                f"{format_list(f'{width} in {source}' for source, width in widths.items())}. "
                "Give each its own `embodiment`."
            )
        if known and (was := getattr(known, vector).width) != widths[members[0].name]:
            raise JobError(
                f"{name}'s {vector} has {widths[members[0].name]} values, and had {was} in the run that "
                "the weights come from. Give this source a new `embodiment`."
            )
