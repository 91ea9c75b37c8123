"""Builds a policy's batch from a robot's frames: what the policy is shown, and what it must predict."""

import numpy as np

from raytrain_app.config.augment import Augment
from raytrain_app.core.batch import Arrays, Batch, pad_last_axis
from raytrain_app.core.preprocessor import Preprocessor, frame_steps
from raytrain_app.core.spec import MODES, Chunks, DataSpec
from raytrain_app.data.augment import draw_changes
from raytrain_app.data.robot.cameras import load_frames
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.user_code.transform import Transform
from raytrain_app.utils.hashing import uniform

# These number two random draws from each sample's key. They are far above a task's own draws, which count up from 1.
_MODE_DRAW = 1 << 40
_SCORING_DRAW = 1 << 41


def collate_chunks(
    request: RowRequest, layout: Chunks, spec: DataSpec, augment: Augment, transform: Transform
) -> Batch:
    """Returns one sample for each row: its state, and the chunk of steps that starts there.

    A chunk never leaves its episode. Past the episode's end the last frame repeats, and is masked. The transform
    comes before the normalisation, so it sees the robot's own units.
    """
    source = request.source
    rows = request.rows
    keys = request.noise_keys
    robot = spec.robots[source.embodiment]
    arrays = source.store.arrays
    first_rows, last_rows = _episode_bounds(source, rows)
    chunk_rows = rows[:, None] + np.arange(-layout.earlier_actions, layout.horizon) * source.stride
    in_episode = (first_rows <= chunk_rows) & (chunk_rows <= last_rows)
    is_counted = in_episode | layout.counts_padding
    raw = {
        "state": source.read("state", rows),
        "action": source.read("action", np.clip(chunk_rows, first_rows, last_rows)),
        "action_mask": is_counted.copy(),
    }
    if layout.history:
        history_rows = rows[:, None] + np.arange(-layout.history, 0) * source.stride
        raw["history"] = source.read("state", np.maximum(history_rows, first_rows))
    own_steps = slice(layout.earlier_actions, None)
    next_rows = chunk_rows[:, own_steps] + source.stride
    if layout.has_states:
        raw["next_states"] = source.read("state", np.minimum(next_rows, last_rows))
    preprocessor = Preprocessor(layout, spec, source.embodiment)
    images = preprocessor.blank_frames(len(rows))
    if images:
        frame_rows = np.maximum(rows[:, None] + np.arange(-layout.image_history, 1) * source.stride, first_rows)
        _load_images(request, frame_rows, robot.cameras, augment, out=images)
    errors = dict(request.errors)
    if transform.applies_to(request):
        transform.run_in_place(request, errors, raw | images)

    state = raw["state"]
    actions = raw["action"]
    mode_ids = _draw_modes(keys, layout)
    mode_flags = np.array([MODES[name] for name in layout.modes])
    shows_states, predicts_actions, predicts_states = mode_flags[mode_ids].T

    batch = Batch(inputs={}, masks={}, tokens={}, tags=_frame_tags(arrays, rows, mode_ids))
    batch.mark_unreadable(errors)
    batch.inputs.update(preprocessor.vectors(raw) | images)
    action_mask = raw["action_mask"] & is_counted & predicts_actions[:, None]
    _add_token_kind(batch, "action", action_mask, width=robot.action.width, layout=layout, spec=spec)
    if layout.as_lerobot:
        batch.tokens["sample"] = np.ones(len(rows), np.int64)
    if layout.has_states:
        uses_states = shows_states | predicts_states
        batch.inputs["next_states"] = np.where(uses_states[:, None, None], batch.inputs["next_states"], 0)
        state_mask = (next_rows <= last_rows) & predicts_states[:, None]
        _add_token_kind(batch, "state", state_mask, width=robot.state.width, layout=layout, spec=spec)

    if request.is_validation and layout.scored_rows != 0:
        # Validation samples actions for some rows, and scores them against the true ones in the robot's own units.
        batch.inputs["raw_state"] = pad_last_axis(state, spec.columns["state"].shape[-1])
        batch.inputs["raw_action"] = pad_last_axis(actions[:, own_steps], spec.columns["action"].shape[-1])
        scored_mask = in_episode[:, own_steps] & _draw_scored_rows(source, keys, layout)[:, None]
        batch.masks["scored"] = scored_mask
        batch.tokens["scored"] = scored_mask.sum(axis=1)
    return batch


def _episode_bounds(source: PreparedSource, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first and the last row of each row's episode, both with the shape `[rows, 1]`."""
    episode_starts = source.store.episode_starts
    episodes = np.searchsorted(episode_starts, rows, side="right") - 1
    first_rows = episode_starts[episodes]
    last_rows = episode_starts[episodes + 1] - 1
    return first_rows[:, None], last_rows[:, None]


def _draw_modes(keys: np.ndarray, layout: Chunks) -> np.ndarray:
    """Draws each sample's mode by the modes' weights, and returns it as a position in `layout.modes`."""
    cumulative_weights = np.cumsum(list(layout.modes.values()))
    return np.searchsorted(cumulative_weights / cumulative_weights[-1], uniform(keys, _MODE_DRAW), side="right")


def _draw_scored_rows(source: PreparedSource, keys: np.ndarray, layout: Chunks) -> np.ndarray:
    """Returns which samples to score: about `scored_rows` of the source's validation rows, or all if that is None."""
    expected_count = np.inf if layout.scored_rows is None else layout.scored_rows
    return uniform(keys, _SCORING_DRAW) * len(source.validation) < expected_count


def _frame_tags(arrays: Arrays, rows: np.ndarray, mode_ids: np.ndarray) -> Arrays:
    return {
        "index": arrays["#index"][rows],
        "episode": arrays["#episode"][rows],
        "frame": arrays["#frame"][rows],
        "mode": mode_ids,
        "text": arrays["#text"][rows],
    }


def _add_token_kind(batch: Batch, kind: str, step_mask: np.ndarray, width: int, layout: Chunks, spec: DataSpec) -> None:
    """Adds the mask and the token counts of `action` or `state`.

    A token is either a whole step or one value of a step. Values beyond the robot's own `width` are padding.
    """
    if layout.token == "step":
        batch.masks[kind] = step_mask
        batch.tokens[kind] = step_mask.sum(axis=1)
    else:
        dimension_mask = np.arange(spec.columns[kind].shape[-1]) < width
        batch.masks[kind] = step_mask[..., None] & dimension_mask
        batch.tokens[kind] = step_mask.sum(axis=1) * width


def _load_images(request: RowRequest, rows: np.ndarray, cameras: list[str], augment: Augment, out: Arrays) -> None:
    """Fills in the frames of the rows `[samples, steps]`, and their masks. A missing camera or frame stays blank.

    All frames of one sample and camera are augmented alike.
    """
    stores = request.source.cameras
    for slot, camera in enumerate(cameras):
        if camera in stores:
            changes = draw_changes(request, augment, view=slot)
            for step_rows, (frames, mask) in zip(rows.T, frame_steps(out), strict=True):
                mask[:, slot] = load_frames(stores[camera], step_rows, changes, out=frames[:, slot])
