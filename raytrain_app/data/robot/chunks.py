"""From a robot's frames to what a policy is shown and asked for."""

import numpy as np

from raytrain_app.core.batch import Arrays, Batch, pad_last_axis
from raytrain_app.core.spec import MODES, Chunks, DataSpec
from raytrain_app.data.robot.cameras import load_frames
from raytrain_app.data.source import PreparedSource
from raytrain_app.utils.hashing import uniform

_MODE, _SCORED = 1 << 40, 1 << 41  # keys of draws, far from those that a task counts up from 1


def chunks(
    member: PreparedSource, rows: np.ndarray, keys: np.ndarray, layout: Chunks, spec: DataSpec, held_out: bool
) -> Batch:
    """A chunk stops at its episode's end, where the last frame repeats under the mask."""
    robot, arrays, starts = spec.robots[member.embodiment], member.store.arrays, member.store.episode_starts
    episode = np.searchsorted(starts, rows, side="right") - 1
    first, last = starts[episode][:, None], starts[episode + 1][:, None] - 1
    steps = rows[:, None] + np.arange(layout.horizon) * member.stride
    state, action = arrays["state"][rows], arrays["action"][np.minimum(steps, last)]
    weights = np.cumsum(list(layout.modes.values()))
    mode = np.searchsorted(weights / weights[-1], uniform(keys, _MODE), side="right")
    shows_states, asks_actions, asks_states = np.array([MODES[name] for name in layout.modes])[mode].T

    batch = Batch({}, {}, {}, {"index": arrays["#index"][rows], "episode": arrays["#episode"][rows]})
    batch.tags.update(frame=arrays["#frame"][rows], mode=mode, text=arrays["#text"][rows])
    inputs = {"state": robot.state.normalise(state), "action": robot.normalise_actions(action, state)}
    _count(batch, "action", (steps <= last) & asks_actions[:, None], robot.action.width, layout, spec)
    if layout.history:
        earlier = np.maximum(rows[:, None] + np.arange(-layout.history, 0) * member.stride, first)
        inputs["history"] = robot.normalise_history(arrays["state"][earlier], state)
    if layout.has_states:
        later = robot.normalise_states(arrays["state"][np.minimum(steps + member.stride, last)], state)
        inputs["next_states"] = np.where((shows_states | asks_states)[:, None, None], later, 0)
        _count(batch, "state", (steps + member.stride <= last) & asks_states[:, None], robot.state.width, layout, spec)
    for name, values in inputs.items():
        batch.inputs[name] = pad_last_axis(values, spec.columns[name].shape[-1])
    if "images" in spec.columns:
        batch.inputs.update(_images(member, rows, robot.cameras, spec))
    if held_out and layout.scored_rows != 0:
        chosen = uniform(keys, _SCORED) * len(member.validation) < (layout.scored_rows or np.inf)
        for name, values in (("state", state), ("action", action)):
            batch.inputs[f"raw_{name}"] = pad_last_axis(values, spec.columns[name].shape[-1])
        real = (steps <= last) & chosen[:, None]
        batch.masks["scored"], batch.tokens["scored"] = real, real.sum(1)
    return batch


def _count(batch: Batch, kind: str, real: np.ndarray, width: int, layout: Chunks, spec: DataSpec) -> None:
    if layout.token == "step":
        batch.masks[kind], batch.tokens[kind] = real, real.sum(1)
    else:
        batch.masks[kind] = real[..., None] & (np.arange(spec.columns[kind].shape[-1]) < width)
        batch.tokens[kind] = real.sum(1) * width


def _images(member: PreparedSource, rows: np.ndarray, cameras: list[str], spec: DataSpec) -> Arrays:
    images = np.zeros((len(rows), *spec.columns["images"].shape), np.uint8)
    present = np.zeros(images.shape[:2], bool)
    for slot, camera in enumerate(cameras):
        if camera in member.cameras:
            present[:, slot] = load_frames(member.cameras[camera], rows, images[:, slot])
    return {"images": images, "image_mask": present}
