"""The `lerobot` task: builds one of LeRobot's policies for a job's robots, trains it and samples from it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples, SettingDefaults, Task
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Chunks, DataSpec
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations import lerobot_policies
from raytrain_app.tasks.lerobot.inputs import PolicyInputs
from raytrain_app.tasks.lerobot.settings import DEFAULT_IMAGE_SIZE, LeRobotSettings, choose_defaults, stored_cameras
from raytrain_app.tasks.policy.doubts import InputChecker, UnseenInputWarning
from raytrain_app.tasks.policy.request import PredictRequest
from raytrain_app.tasks.policy.scores import SCORES, open_loop_errors, robots_in
from raytrain_app.tasks.policy.settings import PolicySettings

# These are LeRobot's names for the normalisations of the data pipeline.
_NORMALISATIONS = {"MEAN_STD": "mean_std", "MIN_MAX": "min_max", "QUANTILES": "quantile"}
# Torch's generator on the CPU reads only the lower 32 bits of a seed, so a larger one has to be hashed.
_TORCH_SEEDS = 2**32
_MAX_LISTED_LAYERS = 4


class LeRobotTask(Task):
    """Trains ACT, Diffusion or SmolVLA. `predict` takes the same arguments as that of the `policy` task."""

    Settings = LeRobotSettings
    # Every one of these policies chooses actions from the observation alone.
    acts = True

    def __init__(self, settings: LeRobotSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._layout = self.layout(settings)
        family = settings.family()
        self.inputs = PolicyInputs(
            data,
            image_size=self._layout.image_size,
            reads_environment=family.reads_environment,
            normalises_images=_normalisation_of(family.config, "VISUAL") == "MEAN_STD",
        )
        self.family = settings.family(self.inputs.shapes())
        self.terms = self.family.terms()
        self.metrics = SCORES if settings.scored_rows != 0 else ()
        self._family_notes = self.family.check(self.inputs, settings.is_pretrained)
        self._loading_notes: list[Note] = []
        # With a model's name, the checker compares instructions exactly.
        checked_settings = PolicySettings(use="lerobot", model=settings.policy)
        self._input_checker = lru_cache(partial(InputChecker, checked_settings, data))

    @classmethod
    def layout(cls, settings: LeRobotSettings) -> Chunks:
        family = settings.family()
        state, action, images = (_normalisation_of(family.config, kind) for kind in ("STATE", "ACTION", "VISUAL"))
        if state != action or state not in _NORMALISATIONS or images not in ("MEAN_STD", "IDENTITY"):
            raise JobError(
                f"task.policy_args.normalization_mapping: give STATE and ACTION the same one of "
                f"{format_list(_NORMALISATIONS)}, and give VISUAL either MEAN_STD or IDENTITY."
            )
        layout = family.layout()
        if layout.horizon < 1:
            raise JobError("task.policy_args.chunk_size must be at least 1.")
        return replace(
            layout,
            image_size=settings.image_size or DEFAULT_IMAGE_SIZE,
            normalisation=_NORMALISATIONS[state],
            scored_rows=settings.scored_rows,
            as_lerobot=True,
        )

    @classmethod
    def default_settings(cls, settings: LeRobotSettings) -> SettingDefaults:
        return choose_defaults(settings)

    @classmethod
    def default_lr(cls, settings: LeRobotSettings) -> float:
        return settings.family().config.get_optimizer_preset().lr

    def job_notes(self) -> Sequence[Note]:
        notes = list(self._family_notes)
        instructed = [name for name, robot in self.data.robots.items() if robot.text is None]
        if instructed and not self.family.reads_text:
            text = f"This policy reads no instruction, and the data of {format_list(instructed)} has several."
            notes.append(Note(f"{text} Unless the observation shows the task, use smolvla or `task.use: policy`."))
        if (
            not self.inputs.cameras
            and not self.settings.is_pretrained
            and self._layout.image_size != DEFAULT_IMAGE_SIZE
        ):
            notes.append(Note("task.image_size has no effect, because no source has `cameras`."))
        return notes

    def model_notes(self, model: nn.Module, samples: Samples) -> Sequence[Note]:
        return self._loading_notes

    def model_factory(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return self._build, {"loads_weights": True}

    def rebuild_model(self, description: Any) -> nn.Module:
        return self._build(loads_weights=False)

    def settings_for_evaluation(self) -> dict[str, Any]:
        return {"scored_rows": None}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        losses = self.family.losses(model, self.inputs.observe(samples, self._texts(samples.host)), samples)
        if samples.validating and self.metrics:
            device = samples["state"].device
            errors = open_loop_errors(samples.host, self.data, partial(self.act, model, device=device))
            losses |= {f"val/{name}": torch.from_numpy(values).to(device) for name, values in errors.items()}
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
        seed: int | None = None,
    ) -> np.ndarray:
        """Samples a chunk in raw units. A state `[D]` gives `[horizon, A]`, and `[B, D]` gives `[B, horizon, A]`."""
        request = PredictRequest(self.data, embodiment, state)
        batch = request.to_batch(
            self._layout,
            history=history,
            actions=None,
            states=None,
            images=images,
            image_history=image_history,
            seed=seed,
        )
        if self.inputs.cameras and self.data.resize == "squeeze":
            _resize_as_lerobot(batch, request.frames(images, image_history, self._layout.image_history))
        if seed is not None and 0 <= seed < _TORCH_SEEDS:
            # The first sample's noise is then what LeRobot draws on the CPU after `torch.manual_seed(seed)`.
            batch.tags["key"][0] = seed
        has_past = history is not None and (image_history is not None or not request.robot.cameras)
        for doubt in self._doubts(embodiment, request, batch, text=text, has_past=has_past):
            # The level points past `Trained.predict`, at the user's own call.
            warnings.warn(doubt, UnseenInputWarning, stacklevel=3)
        chunk = self._sample(model, batch, request.texts(text), next(model.parameters()).device)
        actions = request.robot.restore_actions(chunk, request.state)
        return actions[0] if request.is_single else actions

    def act(self, model: nn.Module, batch: Batch, device: torch.device) -> np.ndarray:
        """Samples actions for each row of a held-out batch. They are in raw units, and padded like its `raw_action`."""
        chunk = self._sample(model, batch, self._texts(batch), device)
        raw_actions = np.zeros_like(batch.inputs["raw_action"])
        for robot, row_mask in robots_in(batch, self.data):
            raw_state = batch.inputs["raw_state"][row_mask]
            raw_actions[row_mask, :, : robot.action.width] = robot.restore_actions(chunk[row_mask], raw_state)
        return raw_actions

    def _sample(self, model: nn.Module, batch: Batch, texts: Sequence[str], device: torch.device) -> np.ndarray:
        observation = self.inputs.observe(Samples(batch, device), texts)
        return self.family.sample(model, observation, batch.tags["key"]).float().cpu().numpy()

    def _texts(self, batch: Batch) -> list[str]:
        return [self.data.texts[index] for index in batch.tags["text"]]

    def _doubts(
        self, embodiment: str, request: PredictRequest, batch: Batch, *, text: Any, has_past: bool
    ) -> Iterator[str]:
        checker = self._input_checker(embodiment)
        yield from checker.state_doubts(request.state, "state")
        yield from checker.camera_doubts(batch.inputs.get("image_mask"))
        if self.family.reads_text:
            yield from checker.text_doubts(request.texts(text), is_given=text is not None)
        if self._layout.history and not has_past:
            arguments = "history= or image_history=" if request.robot.cameras else "history="
            yield f"{arguments} is missing, so the policy takes the robot to be at rest."

    def _build(self, loads_weights: bool) -> nn.Module:
        settings = self.settings
        family = settings.family(self.inputs.shapes(), may_download=loads_weights and not settings.is_pretrained)
        policy = lerobot_policies.build_policy(family.config)
        self.family.prepare(policy, settings.is_pretrained)
        if loads_weights and settings.is_pretrained:
            # SmolVLA builds some layers in 16 bits, which would round the weights.
            new_names = lerobot_policies.load_weights(policy.float(), settings.policy, family.robot_layers)
            self._loading_notes = list(self._pretraining_notes(new_names, policy))
        return policy

    def _pretraining_notes(self, new_names: Sequence[str], policy: nn.Module) -> Iterator[Note]:
        name = self.settings.policy
        parameters = dict(policy.named_parameters())
        if layers := dict.fromkeys(key.rpartition(".")[0] for key in new_names if key in parameters):
            yield Note(
                f"{name} was made for other widths or cameras than this job has, so these layers start from random "
                f"weights: {format_list(layers, _MAX_LISTED_LAYERS)}."
            )
        stored = list(stored_cameras(lerobot_policies.read_config(name)))
        for embodiment, robot in self.inputs.robots.items():
            if any(camera in stored and stored.index(camera) != slot for slot, camera in enumerate(robot.cameras)):
                text = f"{name} has its cameras in another order than {embodiment}: {format_list(stored)}."
                yield Note(f"{text} They are matched by position, so list `cameras` in that order.")


def _normalisation_of(config: Any, kind: str) -> str:
    mode = config.normalization_mapping.get(kind)
    return "IDENTITY" if mode is None else mode.name


def _resize_as_lerobot(batch: Batch, steps: Sequence[Sequence[np.ndarray | None]]) -> None:
    """Gives the batch its frames as the preprocessor of an export does, without compression or rounding."""
    batch_size, *shape = batch.inputs["images"].shape
    pixels = np.zeros((batch_size, len(steps), *shape), np.float32)
    for step, cameras in enumerate(steps):
        for slot, frames in enumerate(cameras):
            if frames is not None:
                values = torch.from_numpy(frames.astype(np.float32)).permute(0, 3, 1, 2)
                pixels[:, step, slot] = functional.interpolate(values, shape[-2:], mode="bilinear", antialias=True)
    batch.inputs["images"] = pixels[:, -1]
    if len(steps) > 1:
        batch.inputs["image_history"] = pixels[:, :-1]
