"""The `diffusion` task: denoising diffusion or flow matching of a `target`, with or without a condition.

The names follow the papers. `x0` is the clean target, `eps` is the noise, and `x_t` is their mixture at time `t`.

`task` holds the task, and `settings` its keys. The task joins three things:

- `process` holds the objectives and the samplers. It knows the model only as a function of `x_t` and `t`.
- `calling` makes that function from a model and the condition `x`. `routing` chooses a diffusers model's argument for
  `x`, `conditions` checks its values, and `model_notes` tries the call before the first step.
- `latent` does the same for a Stable Diffusion pipeline, which has pictures and captions.

`schedules` translates between the settings and diffusers' schedulers, `exporting` saves a model for diffusers, and
`grid` draws samples.
"""

from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.diffusion.task import DiffusionTask

__all__ = ["DiffusionSettings", "DiffusionTask"]
