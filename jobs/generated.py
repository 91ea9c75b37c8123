"""Made-up data for the shipped jobs, so that they run without a download. Any map-style dataset would do."""

import numpy as np

WAVE_KINDS = ("sine", "square", "saw")
WAVE_READINGS = 16
LABELLED_FRACTION = 0.3
NO_LABEL = -100
IMAGE_SIZE = 16
OBJECTS = ("cube", "bottle", "banana", "screwdriver", "cup")


def waves(rows: int = 4000) -> list[dict]:
    """Returns noisy readings of waves. The target is a wave's height and frequency, and some rows label its kind."""
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(rows):
        kind = int(rng.integers(len(WAVE_KINDS)))
        height = rng.uniform(0.5, 2)
        frequency = rng.uniform(1, 2)
        angles = frequency * np.linspace(0, 2 * np.pi, WAVE_READINGS)
        noise = rng.normal(0, 0.05, WAVE_READINGS)
        is_labelled = rng.random() < LABELLED_FRACTION
        samples.append(
            {
                "x": height * _waveform(WAVE_KINDS[kind], angles) + noise,
                "target": [height, frequency],
                "label": kind if is_labelled else NO_LABEL,
                "embodiment": WAVE_KINDS[kind],
            }
        )
    return samples


def _waveform(kind: str, angles: np.ndarray) -> np.ndarray:
    if kind == "sine":
        return np.sin(angles)
    if kind == "square":
        return np.sign(np.sin(angles))
    return (angles / np.pi) % 2 - 1


def discs(rows: int = 2000) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns pairs of a noisy image of a disc and the clean image, each with one channel."""
    rng = np.random.default_rng(0)
    centre_y, centre_x = rng.uniform(4, 12, size=(2, rows, 1, 1, 1))
    radius = rng.uniform(2, 5, size=(rows, 1, 1, 1))
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]
    distance = np.hypot(y - centre_y, x - centre_x)
    clean = np.clip(radius - distance, -1, 1)
    noisy = clean + rng.normal(0, 0.5, clean.shape)
    return list(zip(noisy, clean, strict=True))


def orders(rows: int = 4000) -> list[str]:
    """Returns texts of different lengths, whose ends can be predicted from their beginnings."""
    rng = np.random.default_rng(0)
    texts = []
    for _ in range(rows):
        count = rng.integers(1, 4)
        objects = rng.choice(OBJECTS, count, replace=False)
        texts.append(f"Fetch the {' and the '.join(objects)}. First comes the {objects[0]}.")
    return texts
