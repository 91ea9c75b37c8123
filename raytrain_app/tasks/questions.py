"""Jobs may name anything under `raytrain_app.tasks`, so this path to `tasks.policy.request` stays importable."""

from raytrain_app.tasks.policy.request import PredictRequest as Question

__all__ = ["Question"]
