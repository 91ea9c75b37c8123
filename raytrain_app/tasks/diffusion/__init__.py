"""The `diffusion` task: denoising diffusion or flow matching of a `target`, with or without a condition.

The names follow the papers. `x0` is the clean target, `eps` is the noise, and `x_t` is their mixture at time `t`.

`task` holds the task, and `settings` its keys. The task joins three things:

- `process` holds the objectives and the samplers. It knows the model only as a function of `x_t` and `t`.
- `calling` makes that function from a model and the condition `x`. `routing` chooses a diffusers model's argument for
  `x`, `conditions` checks its values, and `model_notes` tries the call before the first step.
- `latent` does the same for a Stable Diffusion pipeline, which has pictures and captions.

`schedules` translates between the settings and diffusers' schedulers, `exporting` saves a model for diffusers, and
`grid` draws samples.

The imports from outside the package keep the names that users could import from here when it was one module.
"""

# ruff: noqa: F401

from raytrain_app.config.schema import NonNegative, Positive, Text
from raytrain_app.core.contract import Noise, Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.errors import JobError, format_list
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.tasks.checks import as_batch, ignored_input_notes, optional_kwarg, shaped_like
from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.diffusion.task import DiffusionTask
from raytrain_app.tasks.gaussian import (
    NUM_TRAIN_TIMESTEPS,
    Gaussian,
    discrete_timesteps,
    sampling_timesteps,
    unsqueeze_like,
)
from raytrain_app.tasks.loss_checks import loss_notes
from raytrain_app.tasks.losses import ScoredSettings, find_loss, find_metrics
from raytrain_app.tasks.pictures import rescaling_notes
