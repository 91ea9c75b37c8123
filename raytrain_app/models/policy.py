"""The default policy: one trunk shared by all robots, between input and output layers of their own."""

from dataclasses import dataclass
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.models.mlp import TimeEmbedding, trunk


@dataclass(frozen=True)
class Observation:
    """What a policy network is given. Vectors are normalised, and padded with zeros to the widest robot's."""

    state: Tensor  # [B, D]
    embodiment: Tensor  # [B], positions in the `embodiments` that the network was built with
    groups: dict[int, Tensor]  # the rows of each embodiment that is present


class Head(nn.Module):
    def __init__(self, state_width: int, action_width: int, horizon: int, width: int) -> None:
        super().__init__()
        self.state_width, self.action_width = state_width, action_width
        self.state = nn.Linear(state_width, width)
        self.actions = nn.Linear(horizon * action_width, width, bias=False)
        self.decode = nn.Linear(width, horizon * action_width)


class PolicyNetwork(nn.Module):
    def __init__(self, embodiments: dict[str, tuple[int, int]], horizon: int, width: int = 256, depth: int = 3) -> None:
        super().__init__()
        # Layers are stored by robot name, not position. A module's name cannot hold a dot.
        self.names = ["robot_" + quote(name, safe="").replace(".", "%2E") for name in embodiments]
        heads = (Head(*widths, horizon, width) for widths in embodiments.values())
        self.heads = nn.ModuleDict(dict(zip(self.names, heads, strict=True)))
        self.time = TimeEmbedding(width, 1.0, 100.0)
        self.trunk = trunk(width, depth)
        self.norm = nn.LayerNorm(width)

    def forward(self, observation: Observation, actions: Tensor, time: Tensor) -> Tensor:
        """Predicts the clean chunk `[B, horizon, A]` from one that is noise at time 0 and clean at time 1."""
        groups = observation.groups
        heads: list[Head] = [self.heads[self.names[each]] for each in groups]  # type: ignore[misc]
        order, sizes = torch.cat(list(groups.values())), [len(rows) for rows in groups.values()]
        # Early on the chunk is mostly noise, which would drown the state.
        states, chunks = observation.state[order].split(sizes), (actions * time[:, None, None])[order].split(sizes)
        encoded = [
            head.state(state[:, : head.state_width]) + head.actions(chunk[..., : head.action_width].flatten(1))
            for head, state, chunk in zip(heads, states, chunks, strict=True)
        ]
        hidden = self.norm(self.trunk(torch.cat(encoded) + self.time(time[order])))
        decoded = [
            functional.pad(
                head.decode(part).unflatten(1, (-1, head.action_width)), (0, actions.shape[-1] - head.action_width)
            )
            for head, part in zip(heads, hidden.split(sizes), strict=True)
        ]
        return torch.cat(decoded).index_select(0, order.argsort())
