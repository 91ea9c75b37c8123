"""The inputs of every policy network, and the default network. docs/policies.md has the contract for a user's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.core.spec import MODES
from raytrain_app.models.mlp import TimeEmbedding, trunk
from raytrain_app.models.text import HashedWords
from raytrain_app.models.text_encoder import PretrainedText
from raytrain_app.models.vision import FEATURES, PretrainedEncoder, SmallEncoder


@dataclass(frozen=True)
class Inputs:
    """Tells a network's constructor what the job's observations hold."""

    # This is the number of earlier states.
    history: int = 0
    # This is the number of cameras of each embodiment.
    cameras: Mapping[str, int] = field(default_factory=dict)
    image_size: int = 0
    # This is true if any robot has more than one instruction.
    text: bool = False
    # This is true if any mode shows or predicts the later states.
    states: bool = False
    # This is the number of earlier frames of each camera.
    image_history: int = 0
    # These are the instructions that each embodiment is trained on.
    instructions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # This is true if the default network also learns how large its errors are.
    uncertainty: bool = False


@dataclass(frozen=True)
class Observation:
    """What a policy sees of a batch. Vectors are normalised, and padded with zeros to the widest robot's width."""

    # The current states are `[B, D]`.
    state: Tensor
    # These are `[B]` indices into the `embodiments` that the network was built with.
    embodiment: Tensor
    # This maps the index of each embodiment that is present to its rows.
    groups: dict[int, Tensor]
    # Each sample has one instruction, which may be empty.
    text: Sequence[str] = ()
    # The earlier states are `[B, history, D]` differences from the current state, with the oldest first.
    history: Tensor | None = None
    # The frames are uint8 `[B, cameras, 3, size, size]`.
    images: Tensor | None = None
    # This `[B, cameras]` mask is false where a frame is missing.
    image_mask: Tensor | None = None
    # These are the indices at which the flattened `image_mask` is true. They are computed on the host, because
    # `nonzero` on the mask would wait for the device.
    seen: Tensor | None = None
    # These are `[B]` indices into `MODES`.
    mode: Tensor | None = None
    # A network's `encode` may put anything here.
    features: Any = None
    # The earlier frames are uint8 `[B, image_history, cameras, 3, size, size]`, with the oldest first.
    image_history: Tensor | None = None
    # These two are to `image_history` what `image_mask` and `seen` are to `images`.
    image_history_mask: Tensor | None = None
    seen_history: Tensor | None = None


class Head(nn.Module):
    """The input and output layers of one robot. `widths` holds the widths of its state and of its action."""

    def __init__(self, widths: tuple[int, int], cameras: int, horizon: int, inputs: Inputs, width: int) -> None:
        super().__init__()
        state_width, action_width = widths
        self.state_width = state_width
        # This holds the width of each chunk that the robot has.
        self.chunks = {"actions": action_width}
        if inputs.states:
            self.chunks["states"] = state_width

        self.state = nn.Linear(state_width, width)
        self.history = nn.Linear(inputs.history * state_width, width, bias=False) if inputs.history else None
        camera_width = (1 + inputs.image_history) * FEATURES
        self.cameras = nn.ModuleList(nn.Linear(camera_width, width, bias=False) for _ in range(cameras))
        # `read` holds the input projection of each chunk, and `write` holds its output projection.
        self.read = nn.ModuleDict()
        for name, chunk_width in self.chunks.items():
            self.read[name] = nn.Linear(horizon * chunk_width, width, bias=False)
        self.write = nn.ModuleDict()
        for name, chunk_width in self.chunks.items():
            self.write[name] = nn.Linear(width, horizon * chunk_width)
        # These projections estimate the error of each value that `write` gives. Only training uses them.
        self.uncertainty = nn.ModuleDict()
        if inputs.uncertainty:
            for name, chunk_width in self.chunks.items():
                projection = nn.Linear(width, horizon * chunk_width)
                nn.init.zeros_(projection.weight)
                nn.init.zeros_(projection.bias)
                self.uncertainty[name] = projection

    def embed_observation(self, state: Tensor, history: Tensor | None, image_features: Tensor | None) -> Tensor:
        """Returns the sum of the embeddings of the state, the history and each camera, as `[B, width]`."""
        hidden = self.state(state[:, : self.state_width])
        if self.history is not None and history is not None:
            hidden = hidden + self.history(history[..., : self.state_width].flatten(1))
        if image_features is not None:
            for slot, projection in enumerate(self.cameras):
                hidden = hidden + projection(image_features[:, slot])
        return hidden

    def embed_chunk(self, name: str, chunk: Tensor) -> Tensor:
        """Projects a padded chunk of "actions" or "states" to `[B, width]`."""
        unpadded = chunk[..., : self.chunks[name]]
        return self.read[name](unpadded.flatten(1))

    def decode_chunk(self, name: str, hidden: Tensor, padded_width: int, is_uncertainty: bool = False) -> Tensor:
        """Projects the trunk's output to a chunk `[B, horizon, padded_width]` of "actions" or "states"."""
        chunk_width = self.chunks[name]
        projections = self.uncertainty if is_uncertainty else self.write
        chunk = projections[name](hidden).unflatten(1, (-1, chunk_width))
        return functional.pad(chunk, (0, padded_width - chunk_width))


