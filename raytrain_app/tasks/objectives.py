"""Jobs may name anything under `raytrain_app.tasks`, so this path to `tasks.policy.objectives` stays importable."""

from raytrain_app.tasks.policy.objectives import OBJECTIVES, Ddpm, Denoise, Flow, Regression

__all__ = ["OBJECTIVES", "Ddpm", "Denoise", "Flow", "Regression"]
