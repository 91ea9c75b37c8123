"""Keeps a released import path working, since a job may name it. The code is in `tasks.policy.request`."""

from raytrain_app.tasks.policy.request import PredictRequest as Question

__all__ = ["Question"]
