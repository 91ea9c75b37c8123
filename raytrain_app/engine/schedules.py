"""The learning rate and the EMA's decay. Both depend only on the number of updates, so they have no state to save."""

import math

from raytrain_app.config.resolved import ResolvedOptim


def learning_rate(settings: ResolvedOptim, update: int, total_steps: int) -> float:
    """Returns the rate of an update, counted from 0. A linear warm-up leads to a constant rate or a cosine decay."""
    warmup_steps = settings.warmup_steps
    if update < warmup_steps:
        return settings.lr * (update + 1) / warmup_steps
    if settings.schedule == "constant":
        return settings.lr
    decay_steps = max(1, total_steps - warmup_steps)
    angle = math.pi * (update - warmup_steps) / decay_steps
    return settings.lr * (1 + math.cos(angle)) / 2


def ema_decay(max_decay: float, update: int) -> float:
    """Returns the decay of an update, counted from 0. It starts low, so that the initial weights are soon forgotten."""
    return min(max_decay, (1 + update) / (10 + update))
