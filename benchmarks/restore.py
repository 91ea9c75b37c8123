"""Conditional diffusion on scikit-image's photographs, scored on patches of photographs that it never saw."""

import argparse
import tempfile

import numpy as np
from PIL import Image
from skimage import data

import raytrain_app

TRAINING = ("astronaut", "rocket", "immunohistochemistry", "hubble_deep_field")
HELD_OUT = ("chelsea", "coffee")
NOISE = 0.3  # on a scale from -1 to 1


def pairs(names: tuple[str, ...], each: int, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    random, patches = np.random.default_rng(0), []
    for name in names:
        photo = getattr(data, name)()[::2, ::2].transpose(2, 0, 1) / 127.5 - 1
        for top, left in random.integers(0, np.subtract(photo.shape[1:], size), (each, 2)):
            patches.append(
                photo[random.permutation(3) if names is TRAINING else slice(None), top : top + size, left : left + size]
            )
    return [(np.clip(patch + random.normal(0, NOISE, patch.shape), -1, 1), patch) for patch in patches]


def psnr(images: np.ndarray, clean: np.ndarray) -> float:
    return float(np.mean(10 * np.log10(4 / np.square(images - clean).mean((1, 2, 3)))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--picture", default="restored.png", help="gets rows of degraded, restored and clean patches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as storage:
        job = {
            "run": {"storage": storage},
            "task": {"use": "diffusion", "noise_schedule": "cosine", "clip": 1, "model_args": {"learn_variance": True}},
            "data": {"sources": [pairs(TRAINING, 2000, 16)], "validation": 0.02},
            "train": {"steps": arguments.steps, "batch_size": 32},
            "optim": {"lr": 3e-3},
            "scaling": {"cpu_workers": 2},
        }
        model = raytrain_app.load(raytrain_app.train(job).path)
    degraded, clean = map(np.stack, zip(*pairs(HELD_OUT, 128, 16), strict=True))
    print(f"PSNR of the degraded input: {psnr(degraded, clean):.1f} dB")
    for sampler, steps in (("ddpm", 100), ("ddim", 20)):
        restored = model.predict(x=degraded, sampler=sampler, steps=steps, seed=0)
        print(f"PSNR of one {sampler} sample in {steps} steps: {psnr(restored, clean):.1f} dB")
    grid = np.hstack([np.concatenate(each[::16], axis=2) for each in (degraded, restored, clean)]).transpose(1, 2, 0)
    picture = Image.fromarray(np.uint8((grid + 1) * 127.5))
    picture.resize((4 * picture.width, 4 * picture.height), Image.Resampling.NEAREST).save(arguments.picture)


if __name__ == "__main__":
    main()
