"""Conditional diffusion on scikit-image's photographs, scored on patches of photographs that it never saw."""

import argparse
import tempfile

import numpy as np
from PIL import Image
from skimage import data

import raytrain_app

TRAINING = ("astronaut", "rocket", "immunohistochemistry", "hubble_deep_field")
HELD_OUT = ("chelsea", "coffee")
# The pixel values run from -1 to 1.
NOISE_STD = 0.3
PATCH_SIZE = 16


def patch_pairs(
    names: tuple[str, ...], patches_per_photo: int, shuffle_channels: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns random patches of the photographs, each as a noisy copy and the clean original."""
    rng = np.random.default_rng(0)
    patches = []
    for name in names:
        pixels = getattr(data, name)()
        photo = pixels[::2, ::2].transpose(2, 0, 1) / 127.5 - 1
        corners = rng.integers(0, np.subtract(photo.shape[1:], PATCH_SIZE), size=(patches_per_photo, 2))
        for top, left in corners:
            channels = rng.permutation(3) if shuffle_channels else slice(None)
            patches.append(photo[channels, top : top + PATCH_SIZE, left : left + PATCH_SIZE])

    pairs = []
    for patch in patches:
        noisy = patch + rng.normal(0, NOISE_STD, patch.shape)
        pairs.append((np.clip(noisy, -1, 1), patch))
    return pairs


def psnr(images: np.ndarray, clean: np.ndarray) -> float:
    """Returns the mean peak signal-to-noise ratio in dB. The values span 2, so the squared peak is 4."""
    mean_squared_errors = np.square(images - clean).mean(axis=(1, 2, 3))
    return float(np.mean(10 * np.log10(4 / mean_squared_errors)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--picture", default="restored.png", help="gets rows of degraded, restored and clean patches")
    arguments = parser.parse_args()
    training_pairs = patch_pairs(TRAINING, patches_per_photo=2000, shuffle_channels=True)
    with tempfile.TemporaryDirectory() as storage:
        job = {
            "run": {"storage": storage},
            "task": {"use": "diffusion", "noise_schedule": "cosine", "clip": 1, "model_args": {"learn_variance": True}},
            "data": {"sources": [training_pairs], "validation": 0.02},
            "train": {"steps": arguments.steps, "batch_size": 32},
            "optim": {"lr": 3e-3},
            "scaling": {"cpu_workers": 2},
        }
        model = raytrain_app.load(raytrain_app.train(job).path)
    held_out_pairs = patch_pairs(HELD_OUT, patches_per_photo=128, shuffle_channels=False)
    degraded = np.stack([noisy for noisy, _ in held_out_pairs])
    clean = np.stack([original for _, original in held_out_pairs])
    print(f"PSNR of the degraded input: {psnr(degraded, clean):.1f} dB")
    for sampler, steps in (("ddpm", 100), ("ddim", 20)):
        restored = model.predict(x=degraded, sampler=sampler, steps=steps, seed=0)
        print(f"PSNR of one {sampler} sample in {steps} steps: {psnr(restored, clean):.1f} dB")
    # Each row of the image has every sixteenth patch, side by side.
    rows = [np.concatenate(patches[::16], axis=2) for patches in (degraded, restored, clean)]
    grid = np.concatenate(rows, axis=1).transpose(1, 2, 0)
    image = Image.fromarray(np.uint8((grid + 1) * 127.5))
    image.resize((4 * image.width, 4 * image.height), Image.Resampling.NEAREST).save(arguments.picture)


if __name__ == "__main__":
    main()
