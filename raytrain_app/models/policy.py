"""What every policy network is given, and the default one: a shared trunk between each robot's own layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.core.spec import MODES
from raytrain_app.models.mlp import TimeEmbedding, trunk
from raytrain_app.models.text import HashedWords
from raytrain_app.models.vision import FEATURES, PretrainedEncoder, SmallEncoder


@dataclass(frozen=True)
class Inputs:
    """What a job's observations hold, for building a network."""

    history: int = 0
    cameras: Mapping[str, int] = field(default_factory=dict)  # how many each embodiment has
    image_size: int = 0
    text: bool = False  # whether any robot has more than one instruction
    states: bool = False  # whether any mode shows or asks for later states


@dataclass(frozen=True)
class Observation:
    """Vectors are normalised, and padded with zeros to the widest robot's. docs/policies.md has the contract."""

    state: Tensor  # [B, D]
    embodiment: Tensor  # [B], positions in the `embodiments` that the network was built with
    groups: dict[int, Tensor]  # the rows of each embodiment that is present
    text: Sequence[str] = ()
    history: Tensor | None = None  # [B, history, D], oldest first, as differences from the state
    images: Tensor | None = None  # [B, cameras, 3, size, size] bytes
    image_mask: Tensor | None = None  # [B, cameras]
    seen: Tensor | None = None  # where that mask, flattened, is true. Finding it there would wait for the device.
    mode: Tensor | None = None  # [B], positions in MODES
    features: Any = None  # for a network's `encode` to fill


class Head(nn.Module):
    def __init__(self, widths: tuple[int, int], cameras: int, horizon: int, inputs: Inputs, width: int) -> None:
        super().__init__()
        state, action = widths
        self.state_width = state
        self.state = nn.Linear(state, width)
        self.history = nn.Linear(inputs.history * state, width, bias=False) if inputs.history else None
        self.cameras = nn.ModuleList(nn.Linear(FEATURES, width, bias=False) for _ in range(cameras))
        self.chunks = {"actions": action} | ({"states": state} if inputs.states else {})
        self.read = nn.ModuleDict({name: nn.Linear(horizon * n, width, bias=False) for name, n in self.chunks.items()})
        self.write = nn.ModuleDict({name: nn.Linear(width, horizon * n) for name, n in self.chunks.items()})

    def see(self, state: Tensor, history: Tensor | None, views: Tensor | None) -> Tensor:
        hidden = self.state(state[:, : self.state_width])
        if self.history is not None and history is not None:
            hidden = hidden + self.history(history[..., : self.state_width].flatten(1))
        for slot, camera in enumerate(self.cameras if views is not None else ()):
            hidden = hidden + camera(views[:, slot])  # type: ignore[index]
        return hidden


class PolicyNetwork(nn.Module):
    def __init__(
        self,
        embodiments: dict[str, tuple[int, int]],
        horizon: int,
        inputs: Inputs,
        width: int = 256,
        depth: int = 3,
        encoder: str | None = None,
        encoder_configuration: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        # Layers are stored by robot name, not position. A module's name cannot hold a dot.
        self.names = ["robot_" + quote(name, safe="").replace(".", "%2E") for name in embodiments]
        heads = (Head(each, inputs.cameras.get(name, 0), horizon, inputs, width) for name, each in embodiments.items())
        self.heads = nn.ModuleDict(dict(zip(self.names, heads, strict=True)))
        self.time = TimeEmbedding(width, 1.0, 100.0)
        self.trunk = trunk(width, depth)
        self.norm = nn.LayerNorm(width)
        self.text = HashedWords(width) if inputs.text else None
        self.mode = (
            nn.Embedding.from_pretrained(torch.zeros(len(MODES), width), freeze=False) if inputs.states else None
        )
        if inputs.states:
            self.register_buffer("asked", torch.tensor([mode[1:] for mode in MODES.values()]), persistent=False)
        self.vision: nn.Module | None = None
        if any(inputs.cameras.values()):
            self.vision = (
                PretrainedEncoder(encoder, inputs.image_size, encoder_configuration) if encoder else SmallEncoder()
            )

    def encode(self, observation: Observation) -> Observation:
        """The work that is the same at every step of sampling. Rows are sorted by robot from here on."""
        groups = observation.groups
        order, sizes = torch.cat(list(groups.values())), [len(rows) for rows in groups.values()]
        given = (observation.state, observation.history, self._views(observation))
        parts = [[None] * len(sizes) if each is None else each[order].split(sizes) for each in given]
        heads: list[Head] = [self.heads[self.names[each]] for each in groups]  # type: ignore[misc]
        hidden = torch.cat([head.see(*own) for head, *own in zip(heads, *parts, strict=True)])
        if self.text is not None:
            hidden = hidden + self.text(observation.text)[order]
        if self.mode is not None:
            hidden = hidden + self.mode(observation.mode)[order]
        return replace(observation, features=(heads, order, sizes, hidden))

    def _views(self, observation: Observation) -> Tensor | None:
        """`[B, cameras, FEATURES]`, with zeros for a missing frame."""
        images, seen = observation.images, observation.seen
        if self.vision is None or images is None or seen is None:
            return None
        if not len(seen):  # not None, or which layers count as used would depend on the micro-batch
            return observation.state.new_zeros(*images.shape[:2], FEATURES)
        features = self.vision(images.flatten(0, 1)[seen])
        views = features.new_zeros(images.shape[0] * images.shape[1], FEATURES).index_copy(0, seen, features)
        return views.unflatten(0, images.shape[:2])

    def forward(self, observation: Observation, actions: Tensor, time: Tensor, states: Tensor | None = None) -> Any:
        """Predicts the clean chunks `[B, horizon, width]` from ones that are noise at time 0 and clean at time 1."""
        heads, order, sizes, hidden = observation.features or self.encode(observation).features
        chunks = {"actions": actions} | ({} if states is None else {"states": states})
        hidden = hidden + self.time(time[order])
        for position, (name, chunk) in enumerate(chunks.items()):
            # Early on, a chunk that is asked for is mostly noise, which would drown the state.
            gate = (
                time if states is None else torch.where(self.get_buffer("asked")[observation.mode, position], time, 1)
            )
            pairs = zip(heads, (chunk * gate[:, None, None])[order].split(sizes), strict=True)
            hidden = hidden + torch.cat([h.read[name](part[..., : h.chunks[name]].flatten(1)) for h, part in pairs])
        parts, back, results = self.norm(self.trunk(hidden)).split(sizes), order.argsort(), []
        for name, chunk in chunks.items():
            written = [
                h.write[name](part).unflatten(1, (-1, h.chunks[name])) for h, part in zip(heads, parts, strict=True)
            ]
            wide = [functional.pad(each, (0, chunk.shape[-1] - each.shape[-1])) for each in written]
            results.append(torch.cat(wide).index_select(0, back))
        return results[0] if states is None else tuple(results)
