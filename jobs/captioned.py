"""Made-up pictures with captions, for jobs/diffusion_lora.yaml."""

import random

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("disc", "square")


def shapes(rows: int = 64, size: int = 512) -> list[dict]:
    """Returns made-up pictures of a coloured shape on white."""
    rng = random.Random(0)
    samples = []
    for _ in range(rows):
        colour = rng.choice(COLOURS)
        shape = rng.choice(SHAPES)
        left = rng.uniform(0.1, 0.4) * size
        top = rng.uniform(0.1, 0.4) * size
        image = Image.new("RGB", (size, size), "white")
        canvas = ImageDraw.Draw(image)
        draw = canvas.ellipse if shape == "disc" else canvas.rectangle
        draw((left, top, left + size / 2, top + size / 2), fill=colour)
        samples.append({"target": image, "text": f"a {colour} {shape}"})
    return samples
