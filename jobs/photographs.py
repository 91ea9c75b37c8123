"""Data for classifier.yaml: patches of the photographs that come with scikit-image, labelled by their photograph."""

import numpy as np
from PIL import Image

NAMES = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel", "moon", "rocket")
SIDE = 112
# Validation takes its patches from this share of each photograph, on the right, which training never sees.
HELD_OUT_SHARE = 0.3


def patches(rows: int = 640, held_out: bool = False) -> list[dict]:
    """Returns grey patches, so that their colour does not give them away."""
    from skimage import data

    rng = np.random.default_rng(0)
    photographs = [Image.fromarray(getattr(data, name)()).convert("L") for name in NAMES]
    samples = []
    for row in range(rows):
        label = row % len(NAMES)
        photograph = photographs[label]
        border = round(photograph.width * (1 - HELD_OUT_SHARE))
        start, stop = (border, photograph.width) if held_out else (0, border)
        left = rng.integers(start, stop - SIDE + 1)
        top = rng.integers(0, photograph.height - SIDE + 1)
        samples.append({"x": photograph.crop((left, top, left + SIDE, top + SIDE)), "target": label})
    return samples
