"""A flow-matching policy over action chunks, for several robots at once."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.config import Count, TaskSettings
from raytrain_app.contract import Noise, Samples, Task
from raytrain_app.errors import JobError, suggestion
from raytrain_app.models.policy import Observation, PolicyNetwork
from raytrain_app.reports import Term
from raytrain_app.spec import Chunks
from raytrain_app.tasks.checks import shaped_like


class PolicySettings(TaskSettings):
    horizon: Count = 16
    objective: Literal["flow"] = "flow"
    sampling_steps: Count = 8


class PolicyTask(Task):
    """The path runs straight from noise at time 0 to the chunk at time 1.

    The network predicts the chunk, from which the velocity follows. Predicting the velocity itself would make
    it carry all the noise through a trunk that may be narrower than the chunk.
    """

    Settings = PolicySettings
    default_model = PolicyNetwork
    terms = (Term("action", "action"),)

    @classmethod
    def layout(cls, settings: PolicySettings) -> Chunks:
        return Chunks(settings.horizon)

    @classmethod
    def default_lr(cls, settings: PolicySettings) -> float:
        return 2e-3

    def offered_arguments(self) -> dict[str, Any]:
        widths = {name: (robot.state.width, robot.action.width) for name, robot in self.data.robots.items()}
        return {"embodiments": widths, "horizon": self.settings.horizon}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        action = samples["action"]
        time = samples.noise.uniform()
        # Padded dimensions stay zero. Padded steps repeat the episode's last action and get their noise, so
        # the network is not shown where the episode ends, which it could not know when deployed.
        noise = samples.noise.normal(*action.shape[1:]) * samples.masks["action"][:, :1]
        noised = torch.lerp(noise, action, time[:, None, None])
        observation = Observation(samples["state"], samples.embodiment, samples.groups)
        predicted = shaped_like(model(observation, noised, time), action, "the action chunk")
        return {"action": (predicted - action).square()}

    def predict(  # type: ignore[override]
        self, model: nn.Module, *, embodiment: str, state: ArrayLike, seed: int | None = None
    ) -> np.ndarray:
        """An action chunk in raw units: `[D]` gives `[horizon, A]`, and `[B, D]` gives `[B, horizon, A]`."""
        if embodiment not in self.data.robots:
            raise JobError(f"This policy knows no robot {embodiment!r}. {suggestion(embodiment, self.data.robots)}")
        robot, raw = self.data.robots[embodiment], np.asarray(state, np.float32)
        if raw.ndim not in (1, 2) or raw.shape[-1] != robot.state.width:
            width = robot.state.width
            raise JobError(f"The state has shape {list(raw.shape)}. {embodiment} takes [{width}] or [B, {width}].")
        if not np.isfinite(raw).all():
            raise JobError("The state holds NaN or infinity. Check the sensor reading.")
        device = next(model.parameters()).device
        states = torch.from_numpy(robot.state.normalise(np.atleast_2d(raw))).to(device)
        rows, position = torch.arange(len(states), device=device), self.data.embodiments.index(embodiment)
        observation = Observation(
            functional.pad(states, (0, self.data.columns["state"].shape[0] - robot.state.width)),
            torch.full_like(rows, position),
            {position: rows},
        )
        horizon, widest = self.data.columns["action"].shape
        real = torch.arange(widest, device=device) < robot.action.width
        chunk = Noise.seeded(seed, len(states), device).normal(horizon, widest) * real
        steps = self.settings.sampling_steps
        for step in range(steps):  # Euler
            clean = model(observation, chunk, torch.full((len(states),), step / steps, device=device))
            chunk = torch.lerp(chunk, clean * real, 1 / (steps - step))
        actions = robot.action.restore(chunk[..., : robot.action.width].cpu().numpy())
        return actions[0] if raw.ndim == 1 else actions
