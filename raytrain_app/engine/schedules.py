"""The learning rate and the EMA's decay. Both depend only on the number of updates, so they have no state to save."""

import math

from raytrain_app.config.resolved import ResolvedOptim

# By default, `wsd` decays over the last fifth of the run.
_STEPS_PER_DECAY_STEP = 5


def learning_rate(settings: ResolvedOptim, update: int, total_steps: int) -> float:
    """Returns the rate of an update, counted from 0. A decay would reach `min_lr` one update after the last."""
    warmup_steps = settings.warmup_steps
    if update < warmup_steps:
        return settings.lr * (update + 1) / warmup_steps
    decay_start = warmup_steps
    if settings.schedule == "wsd":
        decay_steps = settings.decay_steps or math.ceil(total_steps / _STEPS_PER_DECAY_STEP)
        decay_start = max(warmup_steps, total_steps - decay_steps)
    if settings.schedule == "constant" or update < decay_start:
        return settings.lr

    decay_steps = max(1, total_steps - decay_start)
    drop = settings.lr - settings.min_lr
    if settings.schedule == "cosine":
        angle = math.pi * (update - decay_start) / decay_steps
        return settings.min_lr + drop * (1 + math.cos(angle)) / 2
    return settings.min_lr + drop * (1 - (update - decay_start) / decay_steps)


def ema_decay(max_decay: float, update: int) -> float:
    """Returns the decay of an update, counted from 0. It starts low, so that the initial weights are soon forgotten."""
    return min(max_decay, (1 + update) / (10 + update))
