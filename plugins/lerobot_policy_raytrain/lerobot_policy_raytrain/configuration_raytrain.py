"""The config.json of an exported policy. LeRobot's programs take each field as `--policy.NAME`."""

from dataclasses import dataclass, field
from typing import NoReturn

from lerobot.configs import NormalizationMode, PreTrainedConfig

NOT_TRAINABLE = "LeRobot can run this policy but not train it. Use `raytrain train` with run.init_from."


@PreTrainedConfig.register_subclass("raytrain")
@dataclass
class RaytrainConfig(PreTrainedConfig):
    embodiment: str | None = None
    # These observations are joined, in this order, to make the policy's state.
    state_keys: list[str] = field(default_factory=lambda: ["observation.state"])
    # A chunk covers `chunk_size` frames, and a new one is predicted every `n_action_steps` frames.
    chunk_size: int = 1
    n_action_steps: int = 1
    # With a seed, the same observations give the same actions.
    seed: int | None = None
    # This is `ema` or `model`. The default is the EMA, if the run kept one.
    weights: str | None = None
    # LeRobot puts a robot's motors in this order, if it has the same names.
    action_feature_names: list[str] | None = None
    # The policy takes and gives the dataset's own units.
    normalization_mapping: dict[str, NormalizationMode] = field(default_factory=dict)

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> list[int]:
        return list(range(self.chunk_size))

    @property
    def reward_delta_indices(self) -> None:
        return None

    def validate_features(self) -> None:
        """The policy checks each observation itself."""

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def get_scheduler_preset(self) -> None:
        return None