class _Encoding(NamedTuple):
    """An encoded observation. Its rows are sorted by robot, so that each head works on one slice of them."""

    # These are the heads of the robots that are present.
    heads: list[Head]
    # Indexing a batch with this sorts it by robot.
    order: Tensor
    # This is the number of rows for each of `heads`.
    group_sizes: list[int]
    hidden: Tensor


class PolicyNetwork(nn.Module):
    """The default policy. Each robot has its own input and output layers, and all use the same residual trunk.

    `embodiments` maps each robot's name to the widths of its state and its action. `encoder` and `text_encoder` name
    Hugging Face models, and docs/cameras.md explains them and their options. With `encoder_configuration` or
    `text_encoder_configuration`, that model is built from what an export stores, and is not downloaded.
    """

    def __init__(
        self,
        embodiments: dict[str, tuple[int, int]],
        horizon: int,
        inputs: Inputs,
        width: int = 256,
        depth: int = 3,
        encoder: str | None = None,
        encoder_configuration: Mapping[str, Any] | None = None,
        train_encoder: bool = False,
        text_encoder: str | None = None,
        text_encoder_configuration: Mapping[str, Any] | None = None,
        match_text: bool = True,
    ) -> None:
        super().__init__()
        # Heads are stored under their robot's name, so that their weights do not depend on the order of the robots.
        self.names = [_head_name(embodiment) for embodiment in embodiments]
        self.heads = nn.ModuleDict()
        for embodiment, widths in embodiments.items():
            cameras = inputs.cameras.get(embodiment, 0)
            self.heads[_head_name(embodiment)] = Head(widths, cameras, horizon=horizon, inputs=inputs, width=width)
        self.time = TimeEmbedding(width, slowest=1.0, fastest=100.0)
        self.trunk = trunk(width, depth)
        self.norm = nn.LayerNorm(width)
        self.text: HashedWords | PretrainedText | None = None
        if inputs.text and text_encoder:
            instructions = [inputs.instructions.get(embodiment, ()) for embodiment in embodiments]
            self.text = PretrainedText(text_encoder, width, instructions, match_text, text_encoder_configuration)
        elif inputs.text:
            self.text = HashedWords(width)

        self.mode: nn.Embedding | None = None
        if inputs.states:
            self.mode = nn.Embedding.from_pretrained(torch.zeros(len(MODES), width), freeze=False)
            # The buffer `asked` is `[modes, 2]`. It says whether each mode predicts the actions, and the states.
            is_predicted = [(mode.predicts_actions, mode.predicts_states) for mode in MODES.values()]
            self.register_buffer("asked", torch.tensor(is_predicted), persistent=False)

        self.vision: nn.Module | None = None
        has_cameras = any(inputs.cameras.values())
        if has_cameras and encoder:
            self.vision = PretrainedEncoder(encoder, inputs.image_size, encoder_configuration, train_encoder)
            if train_encoder:
                # `finetune.lora` adapts only this part, so the rest of the network trains whole.
                self.lora_target = "vision.backbone"
        elif has_cameras:
            self.vision = SmallEncoder()

    def encode(self, observation: Observation) -> Observation:
        """Returns the observation with its `features` filled in. This work is the same at every step of sampling."""
        groups = observation.groups
        heads = [cast(Head, self.heads[self.names[embodiment]]) for embodiment in groups]
        order = torch.cat(list(groups.values()))
        group_sizes = [len(rows) for rows in groups.values()]

        image_features = self._encode_images(observation)
        states = observation.state[order].split(group_sizes)
        histories = _split_by_robot(observation.history, order, group_sizes)
        features_by_robot = _split_by_robot(image_features, order, group_sizes)
        embeddings = []
        for head, state, history, features in zip(heads, states, histories, features_by_robot, strict=True):
            embeddings.append(head.embed_observation(state, history, features))

        hidden = torch.cat(embeddings)
        if isinstance(self.text, PretrainedText):
            hidden = hidden + self.text(observation.text, observation.embodiment)[order]
        elif self.text is not None:
            hidden = hidden + self.text(observation.text)[order]
        if self.mode is not None:
            hidden = hidden + self.mode(observation.mode)[order]
        return replace(observation, features=_Encoding(heads, order, group_sizes, hidden))

    def forward(
        self,
        observation: Observation,
        actions: Tensor,
        time: Tensor,
        states: Tensor | None = None,
        with_uncertainty: bool = False,
    ) -> Any:
        """Predicts the clean chunks `[B, horizon, width]` from chunks that are noise at time 0 and clean at time 1.

        It returns the actions, or the pair of actions and states if it is given `states`. With `with_uncertainty`, it
        returns the chunks joined along their last axis, and a tensor of that shape which estimates their errors.
        """
        encoding: _Encoding = observation.features or self.encode(observation).features
        chunks = {"actions": actions}
        if states is not None:
            chunks["states"] = states

        hidden = encoding.hidden + self.time(time[encoding.order])
        for chunk_index, (name, chunk) in enumerate(chunks.items()):
            # At early times a predicted chunk is mostly noise, which would drown the state, so it is scaled by the
            # time. A chunk that the mode does not predict has no noise, and keeps its scale.
            gate = time
            if states is not None:
                is_predicted = self.get_buffer("asked")[observation.mode, chunk_index]
                gate = torch.where(is_predicted, time, 1)
            hidden = hidden + _embed_chunk(encoding, name, chunk * gate[:, None, None])
        hidden = self.norm(self.trunk(hidden))

        predictions = _decode_chunks(encoding, hidden, chunks)
        if with_uncertainty:
            uncertainties = _decode_chunks(encoding, hidden, chunks, is_uncertainty=True)
            return torch.cat(list(predictions.values()), dim=-1), torch.cat(list(uncertainties.values()), dim=-1)
        if states is None:
            return predictions["actions"]
        return predictions["actions"], predictions["states"]

    def _encode_images(self, observation: Observation) -> Tensor | None:
        """Returns features `[B, cameras, (1 + image_history) * FEATURES]`, or None without cameras.

        An earlier frame gives the difference of its features from the current ones. A missing frame gives zeros.
        """
        if self.vision is None or observation.images is None or observation.seen is None:
            return None
        current = _encode_frames(self.vision, observation.images, observation.seen)
        earlier_frames = observation.image_history
        if earlier_frames is None:
            return current
        earlier = _encode_frames(self.vision, earlier_frames, cast(Tensor, observation.seen_history))
        has_both = cast(Tensor, observation.image_history_mask) & cast(Tensor, observation.image_mask)[:, None]
        changes = (earlier - current[:, None]) * has_both[..., None]
        return torch.cat([current, *changes.unbind(dim=1)], dim=-1)


