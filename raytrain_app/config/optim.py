"""The `optim` section of a job. docs/optimisers.md describes its keys."""

from typing import Literal

from raytrain_app.config.section import Natural, NonNegative, Positive, Section


class Optim(Section):
    """The optimiser and its learning rate schedule."""

    name: Literal["adamw", "sgd"] = "adamw"
    lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup_steps: Natural | None = None
    clip_norm: Positive | None = 1.0
