"""Builds the `Observation` that a policy's network sees, and hides parts of it in training."""

from dataclasses import replace

import numpy as np
import torch

from raytrain_app.core.contract import Samples
from raytrain_app.core.spec import DataSpec
from raytrain_app.models.policy import Observation


def build_observation(samples: Samples, texts: list[str], mode_indices: np.ndarray) -> Observation:
    def present_indices(mask_name: str) -> torch.Tensor | None:
        mask = samples.host.inputs.get(mask_name)
        return None if mask is None else samples.move(np.flatnonzero(mask))

    return Observation(
        state=samples["state"],
        embodiment=samples.embodiment,
        groups=samples.groups,
        text=texts,
        history=samples.get("history"),
        images=samples.get("images"),
        image_mask=samples.get("image_mask"),
        seen=present_indices("image_mask"),
        mode=samples.move(mode_indices),
        image_history=samples.get("image_history"),
        image_history_mask=samples.get("image_history_mask"),
        seen_history=present_indices("image_history_mask"),
    )


def drop_context(observation: Observation, samples: Samples, data: DataSpec, probability: float) -> Observation:
    """Removes the instruction or a history of some samples, because `predict` may be called without them."""
    robots = [data.robots[name] for name in data.embodiments]
    if any(robot.text is None for robot in data.robots.values()):
        keeps_text = samples.noise.on_host() >= probability
        embodiments = samples.host.tags["embodiment"]
        texts = []
        for text, is_kept, embodiment in zip(observation.text, keeps_text, embodiments, strict=True):
            # A robot with only one instruction always keeps it, because `predict` fills it in.
            texts.append(text if is_kept or robots[embodiment].text else "")
        observation = replace(observation, text=texts)
    if observation.history is not None:
        keeps_history = samples.noise.uniform(1, 1) >= probability
        observation = replace(observation, history=observation.history * keeps_history)
    if observation.image_history is not None:
        observation = _repeat_current_frames(observation, samples, is_kept=samples.noise.on_host() >= probability)
    return observation


def _repeat_current_frames(observation: Observation, samples: Samples, is_kept: np.ndarray) -> Observation:
    """Puts the current frames in place of the earlier ones, as `predict` does when it is given none."""
    inputs = samples.host.inputs
    mask = np.where(is_kept[:, None, None], inputs["image_history_mask"], inputs["image_mask"][:, None])
    keeps_pixels = samples.move(is_kept).view(-1, 1, 1, 1, 1, 1)
    return replace(
        observation,
        image_history=torch.where(keeps_pixels, samples["image_history"], samples["images"][:, None]),
        image_history_mask=samples.move(mask),
        seen_history=samples.move(np.flatnonzero(mask)),
    )
