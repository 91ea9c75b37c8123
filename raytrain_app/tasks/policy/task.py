"""The `policy` task: its losses, and the sampling of chunks for validation and for `predict`."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import MODES, Chunks, DataSpec
from raytrain_app.errors import JobError, format_list
from raytrain_app.models.policy import Inputs, Observation, PolicyNetwork
from raytrain_app.models.text_encoder import PretrainedText
from raytrain_app.models.vision import PretrainedEncoder
from raytrain_app.tasks.checks import shaped_like
from raytrain_app.tasks.policy.doubts import InputChecker, UnseenInputWarning, idle_setting_notes, known_texts
from raytrain_app.tasks.policy.objectives import OBJECTIVES, weigh_by_uncertainty
from raytrain_app.tasks.policy.observation import build_observation, drop_context
from raytrain_app.tasks.policy.request import PredictRequest
from raytrain_app.tasks.policy.scores import SCORES, open_loop_errors, robots_in
from raytrain_app.tasks.policy.settings import PolicySettings

_MODE_INDICES = {name: index for index, name in enumerate(MODES)}
# These modes choose actions from the observation alone. The first that a job has is its default for sampling.
_ACTING_MODES = ("policy", "wam")
_TEXT_CONFIGURATION = "text_encoder_configuration"


class PolicyTask(Task):
    """Trains one network to predict chunks for several robots and modes at once.

    A chunk is `[B, horizon, width]`. Its last axis holds the actions and then, if any mode needs them, the later
    states. A sample's mode decides which of those dimensions are predicted. Only the predicted ones get noise.
    """

    Settings = PolicySettings
    default_model = PolicyNetwork

    def __init__(self, settings: PolicySettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._layout = self.layout(settings)
        self._objective = OBJECTIVES[settings.objective](settings.time_power)
        self._acting_mode = next((mode for mode in _ACTING_MODES if mode in settings.modes), None)
        self.terms = _loss_terms(settings.modes)
        self.metrics = SCORES if self.acts and settings.scored_rows != 0 else ()

        self._has_states = "next_states" in data.columns
        self._action_width = data.columns["action"].shape[-1]
        # These are the padded widths of the parts of a chunk.
        self._part_widths = [self._action_width]
        if self._has_states:
            self._part_widths.append(data.columns["next_states"].shape[-1])
        # A robot has no `text` of its own if it has several instructions, which the network must then tell apart.
        self._uses_text = any(robot.text is None for robot in data.robots.values())
        # The table is built once for each device.
        self._prediction_mask_table = lru_cache(self._build_prediction_mask_table)
        self._input_checker = lru_cache(partial(InputChecker, settings, data))

    @property
    def acts(self) -> bool:
        """Returns whether the policy has a mode that chooses actions from the observation alone."""
        return self._acting_mode is not None

    @classmethod
    def layout(cls, settings: PolicySettings) -> Chunks:
        names = {field.name for field in fields(Chunks)} & PolicySettings.model_fields.keys()
        return Chunks(**{name: getattr(settings, name) for name in names})

    @classmethod
    def default_lr(cls, settings: PolicySettings) -> float:
        return 2e-3

    def job_notes(self) -> Sequence[Note]:
        return idle_setting_notes(self.settings, self.data, uses_text=self._uses_text, acts=self.acts)

    def offered_arguments(self) -> dict[str, Any]:
        robots = self.data.robots
        inputs = Inputs(
            history=self.settings.history,
            cameras={name: len(robot.cameras) for name, robot in robots.items()},
            image_size=self.settings.image_size,
            text=self._uses_text,
            states=self._layout.has_states,
            uncertainty=self.settings.loss_weighting == "uncertainty",
            image_history=self.settings.image_history,
            instructions={name: known_texts(robot, self.data) for name, robot in robots.items()},
        )
        embodiments = {name: (robot.state.width, robot.action.width) for name, robot in robots.items()}
        return {"embodiments": embodiments, "horizon": self.settings.horizon, "inputs": inputs}

    def describe_model(self, model: nn.Module) -> Any:
        """Returns the configurations of the default network's pretrained encoders, if it has any."""
        if self.settings.model:
            return None
        vision = model.vision.configuration() if isinstance(model.vision, PretrainedEncoder) else None
        if text_encoder := _text_encoder(model):
            return {"encoder_configuration": vision, _TEXT_CONFIGURATION: text_encoder.configuration()}
        return vision

    def rebuild_model(self, description: Any) -> nn.Module:
        """Builds the pretrained encoders from their stored configurations, so that nothing is downloaded."""
        if not description or self.settings.model:
            return self.build_model()
        _, arguments = self.model_factory()
        stored = description if _TEXT_CONFIGURATION in description else {"encoder_configuration": description}
        return PolicyNetwork(**(arguments | stored))

    def build_model(self) -> nn.Module:
        model = super().build_model()
        if text_encoder := _text_encoder(model):
            # No step then runs the encoder, which may be sharded or rounded by that time.
            text_encoder.remember(self.data.texts)
        return model

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        # A mode tag is an index into the job's modes, but the network takes an index into all of `MODES`.
        mode_index_by_tag = np.array([_MODE_INDICES[name] for name in self.data.modes])
        mode_indices = mode_index_by_tag[samples.host.tags["mode"]]
        observation = build_observation(samples, self._texts(samples.host), mode_indices)
        x0 = self._chunk(samples)
        # Steps past the end of an episode repeat its last frame, and get noise like any other. The network therefore
        # cannot see where the episode ends, which it could not know when deployed.
        x_t, time = self._objective.add_noise(x0, samples.noise)
        if not samples.validating:
            observation = drop_context(observation, samples, self.data, self.settings.context_dropout)
        is_predicted = self._prediction_mask(observation)
        element_losses = self._element_losses(model, observation, torch.where(is_predicted, x_t, x0), time, x0=x0)

        losses = self._losses_by_kind(element_losses, is_predicted)
        if samples.validating and self.metrics:
            device = samples["state"].device
            errors = open_loop_errors(samples.host, self.data, partial(self.act, model, device=device))
            for name, values in errors.items():
                losses[f"val/{name}"] = torch.from_numpy(values).to(device)
        return losses

    def predict(  # type: ignore[override]
        self,
        model: nn.Module,
        *,
        embodiment: str,
        state: Any,
        history: Any = None,
        images: Any = None,
        image_history: Any = None,
        text: str | Sequence[str] | None = None,
        mode: str | None = None,
        actions: Any = None,
        states: Any = None,
        seed: int | None = None,
    ) -> Any:
        """Samples a chunk in raw units. A state `[D]` gives `[horizon, A]`, and `[B, D]` gives `[B, horizon, A]`.

        It returns what the mode predicts: the actions, the states, or the pair of both. Without `mode`, it returns
        only the actions.
        """
        request = PredictRequest(self.data, embodiment, state)
        mode_name = mode or self._acting_mode
        if mode_name is None or mode_name not in self.settings.modes:
            raise JobError(
                f"This model has no mode {mode or 'policy'}. Set mode= to: {format_list(self.settings.modes)}."
            )
        _check_mode_arguments(mode_name, has_actions=actions is not None, has_states=states is not None)
        batch = request.to_batch(
            self._layout,
            history=history,
            actions=actions,
            states=states,
            images=images,
            image_history=image_history,
            seed=seed,
        )
        checker = self._input_checker(embodiment, _text_encoder(model))
        doubts = request.doubts(checker, batch, history=history, states=states, text=text)
        for doubt in doubts + checker.image_history_doubts(is_given=bool(image_history)):
            # The level points past `Trained.predict`, at the user's own call.
            warnings.warn(doubt, UnseenInputWarning, stacklevel=3)
        samples = Samples(batch, next(model.parameters()).device)
        chunk = self._sample(model, samples, texts=request.texts(text), mode_name=mode_name)

        outputs = []
        if MODES[mode_name].predicts_actions:
            outputs.append(request.robot.restore_actions(chunk, request.state))
        if mode and MODES[mode_name].predicts_states:
            outputs.append(request.robot.restore_states(chunk[..., self._action_width :], request.state))
        if request.is_single:
            outputs = [output[0] for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def act(self, model: nn.Module, batch: Batch, device: torch.device) -> np.ndarray:
        """Samples actions for each row of a held-out batch. They are in raw units, and padded like its `raw_action`."""
        mode_name = self._acting_mode or "policy"
        chunk = self._sample(model, Samples(batch, device), texts=self._texts(batch), mode_name=mode_name)
        raw_actions = np.zeros_like(batch.inputs["raw_action"])
        for robot, row_mask in robots_in(batch, self.data):
            raw_state = batch.inputs["raw_state"][row_mask]
            raw_actions[row_mask, :, : robot.action.width] = robot.restore_actions(chunk[row_mask], raw_state)
        return raw_actions

    def _element_losses(
        self, model: nn.Module, observation: Observation, chunk: Tensor, time: Tensor, x0: Tensor
    ) -> Tensor:
        """Returns the loss of each value of the clean chunk `x0`, which the network predicts from `chunk`."""
        if not self.settings.weighs_by_uncertainty:
            return self._objective.loss(self._call_model(model, observation, chunk, time) - x0)
        actions, *states = chunk.split(self._part_widths, dim=-1)
        predicted_x0, uncertainty = model(observation, actions, time, *states, with_uncertainty=True)
        return weigh_by_uncertainty(self._objective.loss(predicted_x0 - x0), uncertainty)

    def _losses_by_kind(self, element_losses: Tensor, is_predicted: Tensor) -> dict[str, Tensor]:
        """Splits a chunk's losses into those of the actions and those of any states, with one loss for each token."""
        kinds = ("action", "state") if self._has_states else ("action",)
        parts = element_losses.split(self._part_widths, dim=-1)
        masks = is_predicted.split(self._part_widths, dim=-1)
        losses = {}
        for kind, part, mask in zip(kinds, parts, masks, strict=True):
            if self.settings.token == "step":
                # A whole step is one token, whose loss is the mean over its predicted dimensions.
                losses[kind] = torch.where(mask, part, 0).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)
            else:
                losses[kind] = part
        return losses

    def _sample(self, model: nn.Module, samples: Samples, texts: list[str], mode_name: str) -> np.ndarray:
        """Generates a chunk for each sample in one mode, in the model's units."""
        mode_indices = np.full(len(texts), _MODE_INDICES[mode_name])
        observation = build_observation(samples, texts, mode_indices)
        is_predicted = self._prediction_mask(observation)
        shown_chunk = self._chunk(samples)
        if mode_name in _ACTING_MODES:
            # These modes are shown no part of the chunk, but a held-out batch holds the true one.
            shown_chunk = torch.zeros_like(shown_chunk)
        # A network may have an `encode` method, for the work that is the same at every step.
        encode = getattr(model, "encode", None)
        encoded = encode(observation) if inspect.ismethod(encode) else observation

        def denoise(x_t: Tensor, time: Tensor) -> Tensor:
            return self._call_model(model, encoded, torch.where(is_predicted, x_t, shown_chunk), time)

        def draw_noise() -> Tensor:
            return samples.noise.normal(*shown_chunk.shape[1:]) * self.settings.temperature

        return self._objective.sample(denoise, draw_noise, self.settings.sampling_steps).cpu().numpy()

    def _prediction_mask(self, observation: Observation) -> Tensor:
        """Returns a mask `[B, 1, width]` of the dimensions that each sample's robot has and its mode predicts."""
        table = self._prediction_mask_table(observation.state.device)
        return table[observation.embodiment, observation.mode]

    def _build_prediction_mask_table(self, device: torch.device) -> Tensor:
        """Returns the prediction mask of every robot in every mode, as `[embodiments, modes, 1, width]`."""
        robots = [self.data.robots[name] for name in self.data.embodiments]
        action_widths = np.array([robot.action.width for robot in robots])
        state_widths = np.array([robot.state.width for robot in robots])
        action_mask = np.arange(self._action_width) < action_widths[:, None]
        state_mask = np.arange(self.data.columns["state"].shape[0]) < state_widths[:, None]
        masks = []
        for mode in MODES.values():
            masks.append(np.hstack([action_mask & mode.predicts_actions, state_mask & mode.predicts_states]))
        # The slice drops the states if the chunk has none.
        table = np.stack(masks, axis=1)[..., None, : sum(self._part_widths)]
        return torch.tensor(table, device=device)

    def _texts(self, batch: Batch) -> list[str]:
        return [self.data.texts[index] for index in batch.tags["text"]]

    def _chunk(self, samples: Samples) -> Tensor:
        if self._has_states:
            return torch.cat([samples["action"], samples["next_states"]], dim=-1)
        return samples["action"]

    def _call_model(self, model: Callable[..., Any], observation: Any, chunk: Tensor, time: Tensor) -> Tensor:
        """Returns the predicted clean chunk. The network takes and returns the actions and the states separately."""
        if not self._has_states:
            return shaped_like(model(observation, chunk, time), chunk, "the action chunk")
        actions, states = chunk.split(self._part_widths, dim=-1)
        output = model(observation, actions, time, states=states)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise JobError("With modes beside `policy`, the model must return a pair: actions and states.")
        predicted_actions, predicted_states = output
        predicted_actions = shaped_like(predicted_actions, actions, "the action chunk")
        predicted_states = shaped_like(predicted_states, states, "the state chunk")
        return torch.cat([predicted_actions, predicted_states], dim=-1)


