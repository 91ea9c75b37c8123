"""The keys of the `causal_lm` task. docs/language-models.md explains each."""

import os
from functools import cached_property
from typing import Literal

from raytrain_app.config.schema import Count, TaskSettings, Text
from raytrain_app.tasks.causal_lm.profile import ModelProfile, profile_factory, profile_hub_model
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER


class CausalSettings(TaskSettings):
    tokenizer: Text | None = None
    vocab_size: Count | None = None
    max_length: Count | None = None
    train_on: Literal["auto", "all"] = "auto"

    @property
    def hub_model(self) -> str | None:
        """Returns `model` if it names a Hugging Face model or folder, and None if it names a factory."""
        if self.model and (":" not in self.model or os.path.isdir(self.model)):
            return self.model
        return None

    @property
    def tokenizer_name(self) -> str:
        """A factory's own tokenizer is not looked up here. The resolver has written it into `tokenizer`."""
        return self.tokenizer or self.hub_model or BYTE_TOKENIZER

    @cached_property
    def model_profile(self) -> ModelProfile:
        """Returns what is known of the model before training. The first use may build a factory's model."""
        if self.hub_model:
            return profile_hub_model(self.hub_model, self.model_args)
        if self.model:
            return profile_factory(self.model, self.model_args, self.vocab_size)
        return ModelProfile()
