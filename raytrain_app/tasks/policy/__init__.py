"""The `policy` task, which learns chunks of actions for several robots with one model.

Start with `task`, which computes the losses and samples chunks. It uses the other modules:

- `settings` holds the keys of the job's `task` section.
- `objectives` adds noise to a chunk for training, and removes it for sampling.
- `observation` builds what the network sees of a batch, and hides parts of it in training.
- `request` checks the arguments of `predict`, and turns them into a batch.
- `doubts` finds the settings that have no effect, and the inputs of `predict` that the model never saw.
- `scores` compares sampled chunks with the recorded ones in validation.

Jobs may name the exports below as `raytrain_app.tasks.policy:NAME`.
"""

from raytrain_app.core.spec import MODES
from raytrain_app.models.policy import Inputs, Observation, PolicyNetwork
from raytrain_app.tasks.policy.doubts import UnseenInputWarning
from raytrain_app.tasks.policy.scores import SCORES
from raytrain_app.tasks.policy.settings import PolicySettings
from raytrain_app.tasks.policy.task import PolicyTask

__all__ = [
    "MODES",
    "SCORES",
    "Inputs",
    "Observation",
    "PolicyNetwork",
    "PolicySettings",
    "PolicyTask",
    "UnseenInputWarning",
]
