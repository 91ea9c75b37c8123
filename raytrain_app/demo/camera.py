"""Renders what a camera above an arm sees. A point of the plane is held as the complex number x + iy."""

import numpy as np

from raytrain_app.demo.arms import Arm

# The camera's column in a dataset, and the height and width of its images in pixels.
KEY = "observation.images.top"
SIZE = 48

# Lengths are in units of the arm's reach. The arm's base is at the centre of the image.
_HALF_VIEW_WIDTH = 1.1
_PIXEL_WIDTH = 2 * _HALF_VIEW_WIDTH / SIZE
_LINK_RADIUS = 0.03
_GOAL_RADIUS = 0.07

_BACKGROUND_GREY = 235.0
_ARM_RGB = (37, 99, 168)
_GOAL_RGB = (220, 50, 40)

_PIXEL_COORDINATES = (np.arange(SIZE, dtype=np.float32) + 0.5) * _PIXEL_WIDTH - _HALF_VIEW_WIDTH
# The centre of each pixel, as `[SIZE, SIZE]`. The rows of an image run downwards, so y is negated.
_PIXEL_CENTRES = _PIXEL_COORDINATES[None, :] - 1j * _PIXEL_COORDINATES[:, None]


def render(arm: Arm, angles: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Returns a uint8 image of shape `[SIZE, SIZE, 3]`, with the arm in blue and the goal in red."""
    distance_to_goal = np.abs(_PIXEL_CENTRES - _to_complex(goal))
    image = np.full((SIZE, SIZE, 3), _BACKGROUND_GREY)
    _paint(image, _distance_to_arm(arm, angles) - _LINK_RADIUS, _ARM_RGB)
    _paint(image, distance_to_goal - _GOAL_RADIUS, _GOAL_RGB)
    return image.round().astype(np.uint8)


def _to_complex(points: np.ndarray) -> np.ndarray:
    return points @ [1, 1j]


def _distance_to_arm(arm: Arm, angles: np.ndarray) -> np.ndarray:
    """Returns each pixel's distance from the centre line of the nearest link."""
    joints = np.concatenate([[0], _to_complex(arm.link_ends(angles))]).astype(np.complex64)
    links = np.diff(joints)[:, None, None]
    offsets = _PIXEL_CENTRES - joints[:-1, None, None]
    # Dividing by a link projects onto it, so that 0 is the link's start and 1 is its end.
    nearest_fraction = np.clip((offsets / links).real, 0, 1)
    return np.abs(offsets - nearest_fraction * links).min(axis=0)


def _paint(image: np.ndarray, signed_distance: np.ndarray, rgb: tuple[int, int, int]) -> None:
    """Paints a shape into the image in place. `signed_distance` is each pixel's from its edge, and negative inside.

    The edge is anti-aliased, which lets a policy locate the shape to a fraction of a pixel.
    """
    coverage = np.clip(0.5 - signed_distance / _PIXEL_WIDTH, 0, 1)
    image += coverage[..., None] * (np.array(rgb) - image)
