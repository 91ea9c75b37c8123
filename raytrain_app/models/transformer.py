"""The causal language model's default: a small decoder with tied embeddings, for sequences of any length."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.models.mlp import Block


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
        return hidden + self.merge(mixed.transpose(1, 2).flatten(2))


def _rotate(values: Tensor) -> Tensor:
    """Rotary position embedding."""
    first, second = values.chunk(2, dim=-1)
    rates = torch.logspace(0, -4, first.shape[-1], device=values.device)
    angles = torch.arange(values.shape[-2], device=values.device)[:, None] * rates
    cos, sin = angles.cos().to(values.dtype), angles.sin().to(values.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Transformer(nn.Module):
    def __init__(self, vocab_size: int, width: int = 128, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"width {width} must be a multiple of twice the {heads} heads")
        self.embed = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embed.weight, std=0.05)
        self.layers = nn.Sequential(*(part for _ in range(depth) for part in (Attention(width, heads), Block(width))))
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: Tensor) -> Tensor:
        return functional.linear(self.norm(self.layers(self.embed(input_ids))), self.embed.weight)
