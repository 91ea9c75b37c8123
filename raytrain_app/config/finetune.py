"""The `finetune` section of a job. docs/finetuning.md describes its keys."""

from typing import Any, Literal

from raytrain_app.config.section import Section, Text


class Finetune(Section):
    """Which of the model's weights stay as they are, and the adapters that train in their place."""

    freeze: list[Text] = []
    lora: dict[str, Any] | None = None
    frozen_dtype: Literal["auto", "fp32", "bf16"] = "auto"
    # This maps a folder or name that the base was loaded from to the one that has it now.
    moved: dict[Text, Text] = {}

    @property
    def is_active(self) -> bool:
        """Whether the job fine-tunes. Any other job keeps all of its model in fp32, and stores all of it."""
        return bool(self.freeze) or self.lora is not None
