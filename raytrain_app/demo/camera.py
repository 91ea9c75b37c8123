"""What a camera above an arm sees."""

import numpy as np

from raytrain_app.demo.arms import Arm

KEY = "observation.images.top"
SIZE = 48
_VIEW = 1.1  # from the base to the picture's edge
_PIXEL = 2 * _VIEW / SIZE
_AXIS = (np.arange(SIZE, dtype=np.float32) + 0.5) * _PIXEL - _VIEW
_GRID = _AXIS[None, :] - 1j * _AXIS[:, None]


def render(arm: Arm, angles: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """`[SIZE, SIZE, 3]` bytes: the arm in blue and the goal in red, with soft edges that tell where within a pixel."""
    joints = np.concatenate([[0], arm.points(angles) @ [1, 1j]]).astype(np.complex64)
    links, offsets = np.diff(joints)[:, None, None], _GRID - joints[:-1, None, None]
    to_arm = np.abs(offsets - np.clip((offsets / links).real, 0, 1) * links).min(0)
    image = np.full((SIZE, SIZE, 3), 235.0)
    for distance, colour in ((to_arm - 0.03, (37, 99, 168)), (np.abs(_GRID - goal @ [1, 1j]) - 0.07, (220, 50, 40))):
        image += np.clip(0.5 - distance / _PIXEL, 0, 1)[..., None] * (np.array(colour) - image)
    return image.round().astype(np.uint8)
