"""Writes a policy and its processors as LeRobot saves them, and runs what was written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_app.integrations.lerobot_policies import build_policy, import_policies, load_weights

Statistics = Mapping[str, Mapping[str, Tensor]]


class Trial(NamedTuple):
    """What LeRobot makes of an exported folder."""

    action: np.ndarray
    # This is true if LeRobot holds some of the weights in 16 bits. `action` is computed in 32 bits all the same.
    is_rounded: bool


def save_policy(
    folder: Path, config: Any, weights: dict[str, Tensor], statistics: Statistics, image_size: int | None
) -> None:
    """With `image_size`, the preprocessor squeezes each frame to a square with that side."""
    preprocessor, postprocessor = import_policies().make_pre_post_processors(config, dataset_stats=statistics)
    from huggingface_hub import save_torch_state_dict
    from lerobot.processor import ImageCropResizeProcessorStep, NormalizerProcessorStep

    if image_size is not None:
        steps = list(preprocessor.steps)
        position = next(index for index, step in enumerate(steps) if isinstance(step, NormalizerProcessorStep))
        steps.insert(position, ImageCropResizeProcessorStep(resize_size=(image_size, image_size)))
        preprocessor.steps = steps
    # Without a device, LeRobot chooses the best one of the machine that opens the folder.
    config.device = None
    config.save_pretrained(folder)
    save_torch_state_dict(weights, folder)
    preprocessor.save_pretrained(folder)
    postprocessor.save_pretrained(folder)


def try_policy(folder: Path, observation: Mapping[str, Any], seed: int) -> Trial:
    """Opens a folder on the CPU, and returns its first action for a batch of one observation."""
    policies = import_policies()
    from lerobot.configs import PreTrainedConfig

    config = PreTrainedConfig.from_pretrained(folder, cli_overrides=["--device=cpu"])
    policy = build_policy(config)
    is_rounded = any(parameter.dtype != torch.float32 for parameter in policy.parameters())
    load_weights(policy.float().eval(), str(folder))
    preprocessor, postprocessor = policies.make_pre_post_processors(config, folder)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        action = postprocessor(policy.select_action(preprocessor(dict(observation))))
    return Trial(action[0].numpy(), is_rounded)
