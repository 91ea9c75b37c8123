"""The diffusion transformer that `benchmarks.gpu` trains."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.models.mlp import TimeEmbedding

CHANNELS = 4
IMAGE_SIZE = 32
_PATCH_SIZE = 2
_PATCHES_PER_SIDE = IMAGE_SIZE // _PATCH_SIZE
_HEAD_WIDTH = 64


class Block(nn.Module):
    """A transformer block whose layer norms are shifted, scaled and gated by the time embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulate = nn.Linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.modulate(time)[:, None].chunk(6, -1)
        norm = partial(functional.layer_norm, normalized_shape=tokens.shape[-1:])
        qkv = self.qkv(norm(tokens) * (1 + scale) + shift)
        query, key, value = qkv.unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + gate * self.out(attended.transpose(1, 2).flatten(2))
        return tokens + gate2 * self.mlp(norm(tokens) * (1 + scale2) + shift2)


class Transformer(nn.Module):
    """At width 768 and depth 12, this has the size of Peebles and Xie's DiT-B/2."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(CHANNELS, width, kernel_size=_PATCH_SIZE, stride=_PATCH_SIZE)
        self.time = TimeEmbedding(width, 1e-3, 1.0)
        self.positions = nn.Parameter(0.02 * torch.randn(_PATCHES_PER_SIDE**2, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHANNELS * _PATCH_SIZE**2))

    def forward(self, noised: Tensor, t: Tensor) -> Tensor:
        tokens = self.embed(noised).flatten(2).transpose(1, 2) + self.positions
        time = functional.silu(self.time(t))
        for block in self.blocks:
            tokens = block(tokens, time)
        patches = self.out(tokens).transpose(1, 2).unflatten(2, (_PATCHES_PER_SIDE, -1))
        return functional.pixel_shuffle(patches, _PATCH_SIZE)
