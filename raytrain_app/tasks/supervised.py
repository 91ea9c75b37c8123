"""The `supervised` task: regression or classification of `target` from `x`.

`supervised_scoring` has its settings, losses and metrics. `image_models` and `text_models` serve transformers' models.
"""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raytrain_app.core.contract import Samples, SettingDefaults, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Table
from raytrain_app.errors import JobError
from raytrain_app.integrations import image_classifiers
from raytrain_app.integrations.classifier_configs import ProblemType
from raytrain_app.models.mlp import Mlp
from raytrain_app.tasks import image_models, text_models
from raytrain_app.tasks.checks import as_batch, ignored_input_notes, logits_of, optional_kwarg
from raytrain_app.tasks.pictures import rescaling_notes
from raytrain_app.tasks.supervised_scoring import Scoring, SupervisedSettings, target_tokens

_TIMESTEP_ADVICE = "Timesteps count from 1, and the model is passed `timestep - 1`. Add 1 to any that count from 0."


class SupervisedTask(Task):
    """Trains a model to predict the column `target` from the column `x` and, if the table has one, `timestep`."""

    Settings = SupervisedSettings
    default_model = Mlp
    terms = (Term("target", kind="target"),)

    def __init__(self, settings: SupervisedSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._scoring = Scoring(settings, data)
        self.metrics = self._scoring.metric_terms
        if settings.padding_id is not None:
            text_models.require_token_ids(data)

    @classmethod
    def layout(cls, settings: SupervisedSettings) -> Table:
        return Table(columns=("x", "target"), tokens={"target": target_tokens(settings)}, optional=("timestep",))

    @classmethod
    def default_settings(cls, settings: SupervisedSettings) -> SettingDefaults:
        # A subclass may build or call the model in another way.
        if cls.losses is not SupervisedTask.losses or cls._builds_own_model():
            return SettingDefaults()
        model = image_models.preview_classifier(settings)
        values = image_models.default_settings(settings, model) | text_models.default_settings(settings, model)
        return SettingDefaults(values)

    @property
    def problem_type(self) -> ProblemType | None:
        """What the model's outputs mean, in transformers' words. It is None if a user's own code decides that."""
        return self._scoring.problem_type if type(self).losses is SupervisedTask.losses else None

    def trains_pretrained_weights(self) -> bool:
        return self._hub_model is not None or super().trains_pretrained_weights()

    def job_notes(self) -> list[Note]:
        return image_models.job_notes(self.settings, self.data, self._hub_model)

    def offered_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "x_shape": self.data.columns["x"].shape,
            "target_shape": self._scoring.output_shape,
        }
        if classes := self.data.classes.get("target"):
            arguments["num_classes"] = classes.count
        return arguments

    def model_factory(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self._hub_model is None:
            return super().model_factory()
        arguments = image_models.load_arguments(self.settings, self.data, self._scoring.output_shape)
        return partial(image_classifiers.load_model, self._hub_model), arguments

    def describe_model(self, model: nn.Module) -> Any:
        return None if self._hub_model is None else image_classifiers.describe(model)

    def rebuild_model(self, description: Any) -> nn.Module:
        """Builds a named model from its stored configuration, so that its original weights are not needed."""
        if image_classifiers.is_description(description):
            return image_classifiers.rebuild(description)
        return self.build_model()

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        output = self._call_model(model, samples["x"], _from_zero(samples.get("timestep")))
        return self._scoring.losses(output, samples)

    def model_notes(self, model: nn.Module, samples: Samples) -> list[Note]:
        if type(self).losses is not SupervisedTask.losses:
            # A subclass may call the model in another way.
            return []
        x = samples["x"]
        timestep = _from_zero(samples.get("timestep"))

        def call_model(timestep: Tensor | None = timestep) -> Any:
            return self._call_model(model, x.clone(), timestep)

        notes = image_models.model_notes(model, self.settings, self.data, call_model)
        notes += text_models.model_notes(model, self.settings, x)
        if self._hub_model is not None:
            notes += image_models.unloaded_notes(model, self._hub_model)
        if "x" in self.data.picture_columns and self.settings.model:
            notes += rescaling_notes(call_model, x)
        if timestep is not None:
            notes += ignored_input_notes(lambda timestep: logits_of(call_model(timestep)), {"timestep": timestep})
            if (timestep < 0).any():
                notes.append(Note(f"The column timestep has values under 1. {_TIMESTEP_ADVICE}"))
        return notes + self._scoring.notes(call_model, samples)

    def predict(  # type: ignore[override]
        self, model: nn.Module, *, x: ArrayLike, timestep: ArrayLike | None = None
    ) -> np.ndarray:
        """Returns the model's output, or its logits, for one sample or a batch. `timestep` counts from 1."""
        device = next(model.parameters()).device
        inputs, is_single = as_batch(x, name="x", data=self.data, device=device)
        if (timestep is not None) != ("timestep" in self.data.columns):
            trained = "with" if timestep is None else "without"
            warnings.warn(f"This model was trained {trained} a timestep. Call predict {trained} one.", stacklevel=2)
        timesteps = None if timestep is None else _timestep_batch(timestep, len(inputs)).to(device)
        output = logits_of(self._call_model(model, inputs, _from_zero(timesteps))).cpu().numpy()
        return output[0] if is_single else output

    @classmethod
    def _builds_own_model(cls) -> bool:
        """Such a subclass may give `task.model` a meaning of its own."""
        return cls.model_factory is not SupervisedTask.model_factory or cls.build_model is not Task.build_model

    @cached_property
    def _hub_model(self) -> str | None:
        return None if self._builds_own_model() else self.settings.hub_model

    def _call_model(self, model: nn.Module, x: Tensor, timestep: Tensor | None) -> Any:
        if self.settings.image_normalisation is not None and "x" in self.data.picture_columns:
            x = image_models.normalise(x, self.settings.image_normalisation)
        if self._hub_model is not None:
            return model(x)
        options = optional_kwarg(model, "timestep", timestep)
        if self.settings.padding_id is not None:
            options["attention_mask"] = text_models.attention_mask(x, self.settings.padding_id)
        return model(x, **options)


def _timestep_batch(timestep: ArrayLike, batch_size: int) -> Tensor:
    """Converts the `timestep` of `predict` to one value for each sample."""
    try:
        timesteps = torch.tensor(np.asarray(timestep)).expand(batch_size)
    except (TypeError, ValueError, RuntimeError):
        raise JobError(f"timestep must be one number, or one for each of the {batch_size} samples.") from None
    if not (timesteps >= 1).all():
        warnings.warn(f"timestep is not at least 1. {_TIMESTEP_ADVICE}", stacklevel=2)
    return timesteps


def _from_zero(timestep: Tensor | None) -> Tensor | None:
    """A table counts its timesteps from 1, and a model counts them from 0."""
    return None if timestep is None else timestep - 1
