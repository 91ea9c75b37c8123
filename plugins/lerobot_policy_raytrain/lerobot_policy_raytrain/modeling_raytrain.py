"""A LeRobot policy that hands each observation to raytrain's controller."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from huggingface_hub import snapshot_download
from lerobot.policies import PreTrainedPolicy
from torch import Tensor

import raytrain_app
from lerobot_policy_raytrain.configuration_raytrain import NOT_TRAINABLE, RaytrainConfig

# `raytrain export` puts the saved model in this folder, beside config.json.
_MODEL_FOLDER = "raytrain"


class RaytrainPolicy(PreTrainedPolicy):
    config_class = RaytrainConfig
    name = "raytrain"

    def __init__(self, config: RaytrainConfig, folder: Path | None = None, **kwargs: Any) -> None:
        super().__init__(config)
        if folder is None:
            raise ValueError("A raytrain policy is always trained. Give --policy.path the result of `raytrain export`.")
        self._folder = folder / _MODEL_FOLDER
        self._trained = raytrain_app.load(self._folder, weights=config.weights, device=config.device)
        # As a submodule, the model follows this policy to another device.
        self.model = self._trained.model
        self._controller = self._trained.controller(config.embodiment, replan=config.n_action_steps, seed=config.seed)
        robots = self._trained.task.data.robots
        self._embodiment = config.embodiment or next(iter(robots))
        self._robot = robots[self._embodiment]

    @classmethod
    def from_pretrained(
        cls,
        pretrained_name_or_path: str | Path,
        *,
        config: RaytrainConfig | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> Self:
        folder = Path(pretrained_name_or_path)
        if not folder.is_dir():
            folder = Path(snapshot_download(str(pretrained_name_or_path), revision=revision))
        return cls(config or RaytrainConfig.from_pretrained(folder), folder).eval()

    def _save_pretrained(self, save_directory: Path) -> None:
        self.config.save_pretrained(save_directory)
        shutil.copytree(self._folder, save_directory / _MODEL_FOLDER)

    def reset(self) -> None:
        self._controller.reset()

    def select_action(self, batch: Mapping[str, Any], **kwargs: Any) -> Tensor:
        """Returns this frame's actions, `[B, A]`. The controller keeps the history and the chunk."""
        return torch.tensor(self._controller.act(**self._observation(batch)), device=self.config.device)

    def predict_action_chunk(self, batch: Mapping[str, Any], **kwargs: Any) -> Tensor:
        """Returns an action for each of the next `chunk_size` frames, from the current observation alone."""
        chunk = self._trained.predict(embodiment=self._embodiment, seed=self.config.seed, **self._observation(batch))
        return torch.tensor(np.repeat(chunk, self._robot.stride or 1, axis=1), device=self.config.device)

    def forward(self, batch: Mapping[str, Any]) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def _observation(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a batch of LeRobot's as the arguments of `predict`."""
        for key in (*self.config.state_keys, *self._robot.cameras):
            if key not in batch:
                given = ", ".join(name for name in batch if name.startswith("observation"))
                raise ValueError(f"The policy needs {key}, and the observation has: {given}. Use --rename_map.")
        state = torch.cat([batch[key].flatten(1) for key in self.config.state_keys], dim=1)
        # A robot with one instruction keeps it, whatever the environment calls its task.
        text = batch.get("task") if self._robot.text is None else None
        return {
            "state": state.float().cpu().numpy(),
            "images": {camera: _as_bytes(batch[camera]) for camera in self._robot.cameras},
            "text": text or None,
        }


def _as_bytes(frames: Tensor) -> np.ndarray:
    """Turns `[B, 3, height, width]`, in floats from 0 to 1 or in bytes, into the camera's own frames."""
    if frames.is_floating_point():
        frames = (frames.float() * 255).round().clamp(0, 255).to(torch.uint8)
    return frames.permute(0, 2, 3, 1).cpu().numpy()
