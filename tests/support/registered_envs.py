"""Registers the slider with gymnasium, as a simulator's package does when it is imported."""

import gymnasium
import numpy as np

from tests.support.envs import Slider


class RegisteredSlider(Slider, gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(-5, 5, shape=(2,), dtype=np.float64)
    action_space = gymnasium.spaces.Box(-0.125, 0.125, shape=(1,))

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return super().reset(seed)


gymnasium.register("Slider-v0", RegisteredSlider, disable_env_checker=True)
