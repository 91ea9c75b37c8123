"""ACT: a transformer that predicts a chunk in one pass, trained as a conditional VAE."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.core.contract import Noise, Samples
from raytrain_app.core.metrics import Term
from raytrain_app.integrations.lerobot_policies import ACTION, ENVIRONMENT_STATE, STATE
from raytrain_app.tasks.lerobot import keyed_layers
from raytrain_app.tasks.lerobot.family import Family, Weights, code_of, fold_inputs, keep_outputs, without_layers
from raytrain_app.tasks.lerobot.inputs import Observation, PolicyInputs, RobotInputs

# The encoder's tokens are the latent and the state, then any environment state, and then each camera's.
_LEADING_TOKENS = 2


class Act(Family):
    robot_layers = (
        "model.*state_input_proj.*",
        "model.vae_encoder_action_input_proj.*",
        "model.action_head.*",
        "model.encoder_1d_feature_pos_embed.*",
        "model.encoder_img_feat_input_proj.*",
        "model.backbone.*",
    )

    def terms(self) -> list[Term]:
        terms = super().terms()
        if self.config.use_vae:
            # The VAE's encoder does not run in evaluation mode.
            terms.append(Term("kl", kind="sample", weight=self.config.kl_weight, scored=False, optional=True))
        return terms

    def losses(self, policy: Any, observation: Observation, samples: Samples) -> dict[str, Tensor]:
        actions = samples["action"]
        targets = {ACTION: actions, "action_is_pad": ~samples.masks["action"].any(dim=-1)}
        predicted, (mean, log_variance) = self._run(policy.model, observation, targets, samples.noise)
        losses = {"action": (predicted.float() - actions).abs()}
        if mean is not None:
            log_variance = log_variance.float()
            losses["kl"] = -0.5 * (1 + log_variance - mean.float().square() - log_variance.exp()).sum(dim=-1)
        return losses

    def sample(self, policy: Any, observation: Observation, keys: np.ndarray) -> Tensor:
        predicted, _ = self._run(policy.model, observation, targets={}, noise=None)
        return predicted

    def narrow(self, weights: Weights, inputs: PolicyInputs, robot: RobotInputs) -> Weights:
        weights = dict(weights)
        fold_state = partial(fold_inputs, weights, kept=range(len(robot.state)), fixed=code_of(robot))
        fold_state("model.encoder_robot_state_input_proj")
        if self.config.use_vae:
            fold_state("model.vae_encoder_robot_state_input_proj")
            fold_inputs(weights, "model.vae_encoder_action_input_proj", kept=range(robot.action_width), fixed=())
        keep_outputs(weights, "model.action_head", robot.action_width)
        if robot.environment:
            fold_inputs(weights, "model.encoder_env_state_input_proj", kept=range(len(robot.environment)), fixed=())
        else:
            positions = "model.encoder_1d_feature_pos_embed.weight"
            weights[positions] = weights[positions][:_LEADING_TOKENS].clone()
            weights = without_layers(weights, "model.encoder_env_state_input_proj")
        if not robot.cameras:
            weights = without_layers(weights, "model.backbone", "model.encoder_img_feat_input_proj")
        return weights

    def _run(self, network: Any, observation: Observation, targets: dict[str, Tensor], noise: Noise | None) -> Any:
        """Calls LeRobot's network, with the samples' own noise and without the inputs that a sample lacks."""
        batch: dict[str, Any] = {STATE: observation.state[:, -1], **targets}
        if observation.environment is not None:
            batch[ENVIRONMENT_STATE] = observation.environment[:, -1]
        if observation.images is not None:
            batch["observation.images"] = list(observation.images[:, -1].unbind(dim=1))
        with ExitStack() as stack:
            _patch_layers(stack, network, observation, noise)
            if noise is not None and self.config.use_vae:
                _patch_latent(stack, network, noise)
            return network(batch)


def _patch_layers(stack: ExitStack, network: Any, observation: Observation, noise: Noise | None) -> None:
    def attend(
        layer: Any, reads_inputs: bool, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Any = None
    ) -> Any:
        hidden = _absent_tokens(observation, count=len(key)) if reads_inputs else key_padding_mask
        return keyed_layers.attention(layer, noise, query, key, value, hidden)

    for name, module in network.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            reads_inputs = name.startswith("encoder.") or ".multihead_attn" in name
            keyed_layers.replace_forward(stack, module, partial(attend, module, reads_inputs))
        elif isinstance(module, nn.Dropout) and noise is not None and ".lora_dropout." not in name:
            keyed_layers.replace_forward(stack, module, partial(keyed_layers.dropout, module, noise))


def _absent_tokens(observation: Observation, count: int) -> Tensor:
    """Returns `[B, count]`, which is true for the encoder's tokens of the inputs that a sample does not have."""
    has_environment = observation.has_environment[:, None]
    is_present = has_environment.new_ones(len(has_environment), _LEADING_TOKENS)
    if observation.environment is not None:
        is_present = torch.cat([is_present, has_environment], dim=1)
    if observation.image_mask is not None:
        has_frames = observation.image_mask[:, -1]
        tokens_per_camera = (count - is_present.shape[1]) // has_frames.shape[1]
        is_present = torch.cat([is_present, has_frames.repeat_interleave(tokens_per_camera, dim=1)], dim=1)
    return ~is_present


def _patch_latent(stack: ExitStack, network: Any, noise: Noise) -> None:
    """The network samples its latent between two layers, and the second is given one from the samples' keys instead."""
    distributions: list[Tensor] = []

    def replace_latent(module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        if not distributions:
            return arguments
        mean, log_variance = distributions.pop().chunk(2, dim=-1)
        return (mean + (log_variance / 2).exp() * noise.normal(mean.shape[1]),)

    def keep_distribution(module: nn.Module, arguments: Any, output: Tensor) -> None:
        distributions.append(output)

    stack.enter_context(network.vae_encoder_latent_output_proj.register_forward_hook(keep_distribution))
    stack.enter_context(network.encoder_latent_input_proj.register_forward_pre_hook(replace_latent))
