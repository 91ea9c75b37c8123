"""Pictures with captions, for jobs/diffusion_lora.yaml. Each function returns a map-style dataset."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("disc", "square")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


class CaptionedFiles:
    """Reads each picture when it is asked for, and scales and crops it to a square."""

    def __init__(self, captions: dict[Path, str], size: int) -> None:
        self.rows = sorted(captions.items())
        self.size = size

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> dict:
        file, caption = self.rows[row]
        with Image.open(file) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        return {"target": ImageOps.fit(upright, (self.size, self.size), Image.Resampling.LANCZOS), "text": caption}


def folder(path: str, size: int = 512) -> CaptionedFiles:
    """Reads a folder that has a metadata.jsonl with `file_name` and `text`, or else a .txt file for each picture."""
    root = Path(path)
    metadata = root / "metadata.jsonl"
    if metadata.is_file():
        rows = [json.loads(line) for line in metadata.read_bytes().splitlines() if line.strip()]
        return CaptionedFiles({root / row["file_name"]: row["text"] for row in rows}, size)
    files = [file for file in root.rglob("[!.]*") if file.suffix.lower() in PICTURE_SUFFIXES]
    if not files:
        raise FileNotFoundError(f"there are no pictures in {root}")
    return CaptionedFiles({file: file.with_suffix(".txt").read_text("utf-8-sig").strip() for file in files}, size)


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
