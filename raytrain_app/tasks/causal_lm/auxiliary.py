"""The losses that a Hugging Face model adds to cross-entropy: its routers' load balance, and a z-loss on its logits.

Both are means over all tokens but the padding. The load-balancing loss is `experts * sum(f * p)`, where `f` is how
often each expert is chosen in the whole batch, and `p` is its mean probability. `f` has no gradient. Once it is known,
the loss is a plain sum over tokens, which can be split in any way. So `f` and the numbers of tokens are this task's
batch statistics, which the engine sums over all micro-batches and workers first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain_app.integrations import recognition

_ROUTER_COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")
_Z_COEFFICIENT_NAMES = ("z_loss_coefficient",)
_EXPERT_COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts")
_TOP_K_NAMES = ("num_experts_per_tok",)

# The batch statistics are the numbers of tokens, of tokens that have a target, and of choices of each expert.
_TOKENS = 0
_TARGETS = 1
_CHOICES = slice(2, None)


class TokenValues(NamedTuple):
    """What the auxiliary losses need to know of each token. The first two axes are `[rows, length]`."""

    # This is each expert's probability, averaged over the layers.
    probabilities: Tensor
    # This is the number of layers that chose each expert.
    choices: Tensor
    z_losses: Tensor


class AuxiliaryLosses:
    """A model's auxiliary losses. Both coefficients are 0 for a model that has none."""

    def __init__(self, model: nn.Module) -> None:
        language_model = recognition.language_model(model)
        config = None if language_model is None else language_model.config.get_text_config()
        owners = [language_model, config]
        self._top_k = int(_first_value(owners, _TOP_K_NAMES))
        self._expert_count = int(_first_value(owners, _EXPERT_COUNT_NAMES))
        # The dense members of a family have the coefficient in their configuration too.
        self.router_coefficient = _first_value(owners, _ROUTER_COEFFICIENT_NAMES) if self._expert_count > 1 else 0
        self.z_coefficient = _first_value(owners, _Z_COEFFICIENT_NAMES)
        self.has_router_loss = bool(self.router_coefficient) and recognition.has_load_balancing_loss(language_model)
        self.is_router_configured = self.has_router_loss and bool(getattr(config, "output_router_logits", False))
        self._recorder = _RouterRecorder()
        if self.has_router_loss:
            # A wrapper may return bare logits, and peft skips the hooks of the outermost transformers model.
            for module in recognition.transformers_models(language_model):
                module.register_forward_hook(self._recorder.record)

    @property
    def has_experts(self) -> bool:
        return self._expert_count > 0

    @property
    def statistics_size(self) -> int:
        if self.is_router_configured:
            return _CHOICES.start + self._expert_count
        return _CHOICES.start if self.z_coefficient and not self.has_router_loss else 0

    def pop_router_logits(self) -> Sequence[Tensor]:
        """Returns the router logits of the model's last call, and lets go of their graph."""
        router_logits = self._recorder.router_logits
        self._recorder.router_logits = ()
        return router_logits

    def by_token(self, router_logits: Sequence[Tensor], input_ids: Tensor, virtual_token_count: int) -> list[Tensor]:
        """Returns each layer's router logits as `[rows, length, experts]`, or none if they have another form."""
        row_count, length = input_ids.shape
        sizes = {row_count * tokens * self._expert_count for tokens in (length, length + virtual_token_count)}
        layers = []
        for logits in router_logits:
            if not isinstance(logits, Tensor) or logits.numel() not in sizes or logits.shape[-1] != self._expert_count:
                return []
            layers.append(logits.reshape(row_count, -1, self._expert_count)[:, -length:])
        return layers if self._top_k else []

    def token_values(self, logits: Tensor, router_logits: Sequence[Tensor]) -> TokenValues:
        shape = (*logits.shape[:2], self._expert_count if router_logits or self.is_router_configured else 0)
        probabilities = logits.new_zeros(shape)
        choices = logits.new_zeros(shape, dtype=torch.int64)
        for layer_logits in router_logits:
            layer_probabilities = layer_logits.float().softmax(dim=-1)
            chosen = layer_probabilities.topk(self._top_k, dim=-1).indices
            probabilities = probabilities + layer_probabilities / len(router_logits)
            choices.scatter_add_(-1, chosen, torch.ones_like(chosen))
        z_losses = logits.logsumexp(dim=-1).square() if self.z_coefficient else logits.new_zeros(shape[:2])
        return TokenValues(probabilities=probabilities, choices=choices, z_losses=z_losses)

    def statistics(self, choices: Tensor, is_token: Tensor, has_target: Tensor) -> Tensor:
        """Returns the batch statistics of these rows. They are whole numbers, so their sums are exact."""
        choice_counts = (choices * is_token[..., None]).sum(dim=(0, 1))
        return torch.cat([is_token.sum()[None], has_target.sum()[None], choice_counts])

    def losses(self, values: TokenValues, is_token: Tensor, has_target: Tensor, statistics: Tensor) -> Tensor:
        """Returns `[rows, 1]` values to add to the loss of each of a row's tokens that has a target.

        The engine divides their sum by the global number of targets, which then gives the weighted auxiliary losses.
        """
        totals = statistics.float()
        losses = self.z_coefficient * values.z_losses
        if values.choices.shape[-1]:
            frequencies = self._top_k * totals[_CHOICES] / totals[_CHOICES].sum().clamp(min=1)
            balance = self._expert_count * (values.probabilities * frequencies).sum(dim=-1)
            losses = losses + self.router_coefficient * balance
        row_sums = torch.where(is_token, losses, 0.0).sum(dim=1, keepdim=True)
        targets_per_token = totals[_TARGETS] / totals[_TOKENS].clamp(min=1)
        return row_sums * targets_per_token / has_target.sum(dim=1, keepdim=True).clamp(min=1)


class _RouterRecorder:
    """A forward hook that keeps the router logits which a module returns."""

    def __init__(self) -> None:
        self.router_logits: Sequence[Tensor] = ()

    def record(self, module: nn.Module, inputs: Any, output: Any) -> None:
        router_logits = getattr(output, "router_logits", None)
        if isinstance(router_logits, tuple):
            self.router_logits = router_logits


def _first_value(owners: Sequence[Any], names: Sequence[str]) -> float:
    """Architectures differ in what they call a setting, and in whether the model or its configuration holds it."""
    for owner in owners:
        for name in names:
            value = getattr(owner, name, None)
            if isinstance(value, int | float):
                return value
    return 0
