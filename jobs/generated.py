"""Made-up data for the shipped jobs, so that they run without a download. Any map-style dataset will do."""

import numpy as np


def waves(rows: int = 4000) -> list[dict]:
    """Sixteen noisy readings of a wave, its height and frequency, and which of three kinds it is, if known."""
    random, samples = np.random.default_rng(0), []
    for _ in range(rows):
        kind, height, frequency = int(random.integers(3)), random.uniform(0.5, 2), random.uniform(1, 2)
        angle = frequency * np.linspace(0, 2 * np.pi, 16)
        wave = [np.sin(angle), np.sign(np.sin(angle)), angle / np.pi % 2 - 1][kind]
        samples.append(
            {
                "x": height * wave + random.normal(0, 0.05, 16),
                "target": [height, frequency],
                "label": kind if random.random() < 0.3 else -100,
                "embodiment": ["sine", "square", "saw"][kind],
            }
        )
    return samples


def discs(rows: int = 2000) -> list[tuple[np.ndarray, np.ndarray]]:
    """Noisy pictures of a disc, and the clean ones."""
    random = np.random.default_rng(0)
    centres, radii = random.uniform(4, 12, (2, rows, 1, 1, 1)), random.uniform(2, 5, (rows, 1, 1, 1))
    down, across = np.mgrid[:16, :16]
    clean = np.clip(radii - np.hypot(down - centres[0], across - centres[1]), -1, 1)
    return list(zip(clean + random.normal(0, 0.5, clean.shape), clean, strict=True))


def orders(rows: int = 4000) -> list[str]:
    """Sentences of different lengths, whose ends follow from their beginnings."""
    random, things = np.random.default_rng(0), ["cube", "bottle", "banana", "screwdriver", "cup"]
    chosen = (random.choice(things, random.integers(1, 4), replace=False) for _ in range(rows))
    return [f"Fetch the {' and the '.join(each)}. First comes the {each[0]}." for each in chosen]
