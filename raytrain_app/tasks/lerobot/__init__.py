"""The `lerobot` task, which trains LeRobot's own policies under the guard. docs/lerobot.md describes it.

The model is LeRobot's policy itself. Its `forward` gives one loss for a batch and draws from the global generator, so
the task calls the layers below it. Start with `task`, which uses the other modules:

- `settings` holds the keys of the job's `task` section, and fills in their defaults.
- `inputs` lays out the states and the cameras of several robots as the inputs of one policy.
- `family` says what the task needs for each type of policy. `act`, `diffusion` and `smolvla` provide that.
- `keyed_layers` makes ACT's dropout follow the samples' keys.

The calls into LeRobot are in `integrations/lerobot_policies.py`.
"""

from raytrain_app.tasks.lerobot.settings import LeRobotSettings
from raytrain_app.tasks.lerobot.task import LeRobotTask

__all__ = ["LeRobotSettings", "LeRobotTask"]
