"""A policy over action chunks, for several robots and modes at once."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from raytrain_app.config.schema import Count, Natural, NonNegative, TaskSettings
from raytrain_app.core.batch import Batch, pad_last_axis
from raytrain_app.core.contract import Noise, Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import MODES, Chunks, DataSpec
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.models.policy import Inputs, Observation, PolicyNetwork
from raytrain_app.models.vision import PretrainedEncoder
from raytrain_app.tasks.checks import shaped_like
from raytrain_app.tasks.policy.objectives import OBJECTIVES
from raytrain_app.tasks.policy.request import PredictRequest

SCORES = (
    Term("action_error", "scored", baselines=("hold_error", "mean_action_error")),
    Term("hold_error", "scored"),
    Term("mean_action_error", "scored"),
)


class PolicySettings(TaskSettings):
    horizon: Annotated[int, Field(ge=1, le=4096)] = 16
    objective: Literal["flow", "ddpm", "regression"] = "flow"
    modes: dict[str, NonNegative] = Field(default={"policy": 1.0})
    history: Annotated[int, Field(ge=0, le=256)] = 0
    image_size: Annotated[int, Field(ge=16, le=1024)] = 96
    normalisation: Literal["mean_std", "min_max", "quantile"] = "mean_std"
    token: Literal["value", "step"] = "value"
    context_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    sampling_steps: Annotated[Count, Field(le=1000)] = 4
    temperature: NonNegative = 0.5
    scored_rows: Natural | None = 4096

    @field_validator("modes")
    @classmethod
    def _known(cls, modes: dict[str, float]) -> dict[str, float]:
        if unknown := [name for name in modes if name not in MODES]:
            raise ValueError(f"there is no mode {unknown[0]}. {suggest_nearest(unknown[0], MODES)}".rstrip("."))
        if not any(modes.values()):
            raise ValueError("give at least one mode a positive weight")
        return {name: modes[name] for name in MODES if modes.get(name)}


class PolicyTask(Task):
    """Actions and later states lie side by side in one chunk. A mode shows part of it, and asks for part."""

    Settings = PolicySettings
    default_model = PolicyNetwork

    def __init__(self, settings: PolicySettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._layout, self._objective = self.layout(settings), OBJECTIVES[settings.objective]()
        # Each term weighs as much as the share of samples that ask for it.
        total = sum(settings.modes.values())
        shares = [sum(w for name, w in settings.modes.items() if MODES[name][part]) / total for part in (1, 2)]
        self.terms = [Term(kind, kind, share) for kind, share in zip(("action", "state"), shares, strict=True) if share]
        self._acting = next((mode for mode in ("policy", "wam") if mode in settings.modes), None)
        self.metrics = SCORES if self._acting and settings.scored_rows != 0 else ()
        self._widths = [data.columns[name].shape[-1] for name in ("action", "next_states") if name in data.columns]
        self._told = any(robot.text is None for robot in data.robots.values())
        self._table = lru_cache(self._dimensions)

    @property
    def acts(self) -> bool:
        """Whether it has a mode that chooses actions from the observation alone."""
        return bool(self._acting)

    @classmethod
    def layout(cls, settings: PolicySettings) -> Chunks:
        return Chunks(**{name: getattr(settings, name) for name in Chunks.__dataclass_fields__})

    @classmethod
    def default_lr(cls, settings: PolicySettings) -> float:
        return 2e-3

    def offered_arguments(self) -> dict[str, Any]:
        settings, robots = self.settings, self.data.robots
        cameras = {name: len(robot.cameras) for name, robot in robots.items()}
        inputs = Inputs(settings.history, cameras, settings.image_size, self._told, self._layout.has_states)
        widths = {name: (robot.state.width, robot.action.width) for name, robot in robots.items()}
        return {"embodiments": widths, "horizon": settings.horizon, "inputs": inputs}

    def describe_model(self, model: nn.Module) -> Any:
        vision = None if self.settings.model else model.vision
        return vision.configuration() if isinstance(vision, PretrainedEncoder) else None

    def rebuild_model(self, description: Any) -> nn.Module:
        if not description or self.settings.model:
            return self.build_model()
        return PolicyNetwork(**self.model_factory()[1] | {"encoder_configuration": description})

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        modes = np.array([list(MODES).index(name) for name in self.data.modes])[samples.host.tags["mode"]]
        texts = [self.data.texts[each] for each in samples.host.tags["text"]]
        observation, clean = self._observe(samples, texts, modes), self._chunk(samples)
        # Padded steps repeat the episode's last frame and get their noise, so the network is not shown where the
        # episode ends, which it could not know when deployed.
        noised, time = self._objective.noised(clean, samples.noise)
        shown = observation if samples.validating else self._condition_dropout(observation, samples)
        asked = self._asked(observation)
        errors = self._objective.loss(self._call(model, shown, torch.where(asked, noised, clean), time) - clean)
        losses = {}
        parts = zip(("action", "state"), errors.split(self._widths, -1), asked.split(self._widths, -1), strict=False)
        for kind, error, real in parts:
            by_step = self.settings.token == "step"
            losses[kind] = torch.where(real, error, 0).sum(-1) / real.sum(-1).clamp(min=1) if by_step else error
        return losses | (self._scores(model, samples) if samples.validating and self.metrics else {})

    def predict(  # type: ignore[override]
        self,
        model: nn.Module,
        *,
        embodiment: str,
        state: Any,
        history: Any = None,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        mode: str | None = None,
        actions: Any = None,
        states: Any = None,
        seed: int | None = None,
    ) -> Any:
        """In raw units. A state `[D]` gives `[horizon, A]`, and `[B, D]` gives `[B, horizon, A]`."""
        ask, horizon, chosen = PredictRequest(self.data, embodiment, state), self.settings.horizon, mode or self._acting
        robot = ask.robot
        if chosen is None or chosen not in self.settings.modes:
            raise JobError(
                f"This model has no mode {mode or 'policy'}. Set mode= to: {format_list(self.settings.modes)}."
            )
        shows_states, asks_actions, asks_states = MODES[chosen]
        if (actions is None, states is None) != (asks_actions, not shows_states):
            takes = "states=" if shows_states else "neither actions= nor states=" if asks_actions else "actions="
            raise JobError(f"The mode {chosen} takes {takes}.")
        inputs = {name: np.zeros((len(ask.state), horizon, 0), np.float32) for name in ("action", "next_states")}
        inputs["state"] = robot.state.normalise(ask.state)
        inputs["history"] = robot.normalise_history(ask.history(history, self.settings.history), ask.state)
        if actions is not None:
            given = ask.steps(actions, "actions", horizon, robot.action.width)
            inputs["action"] = robot.normalise_actions(given, ask.state)
        if states is not None:
            inputs["next_states"] = robot.normalise_states(
                ask.steps(states, "states", horizon, robot.state.width), ask.state
            )
        columns = self.data.columns
        inputs = {
            name: pad_last_axis(each, columns[name].shape[-1]) for name, each in inputs.items() if name in columns
        }
        tags = {"embodiment": np.full(len(ask.state), self.data.embodiments.index(embodiment))}
        batch = Batch(inputs | ask.images(images), {}, {}, tags | {"key": Noise.keys(seed, len(ask.state))})
        chunk = self._sample(model, Samples(batch, next(model.parameters()).device), ask.texts(text), chosen)
        results = [robot.restore_actions(chunk, ask.state)] if asks_actions else []
        if asks_states and (mode or not asks_actions):
            results.append(robot.restore_states(chunk[..., self._widths[0] :], ask.state))
        results = [each[0] if ask.single else each for each in results]
        return results[0] if len(results) == 1 else tuple(results)

    def act(self, model: nn.Module, batch: Batch, device: torch.device) -> np.ndarray:
        """A sampled chunk for each row of a held-out batch, in raw units, padded like its `raw_action`."""
        texts = [self.data.texts[each] for each in batch.tags["text"]]
        chunk = self._sample(model, Samples(batch, device), texts, self._acting or "policy")
        raw = np.zeros_like(batch.inputs["raw_action"])
        for position in np.unique(batch.tags["embodiment"]):
            robot, own = self.data.robots[self.data.embodiments[position]], batch.tags["embodiment"] == position
            raw[own, :, : robot.action.width] = robot.restore_actions(chunk[own], batch.inputs["raw_state"][own])
        return raw

    def _scores(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        """Each step's mean absolute error. A NaN leaves a robot out of a baseline that it cannot have."""
        rows = np.flatnonzero(samples.host.tokens["scored"])
        errors = np.zeros((len(SCORES), *samples.host.masks["scored"].shape), np.float32)
        batch, device = samples.host.take(rows), samples["state"].device
        sampled = self.act(model, batch, device) if len(rows) else None
        for position in np.unique(batch.tags["embodiment"]):
            robot, own = self.data.robots[self.data.embodiments[position]], batch.tags["embodiment"] == position
            guesses = (sampled[own], robot.hold(batch.inputs["raw_state"][own]), np.array(robot.mean_action))  # type: ignore[index]
            true = batch.inputs["raw_action"][own, :, : robot.action.width]
            for error, guess in zip(errors, guesses, strict=True):
                error[rows[own]] = np.abs(guess[..., : robot.action.width] - true).mean(-1)
        return {f"val/{each.name}": torch.from_numpy(e).to(device) for each, e in zip(SCORES, errors, strict=True)}

    def _sample(self, model: nn.Module, samples: Samples, texts: list[str], mode: str) -> np.ndarray:
        observation = self._observe(samples, texts, np.full(len(texts), list(MODES).index(mode)))
        asked, given = self._asked(observation), self._chunk(samples)
        if MODES[mode][1] and not MODES[mode][0]:  # a held-out batch holds the answers
            given = torch.zeros_like(given)
        encoded = model.encode(observation) if inspect.ismethod(getattr(model, "encode", None)) else observation  # type: ignore[operator]
        chunk = self._objective.sample(
            lambda noised, time: self._call(model, encoded, torch.where(asked, noised, given), time),
            lambda: samples.noise.normal(*given.shape[1:]) * self.settings.temperature,
            self.settings.sampling_steps,
        )
        return chunk.cpu().numpy()

    def _observe(self, samples: Samples, texts: list[str], modes: np.ndarray) -> Observation:
        extras = {name: samples[name] for name in ("history", "images", "image_mask") if name in samples}
        if "images" in samples:
            extras["seen"] = samples.move(np.flatnonzero(samples.host.inputs["image_mask"]))
        return Observation(
            samples["state"], samples.embodiment, samples.groups, texts, **extras, mode=samples.move(modes)
        )

    def _condition_dropout(self, observation: Observation, samples: Samples) -> Observation:
        """Some samples lose their instruction or their history, since `predict` may be given neither."""
        share, history = self.settings.context_dropout, observation.history
        if self._told:
            only = [robot.text for robot in self.data.robots.values()]
            rows = zip(observation.text, samples.noise.on_host() >= share, samples.host.tags["embodiment"], strict=True)
            observation = replace(observation, text=[text if keep or only[robot] else "" for text, keep, robot in rows])
        if history is not None:
            observation = replace(observation, history=history * (samples.noise.uniform(1, 1) >= share))
        return observation

    def _dimensions(self, device: torch.device) -> Tensor:
        """`[embodiments, modes, 1, width]`: the dimensions of the chunk that are asked for."""
        robots, widest = [self.data.robots[name] for name in self.data.embodiments], self.data.columns["state"].shape[0]
        action = np.arange(self._widths[0]) < np.array([[robot.action.width] for robot in robots])
        state = np.arange(widest) < np.array([[robot.state.width] for robot in robots])
        asked = np.stack([np.hstack([action & mode[1], state & mode[2]]) for mode in MODES.values()], axis=1)
        return torch.tensor(asked[..., None, : sum(self._widths)], device=device)

    def _asked(self, observation: Observation) -> Tensor:
        return self._table(observation.state.device)[observation.embodiment, observation.mode]

    def _chunk(self, samples: Samples) -> Tensor:
        return torch.cat([samples["action"], samples["next_states"]], -1) if self._widths[1:] else samples["action"]

    def _call(self, model: Callable[..., Any], observation: Any, chunk: Tensor, time: Tensor) -> Tensor:
        if not self._widths[1:]:
            return shaped_like(model(observation, chunk, time), chunk, "the action chunk")
        actions, states = chunk.split(self._widths, -1)
        output = model(observation, actions, time, states=states)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise JobError("With modes beside `policy`, the model must return a pair: actions and states.")
        return torch.cat(
            [shaped_like(output[0], actions, "the action chunk"), shaped_like(output[1], states, "the state chunk")], -1
        )