def _encode_frames(encoder: nn.Module, frames: Tensor, present_indices: Tensor) -> Tensor:
    """Maps frames `[..., 3, size, size]` to `[..., FEATURES]`. Only those at the flat indices are encoded."""
    leading_shape = frames.shape[:-3]
    if len(present_indices) == 0:
        # With None the heads would skip their camera layers. Whether those layers get a gradient would then
        # depend on how the batch is split into micro-batches.
        return torch.zeros(*leading_shape, FEATURES, device=frames.device)
    present_features = encoder(frames.flatten(0, -4)[present_indices])
    features = present_features.new_zeros(leading_shape.numel(), FEATURES)
    return features.index_copy(0, present_indices, present_features).unflatten(0, leading_shape)


def _head_name(embodiment: str) -> str:
    """Returns the module name of a robot's head. It is percent-encoded, since a module's name cannot hold a dot."""
    return "robot_" + quote(embodiment, safe="").replace(".", "%2E")


def _split_by_robot(values: Tensor | None, order: Tensor, group_sizes: list[int]) -> Sequence[Tensor | None]:
    """Returns each robot's rows of an optional input. If the input is absent, each robot gets None."""
    if values is None:
        return [None] * len(group_sizes)
    return values[order].split(group_sizes)


def _embed_chunk(encoding: _Encoding, name: str, chunk: Tensor) -> Tensor:
    """Embeds each row of a chunk with its robot's head. The result is sorted by robot."""
    parts = chunk[encoding.order].split(encoding.group_sizes)
    return torch.cat([head.embed_chunk(name, part) for head, part in zip(encoding.heads, parts, strict=True)])


def _decode_chunks(
    encoding: _Encoding, hidden: Tensor, chunks: Mapping[str, Tensor], is_uncertainty: bool = False
) -> dict[str, Tensor]:
    """Decodes the trunk's output to a prediction shaped like each chunk, with the rows back in the batch's order."""
    parts = hidden.split(encoding.group_sizes)
    inverse_order = encoding.order.argsort()
    predictions = {}
    for name, chunk in chunks.items():
        decoded = []
        for head, part in zip(encoding.heads, parts, strict=True):
            decoded.append(head.decode_chunk(name, part, padded_width=chunk.shape[-1], is_uncertainty=is_uncertainty))
        predictions[name] = torch.cat(decoded).index_select(0, inverse_order)
    return predictions
