"""Keeps a released import path working, since a job may name it. The code is in `tasks.policy.objectives`."""

from raytrain_app.tasks.policy.objectives import OBJECTIVES, Ddpm, Denoise, Flow, Regression

__all__ = ["OBJECTIVES", "Ddpm", "Denoise", "Flow", "Regression"]
