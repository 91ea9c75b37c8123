"""The policy's processors. They normalise nothing, because the configuration's mapping is empty."""

from typing import Any

from lerobot.processor import make_default_pre_post_processors

from lerobot_policy_raytrain.configuration_raytrain import RaytrainConfig


def make_raytrain_pre_post_processors(config: RaytrainConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    return make_default_pre_post_processors(config)