def _loss_terms(mode_weights: Mapping[str, float]) -> list[Term]:
    """Returns the terms for the actions and the states. Each is weighted by the fraction of samples that predict it."""
    total_weight = sum(mode_weights.values())
    action_weight = sum(weight for name, weight in mode_weights.items() if MODES[name].predicts_actions)
    state_weight = sum(weight for name, weight in mode_weights.items() if MODES[name].predicts_states)
    terms = [
        Term("action", kind="action", weight=action_weight / total_weight),
        Term("state", kind="state", weight=state_weight / total_weight),
    ]
    return [term for term in terms if term.weight]


def _text_encoder(model: nn.Module) -> PretrainedText | None:
    text = getattr(model, "text", None)
    return text if isinstance(text, PretrainedText) else None


def _check_mode_arguments(mode_name: str, has_actions: bool, has_states: bool) -> None:
    """Checks that `predict` was given exactly the chunks that the mode is shown."""
    mode = MODES[mode_name]
    shows_actions = not mode.predicts_actions
    if has_actions == shows_actions and has_states == mode.shows_states:
        return
    if mode.shows_states:
        expected = "states="
    elif shows_actions:
        expected = "actions="
    else:
        expected = "neither actions= nor states="
    raise JobError(f"The mode {mode_name} takes {expected}.")
