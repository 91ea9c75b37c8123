"""What the task needs to know about one type of LeRobot's policies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.contract import Samples
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Chunks
from raytrain_app.tasks.lerobot.inputs import Observation, PolicyInputs, RobotInputs

Weights = dict[str, Tensor]


class Family(ABC):
    """Runs one type of policy. `config` is LeRobot's configuration of it, and a `policy` is LeRobot's module."""

    reads_text: ClassVar[bool] = False
    reads_environment: ClassVar[bool] = True
    # These arguments build the policy without downloading any weights.
    without_download: ClassVar[Mapping[str, Any]] = {"pretrained_backbone_weights": None}
    # The tensors that match these patterns depend on the robots' widths or on their cameras.
    robot_layers: ClassVar[Sequence[str]] = ()

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def default_arguments(cls, arguments: Mapping[str, Any], is_pretrained: bool) -> dict[str, Any]:
        """Returns the defaults that differ from LeRobot's. `arguments` has every key of the configuration."""
        return {"n_action_steps": min(arguments["n_action_steps"], arguments["chunk_size"])}

    def frozen_patterns(self, is_pretrained: bool) -> Sequence[str]:
        """Returns the default of `finetune.freeze`."""
        return ()

    def layout(self) -> Chunks:
        """Returns the steps of a sample. The task adds the fields that are the same for all policies."""
        return Chunks(self.config.chunk_size)

    def terms(self) -> list[Term]:
        return [Term("action", kind="action")]

    def check(self, inputs: PolicyInputs, is_pretrained: bool) -> list[Note]:
        """Returns the doubts about this policy on these robots. Raises JobError if it cannot learn from them."""
        return []

    def prepare(self, policy: Any, is_pretrained: bool) -> None:  # noqa: B027
        """Changes a policy that has just been built."""

    @abstractmethod
    def losses(self, policy: Any, observation: Observation, samples: Samples) -> dict[str, Tensor]:
        """Returns the losses of the policy's own `forward`, before they are masked and averaged."""

    @abstractmethod
    def sample(self, policy: Any, observation: Observation, keys: np.ndarray) -> Tensor:
        """Returns normalised actions `[B, horizon, A]`, from the current step on."""

    @abstractmethod
    def narrow(self, weights: Weights, inputs: PolicyInputs, robot: RobotInputs) -> Weights:
        """Returns the weights of a policy that has only one robot's features, and gives it the same actions."""


def generators_for(keys: np.ndarray) -> list[torch.Generator]:
    """Returns a generator for each sample. It gives what the global one gives LeRobot after the same seed."""
    return [torch.Generator().manual_seed(int(key)) for key in keys]


def draw_normal(generators: Sequence[torch.Generator], shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.stack([torch.randn(shape, generator=generator) for generator in generators]).to(device)


def fold_inputs(weights: Weights, layer: str, *, kept: Sequence[int], fixed: Sequence[int], value: float = 1) -> None:
    """Leaves a linear layer its `kept` inputs. The `fixed` ones always have `value`, and the others are always zero."""
    matrix = weights[f"{layer}.weight"]
    weights[f"{layer}.bias"] = weights[f"{layer}.bias"] + value * matrix[:, list(fixed)].sum(dim=1)
    weights[f"{layer}.weight"] = matrix[:, list(kept)]


def keep_outputs(weights: Weights, layer: str, count: int) -> None:
    for name in (f"{layer}.weight", f"{layer}.bias"):
        weights[name] = weights[name][:count].clone()


def without_layers(weights: Weights, *layers: str) -> Weights:
    prefixes = tuple(f"{layer}." for layer in layers)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}


def code_of(robot: RobotInputs) -> list[int]:
    return [] if robot.code is None else [robot.code]
