"""Models for the tables of `datasets.table`, whose matrices are just large enough to be deferred."""

import torch
import torch.distributed as dist
from torch import nn

from raytrain_app.engine.guard import buffers
from tests.support import toys

WIDTH = 512


class Wide(nn.Module):
    """It has every kind of tensor that the meta device would leave without values, and obeys the fault codes."""

    def __init__(self, depth=2, width=WIDTH):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.mix = nn.Linear(width, width, bias=False)
        self.unmix = nn.Linear(width, width, bias=False)
        self.unmix.weight = self.mix.weight
        self.last = nn.Linear(width, 2)
        self.register_buffer("table", torch.randn(width, width) / width, persistent=False)
        self.shift = torch.randn(width, width)
        self.gain = nn.Parameter(torch.rand(width))
        self.gains = [self.gain]

    def forward(self, x):
        hidden = toys.spoil(self.first(x[:, 1:]), code=x[:, 0]) * self.gains[0]
        hidden = self.unmix(self.mix(self.layers(hidden)).relu()) + hidden @ self.table
        return self.last(hidden + self.shift[0].to(x.device) / 10)


def drawn_by_each_rank():
    model = Wide()
    generator = torch.Generator().manual_seed(dist.get_rank())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02, generator=generator)
    return model


def transposed_in_place():
    model = Wide()
    model.mix.weight.data.t_()
    return model


def with_a_hook():
    model = Wide()
    model.mix.weight.register_hook(torch.zeros_like)
    return model


def shard_all_frozen_weights():
    """Call it in a rank. The smallest 128 MiB of frozen weights would otherwise stay whole."""
    buffers.MAX_REPLICATED_BYTES = 0
