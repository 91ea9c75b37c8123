"""The causal_lm task's default model: a small decoder-only transformer, for sequences of any length."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.models.mlp import Block

# The frequencies of the rotary embedding fall from 1 to 10 to this power, in radians per token.
_MIN_ROTARY_EXPONENT = -4


class Attention(nn.Module):
    """A residual block of causal self-attention, with the normalisation first and rotary position embeddings."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        # `project` makes the queries, keys and values. `merge` is the output projection.
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.project(self.norm(hidden)).unflatten(-1, (3, self.heads, -1))
        # Each of the three is `[B, heads, length, head_dim]`.
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        query = _apply_rotary_embedding(query)
        key = _apply_rotary_embedding(key)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return hidden + self.merge(attended.transpose(1, 2).flatten(2))


def _apply_rotary_embedding(values: Tensor) -> Tensor:
    """Rotates pairs of channels of `[..., length, head_dim]` by angles that grow with the token's position."""
    first_half, second_half = values.chunk(2, dim=-1)
    frequencies = torch.logspace(0, _MIN_ROTARY_EXPONENT, first_half.shape[-1], device=values.device)
    positions = torch.arange(values.shape[-2], device=values.device)
    angles = positions[:, None] * frequencies
    cos = angles.cos().to(values.dtype)
    sin = angles.sin().to(values.dtype)
    return torch.cat([first_half * cos - second_half * sin, first_half * sin + second_half * cos], dim=-1)


class Transformer(nn.Module):
    """Maps token ids `[B, length]` to logits `[B, length, vocab_size]`. Its input and output embeddings are tied."""

    def __init__(self, vocab_size: int, width: int = 128, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        # The rotary embedding needs an even number of channels in each head.
        if width % (2 * heads):
            raise ValueError(f"width {width} must be a multiple of twice the {heads} heads")
        self.embed = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embed.weight, std=0.05)
        self.layers = nn.Sequential()
        for _ in range(depth):
            self.layers.append(Attention(width, heads))
            self.layers.append(Block(width))
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden = self.norm(self.layers(self.embed(input_ids)))
        # A frozen embedding may be held in a narrower type.
        return functional.linear(hidden, self.embed.weight.to(hidden.dtype))
