"""Registers the policy type `raytrain` with LeRobot, which finds the other two modules by their names.

`raytrain export` writes the folders that it opens.
"""

from lerobot_policy_raytrain.configuration_raytrain import RaytrainConfig

__all__ = ["RaytrainConfig"]
